import random
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_small.data.text import passages, preparation
from llama_small.data.text.sieve import HeldOutText, Sieve
from llama_small.data.text.statistics import describe
from llama_small.reading.documents import Tally, one_by_one
from llama_small.reading.formats.records import Section
from tests.data.text.support import opened, training_texts, validation_texts
from tests.support import make_documents, write_jsonl

BOOK = "\n".join(make_documents(300, seed=7))
LICENCE = " ".join(make_documents(4, seed=50)) + "\n"


def letters(texts):
    return "".join("".join(texts).split())


def leaked(held_out, corpus, length=60):
    """The share of the held-out texts' stretches that training holds, by plain search."""
    trained = letters(training_texts(corpus))
    stretches = [
        text[start : start + length]
        for text in map(letters, held_out)
        for start in range(0, len(text) - length, 7)
    ]
    return sum(stretch in trained for stretch in stretches) / len(stretches)


def dna(length, seed):
    return "".join(random.Random(seed).choices("ACGT", k=length))


@pytest.mark.parametrize("copies", [2, 25])
def test_held_out_passages_leave_copies_at_other_offsets_which_are_not_gutted(copies):
    book = BOOK[: 300_000 // copies]
    result = opened(write_jsonl("a.jsonl", [f"Copy {n}" + "!" * 17 * n + book for n in range(copies)]))
    assert leaked(validation_texts(result), result) < 0.02
    assert result.tokens > 0.88 * copies * len(book)


@pytest.mark.parametrize("role", ["val_data", "held_out", "d/val.txt", "d/test.txt"])
@pytest.mark.parametrize("text", [BOOK, dna(50_000, 0)], ids=["prose", "dna"])
def test_a_rewrapped_tail_is_kept_out_of_training_and_of_the_tokenizer(role, text, monkeypatch):
    sample, train_tokenizer = [], preparation.train_tokenizer
    monkeypatch.setattr(
        preparation,
        "train_tokenizer",
        lambda text, size: sample.extend(text) or train_tokenizer(["abc"], size),
    )
    Path("d").mkdir()
    Path("d/train.txt").write_text(text)
    tail = text[-20_001:]
    path = role if "/" in role else "tail.txt"
    Path(path).write_text("\r\n".join(textwrap.wrap(tail, 61)))
    result = opened("d", vocab_size=300, **({} if "/" in role else {role: path}))
    assert leaked([tail], result) == 0
    assert letters([tail])[5000:5060] not in letters(sample)
    trained = letters(training_texts(result))
    assert len(trained) >= 0.9 * len(letters([text[:-20_001]]))
    assert describe(result)["left_out"]["in_validation_chars"] >= len(tail) - 1


def test_all_of_a_validation_file_is_kept_out_though_only_some_is_scored():
    texts = make_documents(60)
    result = opened(
        write_jsonl("a.jsonl", texts), val_data=write_jsonl("v.jsonl", texts[20:]), val_documents=2
    )
    assert training_texts(result) == texts[:20]


@pytest.mark.parametrize("times", [1, 30])
def test_a_document_is_cut_out_of_longer_ones_however_many(times):
    held = make_documents(10, seed=99, sentences=12)
    hosts = make_documents(2 * times)
    texts = [f"{hosts[2 * n]} {held[0]} {hosts[2 * n + 1]}" for n in range(times)]
    result = opened(write_jsonl("a.jsonl", texts), val_data=write_jsonl("v.jsonl", held))
    assert [text.strip() for text in training_texts(result)] == hosts


def test_the_lines_of_a_validation_document_go_where_they_are_documents():
    lines = [
        f"Line {number}: {text[:40]}".replace("\n", " ").strip()
        for number, text in enumerate(make_documents(40))
    ]
    Path("held.txt").write_text("\n".join(lines[30:]))
    assert training_texts(opened(write_jsonl("a.jsonl", lines), val_data="held.txt")) == lines[:30]


def test_short_documents_go_only_where_they_are_whole():
    Path("names.txt").write_text("anna\nannabel\n anna\nbob\njo anna\n")
    Path("held.txt").write_text("anna\r\nzoe\r\n")
    assert training_texts(opened("names.txt", val_data="held.txt", split_on="lines")) == [
        "annabel",
        "bob",
        "jo anna",
    ]


def test_a_few_distinct_lines_repeated_are_not_all_held_out():
    result = opened(write_jsonl("a.jsonl", [f"name {number % 100}" for number in range(5000)]))
    assert len(set(training_texts(result))) + len(validation_texts(result)) == 100
    assert len(validation_texts(result)) <= 5


def test_a_licence_in_a_validation_document_stays_in_training():
    texts = [LICENCE + text for text in make_documents(40, sentences=12)]
    held = write_jsonl("v.jsonl", [LICENCE + make_documents(1, seed=99)[0]])
    result = opened(write_jsonl("a.jsonl", texts), val_data=held)
    assert len(training_texts(result)) == len(texts)
    assert letters(training_texts(result)).count(letters([LICENCE])) == len(texts)
    assert result.overlap > 0.5


def test_a_licence_is_not_held_out_of_the_files_that_it_heads():
    texts = [f"{'#' * number}\n{LICENCE}{text}" for number, text in enumerate(make_documents(150))]
    assert opened(write_jsonl("a.jsonl", texts)).tokens > 0.9 * sum(map(len, texts))


def test_text_from_a_small_grammar_is_not_shredded_and_still_loses_its_leak():
    draw = random.Random(0)
    sentences = [text.split(".")[0] + ". " for text in make_documents(6)]
    texts = ["".join(draw.choices(sentences, k=30)).strip() for _ in range(300)]
    path = write_jsonl("a.jsonl", [*texts[10:], texts[0] + " The end."])
    assert training_texts(opened(path, val_data=write_jsonl("v.jsonl", texts[:10]))) == [
        *texts[10:],
        " The end.",
    ]
    assert opened(path).tokens > 0.9 * sum(map(len, texts[10:]))


@given(
    place=st.integers(0, 900),
    length=st.integers(32, 400),
    section_chars=st.integers(20, 600),
    bundle_chars=st.sampled_from([400, 1 << 16]),
)
def test_a_held_out_text_is_cut_exactly_wherever_sections_end(place, length, section_chars, bundle_chars):
    host, held = dna(900, 1).lower(), dna(length, 2)
    text = host[:place] + held + host[place:]
    sections = [
        Section(text[start : start + section_chars], start > 0)
        for start in range(0, len(text), section_chars)
    ]
    sieve = Sieve(HeldOutText("", lambda: [held], [], 100), lambda: [text])
    documents, tally = [], Tally()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "BLOCK_LENGTH", bundle_chars)
        for section in one_by_one(sieve.sift([Section("first"), *sections, Section("last")], tally)):
            documents.append((documents.pop() if section.continues else "") + section.text)
    assert documents == list(filter(None, ["first", host[:place], host[place:], "last"]))
    assert tally.in_validation_chars == length


def test_test_text_is_not_held_out_for_validation():
    documents = make_documents(400)
    Path("book.txt").write_text("\n".join(documents))
    corpus = opened("book.txt", held_out=write_jsonl("unseen.jsonl", documents[200:]))
    test_text = "\n".join(documents[200:])
    assert validation_texts(corpus)
    assert not any(text.strip() in test_text for text in validation_texts(corpus))


def test_a_copy_in_other_capitals_is_kept_out():
    documents = make_documents(60, sentences=20)
    held = [document for document in documents if len(document) > 200][:5]
    corpus = opened(write_jsonl("a.jsonl", documents), val_data=write_jsonl("b.jsonl", map(str.upper, held)))
    assert not any(document[:150] in text for document in held for text in training_texts(corpus))
