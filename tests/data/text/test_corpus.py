import gzip
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from llama_small.data import hashes
from llama_small.data.text import chunks, preparation, survey, token_store
from llama_small.data.text.statistics import describe
from llama_small.data.token_cache import MANIFEST, Cache
from llama_small.errors import UserError
from llama_small.reading import documents
from llama_small.tokenizer.alphabets import character_tokenizer
from tests.data.text.support import opened, training_texts, validation_texts
from tests.support import make_documents, write_jsonl


@pytest.fixture
def held(tmp_path):
    return write_jsonl(tmp_path / "held.jsonl", make_documents(10, seed=99))


def test_every_chunk_is_kept_and_max_documents_limits_the_corpus(held, capsys):
    texts = make_documents(25)
    paths = [write_jsonl("a.jsonl", texts[:10]), write_jsonl("b.jsonl", texts[10:])]
    assert training_texts(opened(paths, val_data=held, chunk_size=4)) == texts
    assert training_texts(opened(paths, val_data=held, max_documents=13)) == texts[:13]
    assert "--max-documents" not in capsys.readouterr().err
    opened(paths, val_data=held, max_documents=10)
    assert re.search(r"--max-documents ends before \S*b.jsonl", capsys.readouterr().err)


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
    sample, train_tokenizer = [], preparation.train_tokenizer
    monkeypatch.setattr(
        preparation, "train_tokenizer", lambda text, size: sample.extend(text) or train_tokenizer(text, size)
    )
    result = opened("book.txt", vocab_size=400)
    held_out, trained = ("\n".join(texts(result)).split("\n") for texts in (validation_texts, training_texts))
    assert len(validation_texts(result)) > 20
    assert sorted(filter(None, held_out + trained)) == sorted(lines)
    assert sample
    assert not set("\n".join(sample).split("\n")) & set(filter(None, held_out))


@pytest.mark.parametrize("name", ["sorted.txt", "sorted.jsonl.gz"])
def test_validation_and_the_tokenizer_come_from_all_of_a_sorted_file(name, monkeypatch):
    monkeypatch.setattr(survey, "SURVEY_CHARS", 40_000)
    topics = ["xylo", "quay", "wyvern"]
    texts = [f"{topic} " * 5 + text for topic in topics for text in make_documents(700, len(topic), 1)]
    Path("sorted.txt").write_text("<|endoftext|>".join(texts))
    Path("sorted.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, texts)).encode()))
    result = opened(name, vocab_size=400)
    assert 28_000 < sum(map(len, survey.Surveyor(Cache(None)).survey(result.sources[0]).texts)) <= 40_000
    assert [len(result.tokenizer.encode(topic)) for topic in topics] == [1, 1, 1]
    assert {text.split()[0] for text in validation_texts(result)} == set(topics)
    given = opened(write_jsonl("a.jsonl", ["Other text."]), val_data=name, val_documents=30)
    assert len(validation_texts(given)) == 30
    assert {text.split()[0] for text in validation_texts(given)} == set(topics)


def two_sources():
    """Only the first has a validation split."""
    write_jsonl("a/train.jsonl", make_documents(300, seed=1))
    write_jsonl("a/val.jsonl", make_documents(100, seed=2))
    return "a", write_jsonl(
        "b.jsonl", ["wyvern " + text for text in make_documents(1100, seed=3, sentences=3)]
    )


def test_validation_follows_the_weights_though_one_source_has_a_split():
    result = opened(two_sources(), weights=(1, 4))
    first, second = result.validation_sets
    assert (first.name, second.name) == ("a", "b.jsonl")
    assert second.text_bytes / first.text_bytes == pytest.approx(4, rel=0.1)
    targets = np.concatenate([batch.targets for batch in second.batches(32, 256)])
    scored = result.tokenizer.decode(targets[targets >= 0].tolist())
    assert scored.startswith("wyvern")
    assert len(scored.encode()) == second.text_bytes


def test_without_weights_a_path_that_has_no_split_is_validated_on_too():
    result = opened(two_sources())
    split, held_out = result.validation_sets
    sizes = [Path(path).stat().st_size for path in ("a/train.jsonl", "b.jsonl")]
    assert held_out.text_bytes / split.text_bytes == pytest.approx(sizes[1] / sizes[0], rel=0.15)
    wyverns = {text for text in validation_texts(result) if text.startswith("wyvern")}
    assert wyverns and wyverns.isdisjoint(training_texts(result))


def test_validation_that_a_small_source_keeps_small_is_told(capsys):
    paths = [write_jsonl("a.jsonl", make_documents(2000)), write_jsonl("b.jsonl", make_documents(20, 1))]
    opened(paths, weights=(1, 1))
    assert "Validation has only" in capsys.readouterr().err
    opened(paths, weights=(1, 1), val_weights=(100, 1))
    assert "Validation has only" not in capsys.readouterr().err


def test_text_that_the_tokenizer_lacks_can_be_skipped_and_its_bytes_never_count():
    texts = ["ab" * count + ("\x04" if count % 10 == 0 else "") for count in range(1, 61)]
    held = ["ba", "b\x04a", "bba"]
    values = {"given": character_tokenizer("ab"), "val_data": write_jsonl("b.jsonl", held)}
    path = write_jsonl("a.jsonl", texts)
    with pytest.raises(UserError, match=r"U\+0004.*--skip-bad-records"):
        opened(path, **values)
    result = opened(path, skip_bad_records=True, **values)
    assert training_texts(result) == [text for text in texts if "\x04" not in text]
    assert result.training[0].tally.bad == 6
    assert validation_texts(result) == ["ba", "bba"]
    assert result.validation_sets[0].text_bytes == len("babba")


def test_a_book_of_little_weight_beside_many_documents_gets_its_share_of_the_validation():
    paths = [
        write_jsonl("a.jsonl", make_documents(2000)),
        write_jsonl("b.jsonl", [" ".join(make_documents(99, 1))]),
    ]
    many, book = opened(paths, weights=(19, 1), val_bytes=20_000).validation_sets
    assert many.text_bytes + book.text_bytes > 17_000
    assert many.text_bytes / book.text_bytes == pytest.approx(19, rel=0.15)


def test_each_val_data_path_is_a_set_and_a_small_one_is_not_crowded_out(corpus_file):
    paths = [
        write_jsonl("few.jsonl", ["A short text."]),
        write_jsonl("many.jsonl", make_documents(200, seed=5)),
    ]
    few, many = opened(corpus_file, val_data=paths, val_bytes=5000).validation_sets
    assert (few.name, few.text_bytes) == ("few.jsonl", len("A short text."))
    assert 4500 < many.text_bytes <= 5000 - few.text_bytes


def test_val_weights_give_every_mixture_one_tokenizer_and_one_validation_text():
    paths = two_sources()
    mixed, single = (opened(paths, weights=w, val_weights=(1, 1), vocab_size=400) for w in [(3, 1), (1, 0)])
    assert {name for name, value in mixed.fingerprints.items() if single.fingerprints[name] != value} == {
        "data"
    }
    first, second = single.validation_sets
    assert first.text_bytes == pytest.approx(second.text_bytes, rel=0.1)
    assert "wyvern" not in "".join(training_texts(single))


def test_the_tokenizer_follows_the_weights_of_a_small_source(held):
    paths = [write_jsonl("a.jsonl", make_documents(200)), write_jsonl("b.jsonl", ["wyvern xylophone"])]
    tokenizers = [
        opened(paths, weights=w, val_data=held, vocab_size=400).tokenizer for w in [(1, 1), (1, 1e-4)]
    ]
    assert len(tokenizers[0].encode("wyvern")) == 1 < len(tokenizers[1].encode("wyvern"))


def test_the_alphabet_covers_every_file_and_a_given_tokenizer_wins(monkeypatch):
    monkeypatch.setattr(survey, "SURVEY_CHARS", 100)
    texts = [*(f"ab{number}" for number in range(300)), "abж"]
    path = write_jsonl("a.jsonl", texts)
    values = {"val_data": write_jsonl("b.jsonl", ["ßa"]), "held_out": write_jsonl("c.jsonl", ["qa"])}
    result = opened(path, tokenizer="chars", **values)
    assert result.tokenizer.vocab_size == 3 + len(set("".join(texts) + "ßq"))
    assert training_texts(result) == texts
    assert opened(path, given=result.tokenizer, tokenizer="missing", **values).tokenizer is result.tokenizer


@pytest.mark.parametrize("name", ["d/1.txt", "d/3.txt", "held.txt"])
def test_text_that_the_tokenizer_lacks_is_refused_with_its_file(name):
    Path("d").mkdir()
    for path in ["d/1.txt", "d/2.txt", "d/3.txt"]:
        Path(path).write_text("abba")
    Path("held.txt").write_text("baab")
    Path(name).write_text("abжba")
    with pytest.raises(UserError, match=f"{name}: .*ж"):
        opened("d", given=character_tokenizer("ab"), val_data="held.txt")


def test_the_validation_text_ignores_the_tokenizer_and_added_training_files(held):
    first = write_jsonl("a.jsonl", make_documents(30))
    second = write_jsonl("b.jsonl", make_documents(30, seed=1))
    one = opened(first, val_data=held, val_bytes=1000)
    other = opened([first, second], val_data=held, val_bytes=1000, vocab_size=350)
    assert one.fingerprints["tokenizer"] != other.fingerprints["tokenizer"]
    assert one.fingerprints["validation"] == other.fingerprints["validation"]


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
    texts, long = make_documents(20), " ".join(make_documents(300, seed=2))
    path = write_jsonl("a.jsonl", [*texts, *make_documents(2, seed=99), *texts[:3], long, long, long + "!"])
    facts = describe(opened(path, val_data=held))
    assert (facts["documents"], facts["duplicates"], facts["left_out"]["in_validation"]) == (26, 4, 2)
    deduplicated = opened(path, val_data=held, dedup=True)
    assert training_texts(deduplicated) == [*texts, long, long + "!"]
    assert deduplicated.training[0].tally.duplicates == 4


def test_overlap_is_the_share_of_validation_runs_that_occur_in_training(held, monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK_LENGTH", 100)
    result = opened(
        write_jsonl("a.jsonl", [*make_documents(20), *make_documents(10, 99)[0].split(", ")]), val_data=held
    )

    def runs(tokens):
        return [tuple(tokens[start : start + 16]) for start in range(len(tokens) - 15)]

    trained = set(runs(result.training[0].tokens.tolist()))
    expected = np.mean([run in trained for run in runs(result.validation.tokens.tolist())])
    assert 0.02 < expected < 0.8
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
        if interrupts and make_documents(6, seed=2)[3] in "".join(span.text for span in spans):
            raise KeyboardInterrupt
        encoded.append(spans)
        return chunks.encode_with_bounds(spans, tokenizer)

    monkeypatch.setattr(token_store, "encode_with_bounds", encode)
    interrupts = True
    with pytest.raises(KeyboardInterrupt):
        opened("d", **values)
    interrupts, encoded = False, []
    resumed = opened("d", **values)
    assert resumed.fingerprints == unbroken.fingerprints
    assert resumed.training[0].tally == unbroken.training[0].tally
    assert make_documents(6, seed=1)[0] not in "".join(span.text for spans in encoded for span in spans)


def test_a_huge_corpus_is_read_evenly_up_to_the_budget(held, monkeypatch, capsys):
    monkeypatch.setattr(survey, "HUGE_BYTES", 100_000)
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


def test_a_corpus_outlives_its_cache_and_a_damaged_cache_gives_the_same_corpus(corpus_file):
    def contents(corpus):
        scored = [batch.targets.tolist() for batch in corpus.validation_sets[0].batches(16, 64)]
        return describe(corpus), training_texts(corpus), validation_texts(corpus), scored

    first = opened(corpus_file, vocab_size=400)
    expected = contents(first)
    Cache(None).clear()
    assert contents(first) == expected
    opened(corpus_file, vocab_size=400)
    for path in Cache(None).folder.glob("*/*"):
        if path.name != MANIFEST:
            path.write_bytes(bytes(path.stat().st_size))
    assert contents(opened(corpus_file, vocab_size=400)) == expected
