import base64
import gzip
import hashlib
import http.server
import io
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import fsspec
import pytest

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.locations import from_anywhere, short_name
from llama_small.reading.sources import choose_sources
from llama_small.reading.transfer import retries
from tests.reading.test_formats import as_arrow, as_parquet
from tests.support import make_documents, read_documents, write_jsonl

DOCUMENTS = make_documents(400)
QUERY = "?X-Credential=A%2FB&X-Signature=SECRET"


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves the working folder, and answers each request with the next of the server's mishaps."""

    def do_GET(self):
        state, self.path = self.server.state, urlsplit(target := self.path).path
        state.requests.append((target, self.headers))
        mishap = state.mishaps.pop(0) if state.mishaps else None
        if isinstance(mishap, int):
            self.send_response(mishap, f"Not for {target}")
            self.send_header("Retry-After", "7")
            self.send_header("Location", state.location)
            return self.end_headers()
        if not (file := Path(self.translate_path(self.path))).is_file():
            return super().do_GET()
        if mishap == "change":
            file.write_bytes(file.read_bytes().replace(b"The", b"One"))
        content = gzip.compress(file.read_bytes(), mtime=0) if "gzip" in state.offers else file.read_bytes()
        is_range = "ranges" in state.offers and "Range" in self.headers
        start = int(self.headers["Range"][6:].split("-")[0]) if is_range else 0
        self.send_response(206 if is_range else 200)
        for offer, name, value in [
            ("ranges", "Accept-Ranges", "bytes"),
            ("length", "Content-Length", len(content) - start),
            ("version", "ETag", hashlib.sha256(content).hexdigest()),
            ("gzip", "Content-Encoding", "gzip"),
        ]:
            if offer in state.offers:
                self.send_header(name, value)
        if is_range:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        body = io.BytesIO(content[start : start + 5000] if mishap in ("drop", "stall") else content[start:])
        with suppress(OSError):
            while block := body.read(20_000):
                self.wfile.write(block)
                time.sleep(0.1 if mishap == "slow" else 0)
            if mishap == "stall":
                self.rfile.read()
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    write_jsonl("a.jsonl", DOCUMENTS)
    state = SimpleNamespace(
        offers={"ranges", "length", "version"}, mishaps=[], requests=[], waits=[], location=""
    )
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=state.waits.append))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.state = state
        state.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield state
        running.shutdown()


@pytest.mark.parametrize("offers", [{"ranges", "length", "version"}, {"length"}, set()], ids=len)
def test_files_folders_and_globs_are_read(server, offers):
    server.offers = offers
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    Path("a.parquet").write_bytes(as_parquet(DOCUMENTS))
    Path("a.arrow").write_bytes(as_arrow(DOCUMENTS))
    write_jsonl("é 1/train/0.jsonl", DOCUMENTS), write_jsonl("é 1/test/0.jsonl", ["other"])
    folders = ("%C3%A9%201/", "é 1/", "é 1/*/0.jsonl", "é*/**/*.jsonl", "é 1/*")
    for path in ("a.jsonl.gz", "a.jsonl.gz?download=true", "a.parquet", "a.arrow", *folders):
        assert read_documents(f"{server.url}/{path}") == DOCUMENTS, path


def test_a_file_that_the_server_compresses_is_read(server):
    server.offers |= {"gzip"}
    server.mishaps = [None, "drop"]
    assert read_documents(f"{server.url}/a.jsonl") == DOCUMENTS


@pytest.mark.parametrize("offers", [{"ranges", "length", "version"}, {"length", "version"}, set()], ids=len)
def test_dropped_connections_and_a_busy_server_cost_only_time(server, offers, capsys):
    server.offers = offers
    listing = [503, None] if offers else [503, None, None]  # A file without a version is hashed.
    server.mishaps = [*listing, "drop", 429, "drop"]
    assert read_documents(f"{server.url}/a.jsonl{QUERY}") == DOCUMENTS
    assert server.waits.count(7) == 2
    assert {target for target, _ in server.requests} == {f"/a.jsonl{QUERY}"}
    assert server.requests[-1][1]["Range"].startswith("bytes=10000-" if "ranges" in offers else "bytes=5000-")
    assert "SECRET" not in capsys.readouterr().err


def test_drops_without_end_are_survived_while_each_try_gets_further(server):
    server.mishaps = ["drop"] * 99
    assert read_documents(f"{server.url}/a.jsonl") == DOCUMENTS


def test_only_silence_has_a_time_limit(server, monkeypatch):
    monkeypatch.setattr(retries, "SECONDS_OF_SILENCE", 0.4)
    server.mishaps = [None, "stall", "slow"]
    assert read_documents(f"{server.url}/a.jsonl") == DOCUMENTS


def test_a_busy_server_never_hides_a_subfolder(server):
    write_jsonl("d/a/0.jsonl", ["one"]), write_jsonl("d/b/0.jsonl", ["two"])
    server.mishaps = [429, None, 503, 503]
    assert read_documents(f"{server.url}/d/") == ["one", "two"]


@pytest.mark.parametrize(
    "offers", [{"ranges", "length", "version"}, {"ranges", "length"}, {"length"}], ids=len
)
def test_two_versions_of_a_file_are_never_spliced(server, offers):
    server.offers = offers
    server.mishaps = [None, "drop", "change"] if "version" in offers else [None, None, "drop", "change"]
    with pytest.raises(UserError, match="changed on the server"):
        read_documents(f"{server.url}/a.jsonl")


def test_a_changed_file_is_noticed_on_a_server_that_says_nothing_about_it(server):
    server.offers = set()
    keys = set()
    for text in ("one", "two"):
        write_jsonl("a.jsonl", [text])
        keys.add(choose_sources(DataSettings(data=f"{server.url}/a.jsonl")).training[0].key)
    assert len(keys) == 2


@pytest.mark.parametrize("listed_first", [[], [None]])
@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "401 Unauthorized.*password"), (403, "403 Forbidden"), (404, "no files at"), (503, "503.*again")],
)
def test_a_refusal_is_named_without_the_urls_secrets(server, listed_first, status, message, capsys):
    server.mishaps = listed_first + [status] * 99
    with pytest.raises(UserError, match=message) as error:
        read_documents(server.url.replace("//", "//me:SECRET@") + f"/a.jsonl{QUERY}")
    assert "SECRET" not in str(error.value) + capsys.readouterr().err
    assert bool(server.waits) == (status == 503)


def test_a_password_goes_to_its_own_server_only(server):
    server.mishaps, server.location = [302], server.url.replace("127.0.0.1", "localhost") + "/a.jsonl"
    assert read_documents(server.url.replace("//", "//me:a%40b@") + "/a.jsonl") == DOCUMENTS
    login = "Basic " + base64.b64encode(b"me:a@b").decode()
    assert [headers["Authorization"] for _, headers in server.requests] == [login, None, login]


def test_the_environments_proxy_is_used(server, monkeypatch):
    tunnels = []
    monkeypatch.setattr(
        Handler, "do_CONNECT", lambda self: (tunnels.append(self.path), self.send_error(403)), False
    )
    monkeypatch.setenv("no_proxy", "")
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", server.url)
    assert read_documents(f"{server.url}/a.jsonl") == DOCUMENTS
    assert server.requests[0][0] == f"{server.url}/a.jsonl"  # A proxy is sent the whole URL.
    with pytest.raises(UserError, match="no connection"):
        read_documents(server.url.replace("http", "https") + "/a.jsonl")
    assert set(tunnels) == {server.url.removeprefix("http://")}


def test_a_web_page_is_not_taken_for_the_data(server):
    write_jsonl("d/a.jsonl", ["one"])
    with pytest.raises(UserError, match="is a web page"):
        read_documents(f"{server.url}/d")


@pytest.mark.parametrize(
    ("url", "saved", "name"),
    [
        ("http://me:SECRET@host:81/", "http://host:81/", "host:81"),
        ("https://SECRET@host/a.txt?b=SECRET/c@SECRET", "https://host/a.txt", "a.txt"),
        ("https://me:SECRET@SECRET@host/books/*.txt", "https://host/books/*.txt", "books"),
        ("s3://KEY:SECRET/SECRET?SECRET@bucket/a", "s3://bucket/a", "a"),
        ("hf://datasets/me/set@main/", "hf://datasets/me/set@main/", "set@main"),
    ],
)
def test_what_is_saved_and_shared_holds_no_secret(url, saved, name):
    assert (from_anywhere(url), short_name(url)) == (saved, name)


def test_other_back_ends_are_read_and_their_words_hold_no_secret(monkeypatch):
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(type(memory), "store", {})
    memory.pipe({"/d/train.txt": b"one", "/d/test.txt": b"two"})
    assert read_documents("memory://d") == read_documents("memory://d/*") == ["one"]

    def respell(self, path):
        raise RuntimeError(f"no access to {path.replace('?', '%3F')}")

    monkeypatch.setattr(type(memory), "info", respell)
    with pytest.raises(UserError, match="can't list memory://d/a: RuntimeError"):
        read_documents(f"memory://d/a{QUERY}")


def test_a_missing_back_end_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UserError, match=r"\.\[s3\]"):
        read_documents("s3://bucket/a.txt")


def test_a_misplaced_or_malformed_url_is_quoted_without_its_secrets(command):
    for arguments in ([], ["--data"]):
        code, _, told = command("prepare", *arguments, f"http://me:SECRET@127.0.0.1:port/a.txt{QUERY}")
        assert code == 2 and "http://127.0.0.1:port/a.txt" in told and "SECRET" not in told
