import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from fsspec.compression import compr
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from llama_small.config.data_settings import DataSettings
from llama_small.data.text.corpus import open_corpus
from llama_small.errors import UserError
from llama_small.reading.documents import Tally
from llama_small.reading.formats import json_records, records, tables, text_field
from llama_small.reading.objects import read_objects
from llama_small.reading.sources import sources_to_score
from tests.support import make_documents, read_documents

DOCUMENTS = ['Café, "quoted"; and\nmore', "second\n\nparagraph", "third"]


def zstd_compress(content):
    buffer = io.BytesIO()
    with compr["zstd"](buffer, mode="wb") as file:
        file.write(content)
    return buffer.getvalue()


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstd_compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def as_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def as_parquet(documents):
    buffer = io.BytesIO()
    parquet.write_table(pa.table({"id": range(len(documents)), "text": documents}), buffer, row_group_size=2)
    return buffer.getvalue()


def as_arrow(documents, new=ipc.new_stream):
    buffer, table = io.BytesIO(), pa.table({"id": range(len(documents)), "text": documents})
    with new(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def as_lines(documents):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in documents)


WRITERS = {
    "a.jsonl": as_lines,
    "b.json": as_lines,
    "array.json": lambda documents: json.dumps([{"content": text} for text in documents], indent=1),
    "strings.json": json.dumps,
    "a.csv": lambda documents: as_table([("id", "text"), *enumerate(documents)]),
    "semicolons.CSV": lambda documents: as_table([("ID", "TEXT"), *enumerate(documents)], ";"),
    "a.tsv": lambda documents: as_table([("n", "body"), *enumerate(documents)], "\t"),
    "a.txt": "\n<|endoftext|>\n".join,
    "no-suffix": as_lines,
}
COLUMNAR_WRITERS = {
    "a.parquet": as_parquet,
    "a.arrow": as_arrow,
    "a.feather": lambda documents: as_arrow(documents, ipc.new_file),
}


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


documents = st.lists(
    st.tuples(st.text('ab é🙂",;\t\n\\{[\u2028', max_size=30), st.sampled_from([1, 1, 1, 4000])).map(
        lambda pair: "x" + pair[0] * pair[1] + "y"
    ),
    min_size=1,
    max_size=5,
)


@given(
    documents=documents,
    name=st.sampled_from([*WRITERS, *COLUMNAR_WRITERS]),
    compression=st.sampled_from(list(COMPRESSORS)),
    chunk_size=st.sampled_from([1, 2, 20_000]),
)
def test_every_format_compression_and_chunk_size_gives_the_same_tokens(
    tokenizer, corpus_file, documents, name, compression, chunk_size
):
    content = (
        COLUMNAR_WRITERS[name](documents) if name in COLUMNAR_WRITERS else WRITERS[name](documents).encode()
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = DataSettings(
            data=saved(f"{folder}/{name}{compression}", COMPRESSORS[compression](content)),
            val_data=corpus_file,
            val_documents=1,
            tokenizer=saved(f"{folder}/t.model", tokenizer.model),
            chunk_size=chunk_size,
            csv_quotes=True,
            cache_dir=folder,
        )
        tokens = open_corpus(settings).training[0].tokens.tolist()
    assert tokens == [piece for text in documents for piece in (1, *tokenizer.encode(text), 2)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n\n" + text + "\n\n",
        lambda text: text.rstrip("\n"),
    ],
    ids=["byte-order mark", "crlf", "blank lines", "no last newline"],
)
def test_untidy_files_read_like_clean_ones(name, untidy):
    assert read_documents(saved(f"é [1] {name}", untidy(WRITERS[name](DOCUMENTS)))) == DOCUMENTS


@pytest.mark.parametrize("title", ["Export\n", "Export, March\n\n", "sep=;\n", "Export;;\n;;\n"])
def test_a_title_above_the_header_is_passed_over(title):
    table = as_table([("id", "text", "kind"), *((1, text, "text") for text in DOCUMENTS)], ";")
    assert read_documents(saved("a.csv", title + table)) == DOCUMENTS


def test_spaces_after_separators_and_on_blank_lines_are_not_data():
    assert read_documents(saved("a.csv", 'id, text\n1, "a, b"\n   \n2, c\n')) == ["a, b", "c"]


@pytest.mark.parametrize("texts", [['"I went home.', "It rained.", 'I slept."'], ['"Hello," she said.']])
def test_an_unquoted_tsv_is_never_misread(texts):
    saved("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    with pytest.raises(UserError, match=r"line 2: .*--no-csv-quotes"):
        read_documents("a.tsv")
    assert read_documents("a.tsv", csv_quotes=False) == texts


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_named_after_its_inner_or_outer_compression(pack):
    assert read_documents(saved("a.parquet.gzip", pack(as_parquet(DOCUMENTS)))) == DOCUMENTS


def test_zstd_with_a_long_window():
    with open("a.jsonl.zst", "wb") as raw, compr["zstd"](raw, mode="wb", options={101: 28}) as file:
        file.write(as_lines(DOCUMENTS).encode())
    assert read_documents("a.jsonl.zst") == DOCUMENTS


def test_a_cell_that_says_text_is_not_a_header():
    with pytest.raises(UserError, match="found: body, kind"):
        read_documents(saved("a.csv", "body,kind\nhello,text\nworld,text\n"))


@pytest.mark.parametrize(
    ("split_on", "expected"),
    [
        ("endoftext", ["a\nb\n \nc", "d"]),
        ("lines", ["a", "b", "c", "d"]),
        ("blank-lines", ["a\nb", "c", "d"]),
    ],
)
def test_what_ends_a_text_files_documents(split_on, expected):
    assert read_documents(saved("a.md", "a\nb\n \nc\n<|endoftext|>d\n"), split_on=split_on) == expected


@pytest.mark.parametrize("length", range(records.SECTION_CHARS - 16, records.SECTION_CHARS + 3, 3))
def test_a_separator_across_two_blocks_still_separates(length):
    expected = ["a" * length, "b" * (length + records.SECTION_CHARS), "c"]
    assert read_documents(saved("a.txt", "\n<|endoftext|>\n".join(expected))) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_another_encoding_is_named_and_then_read(name, encoding):
    saved(name, WRITERS[name](DOCUMENTS).encode(encoding))
    with pytest.raises(UserError, match=rf"{name}, line \d.*--encoding"):
        read_documents(name)
    assert read_documents(name, encoding=encoding) == DOCUMENTS


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"text": "cut', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", GOOD + '{"body": "x", "url": "y"}', r'line 2: no field "text" \(found: body, url\)'),
        ("a.jsonl", '{"question": "x", "answer": "y"}', "found: question, answer.*--text-field"),
        ("a.jsonl", '{"id": "x", "messages": []}', "found: id, messages"),
        ("a.jsonl", '{"lang": "en", "paragraphs": ["x"]}', "found: lang, paragraphs"),
        ("a.jsonl", '{"title": "x"}\n{"title": "y", "body": "z"}', "line 1: .*found: title, body"),
        ("a.csv", "user,comment\n" + "ann,10\n" * 30 + "bob,hello\n", "line 32: .*found: user, comment"),
        ("a.jsonl", '{"title": "x"}\n' + GOOD, r'line 1: no field "text" \(found: title\)'),
        ("a.jsonl", "\n" + '{"title": "x"}\n' * 30 + GOOD, r'line 2: no field "text" \(found: title\)'),
        ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', 'line 2: two fields or columns are named "text"'),
        ("a.jsonl", GOOD + '{"text": "a"} {"text": "b"}', "line 2: broken JSON"),
        ("a.csv", "body,body\na,b\n", 'two fields or columns are named "body"'),
        ("a.csv", "id,text,,\n1,Well, then,\n", "line 2: 4 cells under a header of 2"),
        ("a.arrow", as_arrow(DOCUMENTS)[:-40], "cut short"),
        ("a.csv", "Export\nid;body\n1;a\n", "line 1: .*title"),
        ("a.arrow", as_arrow(["ab", "cd"]).replace(b"\2\0\0\0\4\0", b"\2\0\0\x7f\4\0"), "damaged"),
        ("a.arrow", b"", "cut short"),
        ("a.jsonl", GOOD + '{"text": ["x"]}', "line 2: .* holds list"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: a lone surrogate"),
        ("a.jsonl", GOOD + '{"text": ' + "[" * 200_000, "line 2: a record nests deeper"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}]', "line 3: broken JSON"),
        ("a.json", '[\n{"text": "a"},\n', "cut short"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: broken CSV"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", "Sales in the spring quarter\nid,body\n1,a\n", "line 1: .*title"),
        ("a.csv", "A sentence without a header.\nAnother one.\n", "line 1: .*should name the columns"),
        ("a.txt", b"one\n" * 20_000 + b"caf\xe9", "line 20001: byte 0xe9"),
        ("a.jsonl.zst", "version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        ("a.parquet", as_parquet(DOCUMENTS)[:-20], "cut short"),
        ("a.jsonl.gz", b"", "cut short"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_named_with_its_place_and_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        read_documents(saved(name, content))


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
@pytest.mark.parametrize("skip", [False, True])
def test_a_truncated_archive_is_never_taken_for_whole(suffix, skip):
    archive = COMPRESSORS[suffix](as_lines(make_documents(50)).encode())
    with pytest.raises(UserError, match="cut short"):
        read_documents(saved(f"a.jsonl{suffix}", archive[:-9]), skip_bad_records=skip)


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_a_record_past_the_limit_is_refused(name, monkeypatch):
    for module in (text_field, json_records, tables):
        monkeypatch.setattr(module, "LARGEST_RECORD_CHARS", 100_000)
    assert read_documents(saved(name, WRITERS[name](["x" * 99_000] * 3))) == ["x" * 99_000] * 3
    with pytest.raises(UserError, match="longer than the limit"):
        read_documents(saved(name, WRITERS[name](["fine", "x" * 300_000])))


def test_empty_and_bad_records_are_counted(capsys):
    lines = as_lines(make_documents(30)) + '{"text": ""}\n{"text": null}\n{"text": " "}\n{oops\n7\n' + GOOD
    tally = open_corpus(DataSettings(data=saved("a.jsonl", lines), skip_bad_records=True)).training[0].tally
    assert (tally.documents, tally.empty, tally.bad) == (31, 3, 2)
    assert "3 empty, 2 bad" in capsys.readouterr().err


@pytest.mark.parametrize("name", COLUMNAR_WRITERS)
def test_columns_are_read_as_text_and_as_records(name):
    saved(name, COLUMNAR_WRITERS[name](DOCUMENTS))
    assert read_documents(name) == DOCUMENTS
    assert objects_in(name) == [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]


def test_only_the_text_column_of_parquet_is_read():
    parquet.write_table(pa.table({"other": ["x" * 99] * 3, "text": DOCUMENTS}), "a.parquet")
    content = Path("a.parquet").read_bytes()
    saved("a.parquet", content[:4] + b"\xff" * 30 + content[34:])
    assert read_documents("a.parquet") == DOCUMENTS
    with pytest.raises(UserError, match="damaged"):
        objects_in("a.parquet")


def test_a_time_in_nanoseconds_does_not_stop_the_reading():
    parquet.write_table(pa.table({"at": pa.array([1], pa.timestamp("ns"))}), "a.parquet")
    assert objects_in("a.parquet") == [{"at": "1970-01-01 00:00:00.000000001"}]


def test_a_first_record_without_text_can_be_skipped():
    assert read_documents(saved("a.jsonl", '{"title": "x"}\n' + GOOD), skip_bad_records=True) == ["fine"]


def objects_in(name, parse=lambda record: record):
    settings = DataSettings(data=name)
    return list(read_objects(sources_to_score(settings)[0].files[0], settings, Tally(), parse, ["question"]))


@pytest.mark.parametrize("spelling", ["12.50", "1e3", "0.10000000000000000001", "7"])
@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_a_number_keeps_its_spelling(spelling, form):
    (record,) = objects_in(saved("a.json", form % f'{{"answer": {spelling}}}'))
    assert str(record["answer"]) == spelling
    assert record["answer"] == json.loads(spelling)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "question,answer,answer\nq,a,b\n"),
        ("a.jsonl", '{"question": "q", "answer": "a", "answer": "b"}'),
        ("a.json", '[{"messages": [{"answer": "a", "answer": "b"}]}]'),
    ],
)
def test_a_record_with_two_fields_of_one_name_is_refused(name, content):
    with pytest.raises(UserError, match='two fields or columns are named "answer"'):
        objects_in(saved(name, content))


def test_a_repeated_field_that_is_not_the_text_does_no_harm():
    assert read_documents(saved("a.csv", "id,text,id\n1,a,2\n")) == ["a"]


@pytest.mark.parametrize("bug", [KeyError, ValueError, AttributeError])
def test_our_own_bug_is_not_blamed_on_the_file(bug, monkeypatch):
    def faulty(*arguments):
        raise bug("ours")

    with pytest.raises(bug):
        objects_in(saved("a.jsonl", GOOD), faulty)
    monkeypatch.setattr(tables, "as_fields", faulty)
    with pytest.raises(bug):
        read_documents(saved("a.csv", "text\na\n"))


def as_zip(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, "Some text.")
    return buffer.getvalue()


def as_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.zip", as_zip("a.txt"), "a zip archive"),
        ("a.docx", as_zip("[Content_Types].xml"), "docx"),
        ("a.tar", as_tar(), "a tar archive"),
        ("a.tar.gz", gzip.compress(as_tar()), "a tar archive"),
        ("a.pdf", b"%PDF-1.7\n", "a PDF"),
        ("a.txt", b"%PDF-1.7\n", "a PDF"),
        ("a.jsonl", gzip.compress(b"{}"), "compressed"),
        ("a.bin", bytes(range(256)), "a binary file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_is_refused_as_what_it_is(name, content, what):
    for read in (read_documents, objects_in):
        with pytest.raises(UserError, match=what) as error:
            read(saved(name, content))
        assert "--encoding" not in str(error.value)


def test_one_files_encoding_never_garbles_another():
    saved("new.txt", "Café au lait"), saved("old.txt", "Thé vert".encode("cp1252"))
    with pytest.raises(UserError, match=r"old\.txt, line 1.*Save this file as UTF-8"):
        read_documents("new.txt", "old.txt")
    with pytest.raises(UserError, match=r"new\.txt.*would garble"):
        read_documents("new.txt", "old.txt", encoding="cp1252")
