import functools
import gzip
import http.server
import threading
from pathlib import Path

import pytest
from tests.reading.test_formats import as_parquet

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.sources import find_sources
from tests.support import make_documents, read_documents, write_jsonl


def tree(*names):
    for name in names:
        path = Path("d", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\0\1" if name.endswith(".png") else b"x" * (5 if name.startswith("side") else 100))


def chosen(data="d", **values):
    training, validation = find_sources(DataSettings(data=data, **values))
    sources = [training[0].files, validation.files if validation else []]
    return [[Path(file.path).relative_to(Path.cwd() / "d").as_posix() for file in files] for files in sources]


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (
            ["a.jsonl", "b/c.jsonl"],
            [],
            ["README.md", "dataset_info.json", ".x.jsonl", ".git/y", "i.png", "side.py"],
        ),
        (["train/00.jsonl.zst"], ["val.jsonl.zst"], ["test.jsonl.zst"]),
        (
            ["data/train-00000-of-00001.parquet"],
            ["data/validation-00000-of-00001.parquet"],
            [".gitattributes"],
        ),
        (["c4-train.00000.json.gz"], ["c4-validation.00000.json.gz"], ["LICENSE"]),
        (["wiki.train.tokens"], ["wiki.valid.tokens"], ["wiki.test.tokens"]),
        (["one.txt", "the-turing-test.txt", "wiki_00"], ["dev/two.txt"], ["test/three.txt"]),
        (["main.py", "test/test_main.py", "train.py"], [], ["side.json"]),
        (
            ["trainset.jsonl"],
            ["valset.jsonl"],
            ["TestData.jsonl", "metadata.jsonl", "config.json", "side.txt"],
        ),
        (["train/a.py"], ["valid/c.py"], ["test/b.py", "package-lock.json"]),
        (["c_train_00.txt", "c_train_01.txt"], ["c_val.txt"], ["metadata.csv", "README_zh.md", "side.py"]),
        (["a.md", "docs/dev/setup.md"], [], [f"cache/validation-{'0' * 24}/text.jsonl"]),
        (["a.txt"], [], ["runs/x/run.lock", "runs/x/metrics.jsonl"]),
        (["a.txt"], [], ["runs/x/config.json", "runs/x/metrics.jsonl", "runs/x/best/tokenizer.json"]),
        (["a.txt"], [], ["r/report.html", "r/results.json", "r/results.csv", "gsm8k-20270101-120000.jsonl"]),
        (["a.txt", "dry-a.txt"], [], ["dry-run.lock"]),
    ],
)
def test_what_a_folder_gives(training, validation, others, capsys):
    tree(*training, *validation, *others)
    assert chosen() == [training, validation]
    assert "passed over" in capsys.readouterr().err


def test_links_are_followed_but_never_in_a_circle():
    tree("a/b/c/deep.txt")
    Path("far").mkdir()
    Path("far/away.txt").write_text("x")
    Path("d/a/b/far").symlink_to(Path("far").resolve())
    Path("d/a/b/up").symlink_to(Path("d").resolve())
    assert chosen()[0] == ["a/b/c/deep.txt", "a/b/far/away.txt"]


def test_a_split_is_trained_on_only_when_named_outright():
    tree("train.jsonl", "val.jsonl", "test-0.jsonl")
    assert chosen("d/*.jsonl") == [["train.jsonl"], ["val.jsonl"]]
    assert chosen("d/test-*") == chosen("d/test-0.jsonl") == [["test-0.jsonl"], []]
    assert chosen("d", val_data="d") == [["train.jsonl"], ["val.jsonl"]]


def test_a_file_is_read_once_and_never_for_both_purposes():
    tree("a.jsonl", "b.jsonl")
    Path("d/link.jsonl").symlink_to("b.jsonl")
    assert chosen(["d", "d/a.jsonl"], val_data="d/b.jsonl") == [["a.jsonl"], ["b.jsonl"]]
    with pytest.raises(UserError, match="no file left"):
        chosen("d/a.jsonl", val_data="d/a.jsonl")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["main/train.jsonl", "socratic/train.jsonl"], "configurations.*main/, socratic/"),
        (["train.txt", "train-00000-of-00001.parquet"], "copies.*parquet.*train.txt"),
        (["a.jsonl", "a.jsonl.gz"], "copies.*a.jsonl, a.jsonl.gz"),
        (["test.jsonl"], "no text to use.*test split"),
    ],
)
def test_an_unclear_folder_is_refused_with_its_choices(names, message):
    tree(*names)
    with pytest.raises(UserError, match=message):
        chosen()


def test_a_link_to_nothing_is_named():
    tree("a.jsonl")
    Path("d/b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"b\.jsonl is a link to nothing"):
        chosen()


def test_the_built_in_corpus_is_the_library_without_tests_or_installed_packages():
    files = find_sources(DataSettings())[0][0].files
    assert 5e6 < sum(file.size for file in files) < 20e6
    assert any(file.path.endswith("argparse.py") for file in files)
    assert not any("site-packages" in file.path or "/test/" in file.path for file in files)


@pytest.fixture
def server(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            if "cut" in self.path:
                output.write(source.readline())
            else:
                super().copyfile(source, output)

        def send_header(self, name, value):
            if not ("bare" in self.path and name in ("Last-Modified", "Content-Length")):
                super().send_header(name, value)

        def send_head(self):
            if "Range" not in self.headers:
                return super().send_head()
            content = Path(self.translate_path(self.path)).read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.end_headers()
            self.wfile.write(content[first : last + 1])
            return None

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_urls_are_streamed(server):
    documents = make_documents(400)
    Path("a.jsonl.gz").write_bytes(gzip.compress(write_jsonl("shards/0.jsonl", documents).read_bytes()))
    Path("a.parquet").write_bytes(as_parquet(documents))
    for path in ("a.jsonl.gz", "a.jsonl.gz?download=true", "a.parquet", "shards/*.jsonl", "shards/"):
        assert read_documents(f"{server}/{path}") == documents, path


def test_a_missing_url_and_a_download_cut_short_are_named_without_their_signature(server):
    write_jsonl("cut.jsonl", make_documents(5))
    for name, message in [("cut.jsonl", "cut short"), ("missing.jsonl", "no files at")]:
        with pytest.raises(UserError, match=message) as error:
            read_documents(f"{server}/{name}?signature=hidden")
        assert "hidden" not in str(error.value)


def test_a_changed_file_is_noticed_on_a_server_that_says_nothing_about_it(server):
    keys = set()
    for text in ("one", "two"):
        write_jsonl("bare.jsonl", [text])
        assert read_documents(f"{server}/bare.jsonl") == [text]
        keys.add(find_sources(DataSettings(data=f"{server}/bare.jsonl"))[0][0].key)
    assert len(keys) == 2
