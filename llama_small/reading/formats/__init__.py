"""From a file's bytes to its records, by format."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from llama_small.config.data_settings import DataSettings
from llama_small.reading.files import DataFile
from llama_small.reading.formats.json_records import json_objects, read_json
from llama_small.reading.formats.records import BadRecord, FormatError, Record, wrong_encoding
from llama_small.reading.formats.tables import csv_objects, parquet_objects, read_csv, read_parquet
from llama_small.reading.formats.text import read_text

JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
CONTROL_BYTES = re.compile(rb"[\x00-\x08]|^%PDF")


def read_records(file: DataFile, settings: DataSettings, on_read: Callable[[int], None]) -> Iterator[Record]:
    kind = file.type.kind if file.type.kind != "unknown" else sniff(file)
    with file.open(on_read) as stream:
        if kind == "parquet":
            yield from read_parquet(stream, settings.text_field)
            return
        text = _decoded(stream, kind, settings)
        if kind == "json":
            yield from read_json(text, settings.text_field)
        elif kind == "csv":
            yield from read_csv(
                text, settings.text_field, settings.csv_quotes, tabs_first=file.type.suffix == "tsv"
            )
        else:
            yield from read_text(text, settings.split_on)


def read_fields(
    file: DataFile, settings: DataSettings, telling_names: Sequence[str]
) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    """Each record whole, with its line. A table's header is the row with one of `telling_names`."""
    # JSON Lines are often saved as .txt.
    kind = file.type.kind if file.type.kind not in ("unknown", "text") else sniff(file)
    with file.open() as stream:
        if kind == "parquet":
            yield from parquet_objects(stream)
        elif kind == "csv":
            yield from csv_objects(
                _decoded(stream, kind, settings),
                telling_names,
                settings.csv_quotes,
                file.type.suffix == "tsv",
            )
        elif kind == "json":
            yield from json_objects(_decoded(stream, kind, settings))
        else:
            raise FormatError("plain text, where records with fields are needed: JSON, Parquet or CSV")


def _decoded(stream: io.BufferedReader, kind: str, settings: DataSettings) -> io.TextIOWrapper:
    is_wide = settings.encoding.startswith(("utf-16", "utf-32"))
    if not is_wide and (kind == "binary" or b"\0" in stream.peek(4)[:4]):
        raise FormatError(f"a binary file, or {wrong_encoding(settings.encoding)}", line=1)
    # Bad bytes become lone surrogates, so that the record that holds them can be named.
    encoding = "utf-8-sig" if settings.encoding == "utf-8" else settings.encoding
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def sniff(file: DataFile) -> Literal["json", "text", "binary"]:
    """What a file holds, when its name doesn't say."""
    try:
        with file.open() as stream:
            start = stream.read(4096)
    except Exception:
        return "text"  # Reading it then reports the fault, with its cause.
    return "binary" if CONTROL_BYTES.search(start) else "json" if JSON_START.match(start) else "text"
