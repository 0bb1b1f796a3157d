import os

import pytest
import torch
import torch._inductor.compile_fx  # If it were first imported during a test, it would keep that test's mocks.
from hypothesis import settings

from llama_small.__main__ import dispatch
from llama_small.commands.running import run_command
from tests.support import make_documents, make_examples, run, write_jsonl, write_records

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# The suite runs one worker on each core, and exact resume is promised at equal threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that download, or need llama.cpp")
    parser.addoption("--kills", type=int, default=4, help="how many runs to kill at random moments")


def pytest_runtest_setup(item):
    if item.get_closest_marker("outside") and not item.config.getoption("--all"):
        pytest.skip("needs the Hub or llama.cpp: pass --all")


@pytest.fixture
def command(capsys):
    def call(*arguments):
        code = run_command(dispatch, [str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return call


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Nothing lands in the checkout or in the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "default-cache")


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "documents.jsonl", make_documents(120))


@pytest.fixture(scope="session")
def small(corpus_file, tmp_path_factory):
    """Settings of a run that takes a moment."""
    return {
        "data": str(corpus_file),
        "cache_dir": str(tmp_path_factory.mktemp("cache")),
        "vocab_size": 400,
        "dim": 32,
        "layers": 2,
        "heads": 4,
        "hidden_dim": 48,
        "seq_len": 16,
        "batch_size": 8,
        "max_steps": 12,
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
    }


@pytest.fixture(scope="session")
def tokenizer(small):
    from llama_small.config.settings import Settings
    from llama_small.data.text.corpus import open_corpus

    return open_corpus(Settings.of(**small).data).tokenizer


@pytest.fixture(scope="session")
def pretrained(small, tmp_path_factory):
    """A run folder, whose model is good enough to have clear preferences."""
    shape = {"kv_heads": 2, "hidden_dim": 64, "seq_len": 64}
    return run(small | shape, max_steps=80, out=str(tmp_path_factory.mktemp("pretrained"))).folder


@pytest.fixture(scope="session")
def tuning(small, pretrained, tmp_path_factory):
    """Settings of a fine-tune that takes a moment."""
    data = write_records(tmp_path_factory.mktemp("examples") / "say.jsonl", make_examples(90))
    kept = {name: small[name] for name in ("cache_dir", "device", "precision", "compile")}
    return kept | {"model": str(pretrained), "data": data, "batch_size": 6, "max_steps": 6, "lr": 1e-2}
