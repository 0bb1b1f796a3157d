import os

import pytest
import torch
from hypothesis import settings

from tests.support import make_documents, write_jsonl

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# The suite runs one worker on each core, and exact resume is promised at equal threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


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
    from llama_small.data.corpus import open_corpus

    return open_corpus(Settings.of(**small).data).tokenizer
