"""From a file's bytes to its records, by format."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.files import COLUMNAR_KINDS, DAMAGE, RECORD_KINDS, DataFile, Kind
from llama_small.reading.formats.columns import columnar_objects
from llama_small.reading.formats.json_records import Lines, json_groups
from llama_small.reading.formats.records import FormatError, Objects, Record, wrong_encoding
from llama_small.reading.formats.tables import csv_objects
from llama_small.reading.formats.text import read_text
from llama_small.reading.formats.text_field import cell_may_be_text, choose_field, texts, value_may_be_text

START_BYTES = 4096
JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
WIDE_TEXT_START = (b"\xff\xfe", b"\xfe\xff")
CONTROL_BYTE = re.compile(rb"[\x00-\x08]")
NOT_TEXT = {
    rb"PK\x03\x04.*(\[Content_Types\]\.xml|word/|xl/|mimetype)": (
        "a zipped document, such as docx, xlsx or epub. Save it as plain text or CSV"
    ),
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it, and name the folder",
    rb".{257}ustar[\x00 ]": "a tar archive. Unpack it, and name the folder",
    rb"%PDF-\d": "a PDF document. Extract its text first",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY": "compressed. Add .gz, .zst, .xz or .bz2 to its name",
    rb"PAR1\x15": "a Parquet file. End its name with .parquet",
}


def read_records(file: DataFile, settings: DataSettings, on_read: Callable[[int], None]) -> Iterator[Record]:
    """The text of each document."""
    kind = kind_of(file)
    with file.open(on_read) as stream:
        if kind in RECORD_KINDS:
            groups = _groups(stream, file, kind, settings, [settings.text_field], is_for_text=True)
            yield from texts(groups, settings, cell_may_be_text if kind == "csv" else value_may_be_text)
        else:
            yield from read_text(_decoded(stream, kind, settings), settings.split_on)


def read_fields(file: DataFile, settings: DataSettings, telling_names: Sequence[str]) -> Objects:
    """Each record whole, with its line. A table's header is the row with one of `telling_names`."""
    # JSON Lines are often saved as .txt.
    kind = _sniff(file) if file.type.kind == "text" else kind_of(file)
    with file.open() as stream:
        yield from chain.from_iterable(
            _groups(stream, file, kind, settings, telling_names, is_for_text=False)
        )


def kind_of(file: DataFile) -> Kind:
    return _sniff(file) if file.type.kind == "unknown" else file.type.kind


def _groups(
    stream: io.BufferedReader,
    file: DataFile,
    kind: Kind,
    settings: DataSettings,
    telling_names: Sequence[str | None],
    is_for_text: bool,
) -> Iterable[Lines | Objects]:
    def text_column(holds_text: dict[str, bool]) -> str:
        return choose_field(holds_text, settings.text_field)

    if kind in COLUMNAR_KINDS:
        return [columnar_objects(stream, kind, text_column if is_for_text else None)]
    text = _decoded(stream, kind, settings)
    if kind == "csv":
        return [csv_objects(text, telling_names, settings.csv_quotes, tabs_first=file.type.suffix == "tsv")]
    if kind == "json":
        return json_groups(text, settings.text_field, keeps_spelling=not is_for_text)
    raise FormatError("plain text, where records with fields are needed: JSON, CSV, Parquet or Arrow")


def _decoded(stream: io.BufferedReader, kind: Kind, settings: DataSettings) -> io.TextIOWrapper:
    start = stream.peek(START_BYTES)
    encoding = settings.encoding
    if what := _not_text(start):
        raise FormatError(f"not text, but {what}")
    if not encoding.startswith(("utf-16", "utf-32")):
        if kind == "binary":
            raise FormatError("a binary file, not text. Name text, JSON, CSV, Parquet or Arrow files")
        if b"\0" in start[:4]:
            raise FormatError(f"a binary file, or {wrong_encoding(encoding)}", line=1)
    if not encoding.startswith("utf-8") and _is_utf8_beyond_ascii(start):
        raise FormatError(f"UTF-8 text, which --encoding {encoding} would garble. Save all files as UTF-8")
    # Bad bytes become lone surrogates, so that the record that holds them can be named.
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


def _is_utf8_beyond_ascii(start: bytes) -> bool:
    text = start.decode(errors="replace").removesuffix("\ufffd")  # The last character may be cut.
    return not text.isascii() and "\ufffd" not in text


def _not_text(start: bytes) -> str | None:
    return next((what for mark, what in NOT_TEXT.items() if re.match(mark, start, re.DOTALL)), None)


def _sniff(file: DataFile) -> Kind:
    """What a file holds, when its name doesn't say."""
    start = b""
    # Reading it then reports the fault, with its cause.
    with suppress(UserError, OSError, *DAMAGE), file.open() as stream:
        start = stream.read(START_BYTES)
    if _not_text(start) or (CONTROL_BYTE.search(start) and not start.startswith(WIDE_TEXT_START)):
        return "binary"
    return "json" if JSON_START.match(start) else "text"
