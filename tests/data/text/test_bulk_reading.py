"""Short documents are read many at a time, and must come out as they would one by one."""

import json
import re
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from llama_small.errors import UserError
from llama_small.reading.formats import text as text_format
from tests.support import read_documents, write_records

GOOD = '{"text": "fine"}\n'
SEPARATORS = {"lines": r"\n|<\|endoftext\|>", "endoftext": r"<\|endoftext\|>"}


@given(
    parts=st.lists(st.sampled_from(["a", "bé" * 9, " ", "\n", "\n", "<|endoftext|>"]), max_size=80),
    split_on=st.sampled_from(list(SEPARATORS)),
    most=st.sampled_from([None, 1, 7]),
)
def test_a_text_file_is_split_as_a_whole_would_be(tmp_path_factory, parts, split_on, most):
    text = "x" + "".join(parts)
    (path := tmp_path_factory.getbasetemp() / "parts.txt").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_format, "SECTION_CHARS", 50)
        found = read_documents(path, split_on=split_on, max_documents=most)
    assert found == [part.strip("\n") for part in re.split(SEPARATORS[split_on], text) if part.strip()][:most]


@pytest.mark.parametrize("split_on", ["lines", "blank-lines"])
def test_a_bad_byte_among_many_documents_is_named_by_its_line_or_skipped_alone(split_on):
    Path("a.txt").write_bytes(b"one\n\n" * 9000 + b"caf\xe9\n\n" + b"one\n\n" * 5)
    with pytest.raises(UserError, match="line 18001: byte 0xe9"):
        read_documents("a.txt", split_on=split_on)
    assert read_documents("a.txt", split_on=split_on, skip_bad_records=True) == ["one"] * 9005


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"text": "a", "text": "b"}', "two fields"),
        ('{"text": "a"}, {"text": "b"}', "broken JSON"),
        ('{"text": "\\ud83d"}', "a lone surrogate"),
        ('{"text": ["a"]}', "the field .* holds list"),
        ('{"body": "text"}', "no field"),
        ('["text"]', "expected a JSON object"),
    ],
)
def test_a_bad_record_among_many_is_named_by_its_line(record, message):
    Path("a.jsonl").write_text(GOOD * 3000 + record + "\n" + GOOD * 5)
    with pytest.raises(UserError, match=f"line 3001: {message}"):
        read_documents("a.jsonl")


def test_odd_records_among_many_change_nothing():
    texts = [f'"{number}",\n' if number % 1000 else None for number in range(5000)]
    Path("a.jsonl").write_text("".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts))
    assert read_documents("a.jsonl") == list(filter(None, texts))


def test_a_guessed_field_stays_the_only_one():
    Path("a.jsonl").write_text('{"title": "x"}\n' * 3000 + '{"title": "y", "body": "z"}\n')
    with pytest.raises(UserError, match=r"line 3001: .*found: title, body"):
        read_documents("a.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_a_field_that_puts_records_in_several_splits_is_refused(name):
    records = [{"text": "a", "split": "train"}] * 3000 + [{"text": "b", "split": "test"}]
    write_records("a.jsonl", records)
    parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    feather.write_feather(pyarrow.Table.from_pylist(records), "a.arrow")
    with pytest.raises(UserError, match=r'3001: the field "split".*--no-splits'):
        read_documents(name)
    assert len(read_documents(name, splits=False)) == 3001
