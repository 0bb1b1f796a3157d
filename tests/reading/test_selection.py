import glob
import os
from pathlib import Path

import pytest

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.sources import choose_sources, sources_to_score


def tree(*names, size=100):
    for name in names:
        path = Path("d", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\0\1" if name.endswith(".png") else b"x" * size)


def names_in(sources):
    files = [file for source in sources for file in source.files]
    return [Path(file.path).relative_to(Path.cwd() / "d").as_posix() for file in files]


def chosen(data="d", **values):
    sources = choose_sources(DataSettings(data=data, **values))
    return [names_in(sources.training), names_in(sources.validation)]


def scored(*data, **values):
    return [names_in([source]) for source in sources_to_score(DataSettings(data=data, **values))]


LAYOUTS = {
    "shards": (
        ["a.jsonl", "b/c.jsonl"],
        [],
        ["README.md", "dataset_info.json", ".x.jsonl", ".git/y", "i.png"],
    ),
    "pile": (["train/00.jsonl.zst"], ["val.jsonl.zst"], ["test.jsonl.zst"]),
    "hub": (
        ["data/train-00000-of-00002-a09b74b3ef9c3b56.parquet", "data/train-00001-of-00002.parquet"],
        ["data/validation-00000-of-00001-0f3c1d2e4b5a6978.parquet"],
        ["data/test-00000-of-00001.parquet", ".gitattributes"],
    ),
    "saved to disk": (
        ["train/data-00000-of-00001.arrow"],
        [],
        ["test/data-00000-of-00001.arrow", "train/state.json", "train/cache-0123456789abcdef.arrow"],
    ),
    "c4": (["c4-train.00000-of-01024.json.gz"], ["c4-validation.00003-of-00008.json.gz"], ["LICENSE-MIT"]),
    "wikitext": (["wiki.train.tokens"], ["wiki.valid.tokens"], ["wiki.test.tokens"]),
    "babylm": (["train_10M/talk.train"], ["dev/talk.dev"], ["test/talk.test"]),
    "babylm archives": (["babylm_10M/a.train"], ["babylm_dev/a.dev"], ["babylm_test/a.test"]),
    "no word for train": (["poems.txt"], ["poems_val.txt"], ["poems_test.txt"]),
    "whole names": (["one.txt", "the-turing-test.txt", "wiki_00"], ["dev/two.txt"], ["test/three.txt"]),
    "joined words": (["trainset.jsonl"], ["valset.jsonl"], ["TestData.jsonl", "metadata.jsonl"]),
    "capitals": (["wikiTrain.txt"], ["wikiValid.txt"], ["wikiTest.txt", "wiki_held-out.txt"]),
    "named twice over": (["train/train.jsonl"], ["val/val.jsonl"], ["test/test.jsonl"]),
    "scripts beside a split": (["train.txt"], ["val.txt"], ["prepare.py", "download.sh"]),
    "articles": (["Citation.txt", "Metadata.txt", "Notice.txt"], [], ["NOTICE.txt", "CITATION.cff"]),
    "train and more": (["extra.jsonl", "train.jsonl"], [], []),
    "titles": (["Dev diary.txt", "Readme First - a tale.txt", "Test pilot.txt", "Train wreck.txt"], [], []),
    "topics": (["game-dev-news.jsonl", "soil-test-kits/a.jsonl", "test-pilots.jsonl"], [], []),
    "source tree": (
        ["docs/a.md", "eval.py", "test/test_a.py", "tests/b.py", "train.py"],
        [],
        ["README_zh.md"],
    ),
    "packages": (["evaluation/a.py", "main.py", "training/b.py", "training/notes.md"], [], []),
    "a guide": (["main.py", "training.md"], [], []),
    "source splits": (["train/a.py"], ["valid/c.py"], ["test/b.py", "package-lock.json"]),
    "project": (
        ["data/book.txt"],
        [],
        ["env/pyvenv.cfg", "env/lib/a.txt", "node_modules/b/c.js", "nohup.out", "logs/d.log", "slurm-1.err"],
    ),
    "only logs": (["a.log", "b.log"], [], ["README"]),
    "cache": (["a.md"], [], [f"cache/validation-{'0' * 24}/text.jsonl"]),
    "new run": (["a.txt", "dry-a.txt"], [], ["runs/x/run.lock", "runs/x/b.jsonl", "dry-run.lock"]),
    "run": (["a.txt"], [], ["runs/x/config.json", "runs/x/metrics.jsonl", "runs/x/best/tokenizer.json"]),
    "report": (
        ["a.txt"],
        [],
        ["r/report.html", "r/results.json", "r/results.csv", "gsm8k-20270101-120000.jsonl"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_and_its_glob_quoted_or_not_give_the_same_files(layout):
    training, validation, others = LAYOUTS[layout]
    tree(*training, *validation, *others)
    for data in ("d", "d/*", sorted(glob.glob("d/*"), reverse=True)):
        assert chosen(data) == [training, validation], data


def test_what_is_left_out_is_told_with_its_bytes_and_reason(capsys):
    tree("train.txt", "test.txt", "env/pyvenv.cfg", "env/lib/a.py", ".git/a", ".git/b/c", ".git/d", "i.png")
    chosen()
    told = capsys.readouterr().err
    assert "Left out 602B of d" in told
    for reason in (
        "hidden, 300B (.git/)",
        "environments, 200B (env/)",
        "binary, 2B",
        "test split, 100B (test.txt)",
    ):
        assert reason in told


def test_a_mixture_and_a_doubtful_name_are_told(capsys):
    tree("a.txt", "soil-test.jsonl", "test.txt")
    (source,) = choose_sources(DataSettings(data=glob.glob("d/*"))).training
    told = capsys.readouterr().err
    assert "text, 100B (a.txt); json, 100B" in told and "Training on soil-test.jsonl" in told
    assert source.label == "a.txt, soil-test.jsonl"


def test_a_growing_log_changes_nothing():
    tree("book.txt")
    keys = set()
    for size in (10, 10_000):
        tree("nohup.out", size=size)
        keys.add(choose_sources(DataSettings(data="d")).training[0].key)
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["main/train.jsonl", "socratic/train.jsonl"], "configurations: main/.*socratic/"),
        (["train.csv", "train-00000-of-00001.parquet"], "kinds of file: parquet, 100B.*csv, 100B"),
        (["a.md", "b.md", "export.json"], r"kinds of file: text, 200B \(a.md, b.md\); json, 100B"),
        (["book.txt", "prepare.py"], r"kinds of file: text, 100B.*source, 100B.*d/\*\*/\*\.txt'"),
        (["a.jsonl", "a.jsonl.gz"], "copies of a.jsonl"),
        (["test.jsonl"], "no file left to train on.*test split.*--no-splits"),
        (["c4-validation.0.json", "c4-validation.1.json"], "no file left to train on.*validation split"),
        (["a.md", "docs/dev/setup.md"], "docs/dev/ may be a split.*--no-splits"),
        (["train.txt", "evaluation.txt"], "evaluation.txt may be a split"),
        (["poems.txt", "poems_test.txt"], "poems_test.txt may be a split"),
        (["train.jsonl", "test_hard.jsonl"], "test_hard.jsonl may be a split"),
    ],
)
def test_an_unclear_folder_is_refused_with_its_choices(names, message):
    tree(*names)
    with pytest.raises(UserError, match=message):
        chosen()


def test_the_ways_out_of_a_refusal_work():
    tree("a.txt", "b.jsonl", "dev/c.txt")
    assert chosen("d/**/*.txt", splits=False) == [["a.txt", "dev/c.txt"], []]
    assert chosen("d/**/*.txt", val_data="d/dev") == [["a.txt"], ["dev/c.txt"]]
    assert chosen(["d/a.txt", "d/b.jsonl"]) == [["a.txt", "b.jsonl"], []]


def test_no_verdict_rests_on_a_note():
    tree("a.txt", size=5000)
    tree("val.txt", size=30)
    with pytest.raises(UserError, match=r"only 30 bytes.*--no-splits"):
        chosen()
    assert chosen(val_data="d/val.txt") == [["a.txt"], ["val.txt"]]


def test_a_split_is_trained_on_only_when_named_alone_or_with_no_splits():
    tree("train.jsonl", "val.jsonl", "test-0.jsonl", "test-1.jsonl")
    assert chosen("d/test-0.jsonl") == chosen("d/test-0*") == [["test-0.jsonl"], []]
    with pytest.raises(UserError, match="--no-splits"):
        chosen("d/test-*")
    assert chosen("d/test-*", splits=False) == [["test-0.jsonl", "test-1.jsonl"], []]
    assert chosen("d", val_data="d") == [["train.jsonl"], ["val.jsonl"]]
    assert chosen(["d/train.jsonl", "d/val.jsonl"], weights=[1, 1]) == [["train.jsonl", "val.jsonl"], []]


def test_the_folders_above_a_named_one_mean_nothing():
    tree("dev/books/a.txt", ".cache/hub/b.txt", "x/train.txt", "y/train.txt")
    data = ["d/dev/books", "d/.cache/hub", "d/x", "d/y"]
    assert chosen(data) == [[".cache/hub/b.txt", "dev/books/a.txt", "x/train.txt", "y/train.txt"], []]


def test_each_weighted_source_keeps_its_own_split_and_a_label_that_is_no_path():
    tree("a/text/train.txt", "a/text/val.txt", "a/text/test.txt", "b/text/x.txt", "c/train.txt", "c/dev.txt")
    training, validation, test = choose_sources(
        DataSettings(data=["d/a/text", "d/b/text/*", "d/c"], weights=[1, 3, 0])
    )
    assert [(one.label, one.share) for one in training] == [("1-text", 0.25), ("2-text", 0.75), ("3-c", 0)]
    assert [(one.split_of, *names_in([one])) for one in validation] == [
        ("1-text", "a/text/val.txt"),
        ("3-c", "c/dev.txt"),
    ]
    assert names_in(test) == ["a/text/test.txt"]
    with pytest.raises(UserError, match="all 0"):
        DataSettings(data=["d/a", "d/b"], weights=[0, 0])


def test_held_out_files_and_displaced_splits_are_test_text():
    tree("a/train.txt", "a/more.txt", "a/val.txt", "b/val.txt", "b/test.txt")
    training, validation, test = choose_sources(
        DataSettings(data="d/a", val_data="d/b", held_out="d/a/more.txt")
    )
    assert (names_in(training), names_in(validation)) == (["a/train.txt"], ["b/val.txt"])
    assert sorted(names_in(test)) == ["a/more.txt", "a/val.txt", "b/test.txt"]


def test_each_path_is_scored_on_its_best_split():
    tree("a/train/x.txt", "a/val/x.txt", "a/test/x.txt", "b/train.txt", "b/dev.txt", "c/y.txt", "z.txt")
    assert scored("d/a", "d/b", "d/c", "d/z.txt") == [["a/test/x.txt"], ["b/dev.txt"], ["c/y.txt"], ["z.txt"]]
    assert scored("d/a/*") == scored(*glob.glob("d/a/*")) == [["a/test/x.txt"]]


def test_a_file_that_is_named_beside_a_test_split_is_not_dropped_from_a_score():
    tree("more.txt", "test.txt")
    with pytest.raises(UserError, match=r"more\.txt is named beside a test split.*--no-splits"):
        scored("d/test.txt", "d/more.txt")
    assert scored("d/test.txt", "d/more.txt", splits=False) == [["test.txt"], ["more.txt"]]


@pytest.mark.parametrize("name", ["train.jsonl", "train/a.jsonl", "c4-train.00000.json"])
def test_training_text_is_scored_only_when_it_is_named(name):
    tree(name, "README.md")
    with pytest.raises(UserError, match=r"is a train split.*--no-splits"):
        scored("d")
    assert scored(f"d/{name}") == scored("d", splits=False) == [[name]]


def test_brackets_in_a_folders_name_are_no_pattern():
    tree("books [2024]/a1.txt", "books [2024]/a2.txt", "books 2/b.txt")
    assert chosen("d/books [2024]/a[12].*")[0] == ["books [2024]/a1.txt", "books [2024]/a2.txt"]


def test_escape_codes_and_undecodable_bytes_in_names_never_reach_the_terminal(capsys):
    odd = "\x1b[2J" + os.fsdecode(b"caf\xe9")
    tree(f"{odd}/a.txt", f"{odd}/{odd}.log")
    (source,) = choose_sources(DataSettings(data=f"d/{odd}")).training
    assert source.label == "\ufffd[2Jcaf\ufffd"
    assert capsys.readouterr().err.count(source.label) == 3


def test_links_are_followed_but_never_in_a_circle():
    tree("a/b/c/deep.txt")
    Path("far").mkdir()
    Path("far/away.txt").write_text("x")
    Path("d/a/b/far").symlink_to(Path("far").resolve())
    Path("d/a/b/up").symlink_to(Path("d").resolve())
    assert chosen()[0] == ["a/b/c/deep.txt", "a/b/far/away.txt"]


def test_a_file_is_read_once_and_never_for_both_purposes():
    tree("a.jsonl", "b.jsonl")
    Path("d/link.jsonl").symlink_to("b.jsonl")
    assert chosen(["d", "d/a.jsonl"], val_data="d/b.jsonl") == [["a.jsonl"], ["b.jsonl"]]
    with pytest.raises(UserError, match="no file left"):
        chosen("d/a.jsonl", val_data="d/a.jsonl")


def test_a_link_to_nothing_is_named_unless_it_is_left_out():
    tree("a.jsonl")
    Path("d/debug.log").symlink_to("gone")
    assert chosen()[0] == ["a.jsonl"]
    Path("d/b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=r"b\.jsonl is a link to nothing"):
        chosen()


def test_the_built_in_corpus_is_the_library_without_tests_or_installed_packages():
    files = choose_sources(DataSettings()).training[0].files
    assert 5e6 < sum(file.size for file in files) < 20e6
    assert any(file.path.endswith("argparse.py") for file in files)
    assert not any("site-packages" in file.path or "/test/" in file.path for file in files)


def test_a_source_tree_keeps_its_text_and_leaves_out_its_data_unless_that_is_much():
    tree("pyproject.toml", "src/a.py", size=2000)
    tree("notes.txt", "src/fixture.json", "docs/training.md", "src/training/b.py")
    assert chosen()[0] == ["docs/training.md", "notes.txt", "pyproject.toml", "src/a.py", "src/training/b.py"]
    tree("data/stories.jsonl", size=1000)
    with pytest.raises(UserError, match="several kinds"):
        chosen()


def test_a_glob_gives_the_same_sets_to_score_or_validate_on_quoted_or_not():
    tree("x.txt", "few/a.txt", "few/b/c.txt", *(f"many/{number}.txt" for number in range(20)))
    assert scored("d/few/*") == scored(*sorted(glob.glob("d/few/*"))) == [["few/a.txt"], ["few/b/c.txt"]]
    for pattern, sizes in [("d/few/*", [1, 1]), ("d/many/*", [20])]:
        quoted, expanded = (
            choose_sources(DataSettings(data="d/x.txt", val_data=paths)).validation
            for paths in (pattern, sorted(glob.glob(pattern)))
        )
        assert [(one.label, one.key) for one in quoted] == [(one.label, one.key) for one in expanded]
        assert [len(one.files) for one in quoted] == sizes


def test_splits_that_are_named_by_both_folder_and_file_are_one_data_set():
    tree("train/train.jsonl", "test/test.jsonl")
    assert scored("d") == scored("d/*") == [["test/test.jsonl"]]
