import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from llama_small.config.data_settings import DataSettings
from llama_small.data.text import chunks, corpus, survey, token_store
from llama_small.data.text.statistics import describe
from llama_small.data.token_cache import Cache
from llama_small.errors import UserError
from llama_small.reading import documents
from tests.support import make_documents, write_jsonl


def opened(data, budget=None, **values):
    return corpus.open_corpus(DataSettings(data=data, **{"vocab_size": 400} | values), budget)


def training_texts(opened_corpus):
    tokens = np.concatenate([store.tokens for store in opened_corpus.training])
    return [
        opened_corpus.tokenizer.decode(ids.tolist())
        for ids in np.split(tokens, np.flatnonzero(tokens == 1)[1:])
    ]


def validation_texts(opened_corpus):
    return [section.text for section in opened_corpus.validation_chunk.sections()]


@pytest.fixture
def held(tmp_path):
    return write_jsonl(tmp_path / "held.jsonl", make_documents(10, seed=99))


def test_every_chunk_is_kept_and_max_documents_limits_the_corpus(held):
    texts = make_documents(25)
    paths = [write_jsonl("a.jsonl", texts[:10]), write_jsonl("b.jsonl", texts[10:])]
    assert training_texts(opened(paths, val_data=held, chunk_size=4)) == texts
    assert training_texts(opened(paths, val_data=held, max_documents=13)) == texts[:13]


def test_many_documents_are_held_out_whole_and_so_are_their_copies():
    texts = make_documents(1100, sentences=2)
    result = opened(write_jsonl("a.jsonl", texts * 2))
    held_out = set(validation_texts(result))
    assert 20 < len(held_out) < 130
    assert held_out < set(texts)
    assert training_texts(result) == [text for text in texts * 2 if text not in held_out]


def test_one_document_is_held_out_by_passages_that_the_tokenizer_never_sees(monkeypatch):
    lines = [
        f"line {number} {text}".replace("\n", " ")[:60] for number, text in enumerate(make_documents(1500))
    ]
    Path("book.txt").write_text("\n".join(lines))
    sample, train_tokenizer = [], corpus.train_tokenizer
    monkeypatch.setattr(
        corpus, "train_tokenizer", lambda text, size: sample.extend(text) or train_tokenizer(text, size)
    )
    result = opened("book.txt")
    held_out, trained = ("\n".join(texts(result)).split("\n") for texts in (validation_texts, training_texts))
    assert len(validation_texts(result)) > 20
    assert sorted(filter(None, held_out + trained)) == sorted(lines)
    assert sample
    assert not set("\n".join(sample).split("\n")) & set(filter(None, held_out))


def test_the_tokenizer_sample_is_bounded_and_drawn_from_every_file(held, monkeypatch):
    monkeypatch.setattr(survey, "SURVEY_CHARS", 20_000)
    monkeypatch.setattr(documents, "SMALLEST_READ_CHARS", 1000)
    for name in ("xylo", "quay", "wyvern"):
        write_jsonl(f"d/{name}.jsonl", [f"{name} " * 9 + text for text in make_documents(200)])
    result = opened("d", val_data=held)
    assert sum(len(section.text) for section in survey.survey(result.sources[0])) < 22_000
    assert [len(result.tokenizer.encode(name)) for name in ("xylo", "quay", "wyvern")] == [1, 1, 1]


def test_the_validation_chunk_ignores_the_tokenizer_and_added_training_files(held):
    first = write_jsonl("a.jsonl", make_documents(30))
    second = write_jsonl("b.jsonl", make_documents(30, seed=1))
    one = opened(first, val_data=held, val_bytes=1000)
    other = opened([first, second], val_data=held, val_bytes=1000, vocab_size=350)
    assert one.fingerprints["tokenizer"] != other.fingerprints["tokenizer"]
    assert one.fingerprints["validation"] == other.fingerprints["validation"]
    assert validation_texts(opened(first, val_data=held, val_documents=3)) == make_documents(10, seed=99)[:3]


def test_a_long_validation_set_is_sampled_evenly_and_no_document_dominates(corpus_file):
    texts = [
        "LONG " * 100_000,
        *(f"{number} {text}" for number, text in enumerate(make_documents(400, seed=5))),
    ]
    path = write_jsonl("big.jsonl", texts)
    chosen = validation_texts(opened(corpus_file, val_data=path, val_bytes="20kB"))
    assert 17_000 < sum(len(text.encode()) for text in chosen) <= 20_000
    assert sum(len(text) for text in chosen if "LONG" in text) < 2000
    numbers = [int(text.split()[0]) for text in chosen if "LONG" not in text]
    assert np.histogram(numbers, 4, (0, 400))[0].min() > len(numbers) / 8
    assert "".join(validation_texts(opened(corpus_file, val_data=path, val_bytes="all"))) == "".join(texts)


def test_validation_documents_and_duplicates_are_left_out_and_counted(held):
    texts, long = make_documents(20), " ".join(make_documents(200, seed=2))
    path = write_jsonl("a.jsonl", [*texts, *make_documents(2, seed=99), *texts[:3], long, long, long + "!"])
    facts = describe(opened(path, val_data=held))
    assert (facts["documents"], facts["duplicates"], facts["left_out"]["in_validation"]) == (26, 4, 2)
    deduplicated = opened(path, val_data=held, dedup=True)
    assert training_texts(deduplicated) == [*texts, long, long + "!"]
    assert deduplicated.training[0].tally.duplicates == 4


def test_overlap_is_the_share_of_validation_runs_that_occur_in_training(held):
    result = opened(
        write_jsonl("a.jsonl", [*make_documents(20), " ".join(make_documents(5, seed=99))]), val_data=held
    )

    def runs(tokens):
        return [tuple(tokens[start : start + 16]) for start in range(len(tokens) - 15)]

    trained = set(runs(result.training[0].tokens.tolist()))
    expected = np.mean([run in trained for run in runs(result.validation.tokens.tolist())])
    assert 0.2 < expected < 0.8
    assert describe(result)["validation_overlap"] == pytest.approx(expected)


def test_the_cache_is_reused_until_a_file_changes(held, monkeypatch):
    path = write_jsonl("a.jsonl", make_documents(30))
    before = opened(path, val_data=held).fingerprints
    with monkeypatch.context() as patch:
        patch.setattr(documents, "read_records", None)
        assert opened(path, val_data=held).fingerprints == before
    assert opened(shutil.copy(path, "moved.jsonl"), val_data=held).fingerprints == before

    status = path.stat()
    path.write_text(path.read_text().replace("The", "Teh", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert training_texts(opened(path, val_data=held))[0].startswith("Teh")


@pytest.mark.parametrize("dedup", [False, True])
def test_an_interrupted_pass_keeps_its_finished_files_and_ends_like_an_unbroken_one(held, monkeypatch, dedup):
    monkeypatch.setattr(chunks, "SAVE_AFTER_CHARS", 1)
    for number in range(4):
        write_jsonl(f"d/{number}.jsonl", make_documents(6, seed=number) + make_documents(1))
    values = {"val_data": held, "chunk_size": 2, "dedup": dedup}
    unbroken, encoded = opened("d", cache_dir="other", **values), []

    def encode(spans, tokenizer):
        if len(encoded) == limit:
            raise KeyboardInterrupt
        encoded.append(spans)
        return chunks.encode(spans, tokenizer)

    monkeypatch.setattr(token_store, "encode", encode)
    limit = 9
    with pytest.raises(KeyboardInterrupt):
        opened("d", **values)
    limit, encoded = None, []
    resumed = opened("d", **values)
    assert resumed.fingerprints == unbroken.fingerprints
    assert resumed.training[0].tally == unbroken.training[0].tally
    assert make_documents(6, seed=1)[0] not in [span.text for spans in encoded for span in spans]


def test_a_huge_corpus_is_read_evenly_up_to_the_budget(held, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "HUGE_BYTES", 100_000)
    monkeypatch.setattr(documents, "SMALLEST_READ_CHARS", 1000)
    for number in range(5):
        write_jsonl(f"d/{number}.jsonl", [f"{number} {text}" for text in make_documents(400, seed=number)])
    result = opened("d", budget=20_000, val_data=held)
    assert 20_000 <= result.tokens < 26_000
    per_file = np.bincount([int(text[0]) for text in training_texts(result)])
    assert len(per_file) == 5
    assert per_file.min() > per_file.max() / 2
    assert "far exceeds" in capsys.readouterr().err


def test_too_little_disk_is_found_before_tokenizing(corpus_file, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    with pytest.raises(UserError, match="--cache-dir"):
        opened(corpus_file)


def test_clearing_the_cache_leaves_other_files(corpus_file):
    opened(corpus_file, cache_dir="shared")
    Path("shared/tokens-of-my-own").write_text("mine")
    assert Cache("shared").size() > 0
    Cache("shared").clear()
    assert [path.name for path in Path("shared").glob("[!.]*")] == ["tokens-of-my-own"]
