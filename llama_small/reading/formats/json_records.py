"""JSON Lines, and JSON arrays of any length."""

import json
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import IO, Any

from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    SECTION_CHARS,
    SPLIT_FIELD,
    TOO_LARGE,
    USUAL_FIELDS,
    BadRecord,
    Documents,
    FormatError,
    Objects,
    as_fields,
    in_bulk,
)

BLOCK_CHARS = 1 << 16
# Joining files with `cat` leaves byte-order marks between records.
_GAP = re.compile(r"[\s\ufeff]*")


class Number(float):
    """As text it keeps its spelling, since an answer of 12.50 is not 12.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = str(spelling)

    def __repr__(self) -> str:
        return self._spelling


class Lines:
    """Some lines of a JSON Lines file."""

    def __init__(self, text: str, line: int, decoder: json.JSONDecoder, bare_field: str | None) -> None:
        self._text = text.removesuffix("\n")
        self._first_line = line
        self._decoder = decoder
        self._bare_field = bare_field
        self.count = self._text.count("\n") + 1

    def __iter__(self) -> Objects:
        for line, text in enumerate(self._text.split("\n"), self._first_line):
            if len(text) > LARGEST_RECORD_CHARS:
                yield line, BadRecord(TOO_LARGE, line)
            elif record := text.lstrip("\ufeff").strip():
                try:
                    value, end = self._decoder.raw_decode(record)  # twice as fast as decode()
                    if end < len(record):
                        value = BadRecord("broken JSON (more text follows the record)", line)
                except (ValueError, RecursionError) as error:
                    value = BadRecord(_broken(error), line)
                yield line, _as_object(value, line, self._bare_field)

    def documents(self, field: str, must_be_alone: bool) -> Documents | None:
        """The field's text in all records at once, or None if any of them needs a closer look."""
        if len(self._text) > SECTION_CHARS or self._text.count(f'"{field}"') != self.count:
            return None
        if f'"{SPLIT_FIELD}"' in self._text:
            return None
        try:
            records = json.loads("[" + self._text.replace("\n", ",\n") + "]")
            documents = in_bulk(list(map(itemgetter(field), records)), self._first_line + self.count - 1)
        except (ValueError, RecursionError, KeyError, TypeError):
            return None
        if len(records) != self.count or (must_be_alone and max(map(len, records)) > 1):
            return None
        return documents if documents.is_faultless() else None


def json_groups(stream: IO[str], bare_field: str | None, keeps_spelling: bool) -> Iterator[Lines | Objects]:
    """The records, in groups. A bare string is a record that has only `bare_field`."""
    decoder = json.JSONDecoder(object_pairs_hook=as_fields, parse_float=Number if keeps_spelling else float)
    line = 1
    while (text := stream.readline(BLOCK_CHARS)).isspace():
        line += text.count("\n")
    if text.lstrip().startswith("[") or text.strip() == "{":
        yield ((at, _as_object(value, at, bare_field)) for at, value in _Scanner(stream, text, line, decoder))
        return
    while text:
        if not text.endswith("\n"):
            text += stream.readline(LARGEST_RECORD_CHARS + 1)
        yield (lines := Lines(text, line, decoder, bare_field))
        line += lines.count
        while text and not text.endswith("\n"):  # the rest of a record that is too large
            text = stream.readline(BLOCK_CHARS)
        text = stream.read(SECTION_CHARS // 2)


def _as_object(value: Any, line: int, bare_field: str | None) -> dict[str, Any] | BadRecord:
    if isinstance(value, (dict, BadRecord)):
        return value
    if isinstance(value, str | None):
        return {bare_field or USUAL_FIELDS[0]: value}
    return BadRecord(f"expected a JSON object, found {value!r:.40}", line)


def _broken(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "a record nests deeper than the limit of about 1,000 levels"
    return f"broken JSON ({getattr(error, 'msg', error)})"


class _Scanner:
    """The items of arrays, or objects that span lines, read through a sliding window."""

    def __init__(self, stream: IO[str], start: str, line: int, decoder: json.JSONDecoder) -> None:
        self._stream = stream
        self._decoder = decoder
        self._window = start
        self._position = 0
        self._line = line

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._line, self._value()
                continue
            while not self._take("]"):
                if not self._peek():
                    raise FormatError("the JSON array is never closed, so the file is cut short", self._line)
                yield self._line, self._value()
                if not self._take(",") and self._peek() not in ("]", ""):
                    raise FormatError("broken JSON (expected a comma)", self._line)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
            except (ValueError, RecursionError) as error:
                # Only an open string or a fault at the window's edge can be cured by reading on.
                stop = getattr(error, "pos", self._position)
                incomplete = "Unterminated" in str(error) or stop > len(self._window) - 16
                if not (incomplete and self._extend()):
                    self._move_to(stop)
                    raise FormatError(_broken(error), self._line) from None
            else:
                self._move_to(end)
                return value

    def _peek(self) -> str:
        while True:
            gap = _GAP.match(self._window, self._position)
            self._move_to(gap.end() if gap else self._position)
            if self._position < len(self._window) or not self._extend():
                return self._window[self._position : self._position + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        if found:
            self._position += 1
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        unread = self._window[self._position :]
        if len(unread) > LARGEST_RECORD_CHARS:
            raise FormatError(TOO_LARGE, self._line)
        # Doubling keeps the repeated attempts on one long record linear in total.
        block = self._stream.read(min(max(BLOCK_CHARS, len(unread)), LARGEST_RECORD_CHARS + 1 - len(unread)))
        if block:
            self._window = unread + block
            self._position = 0
        return bool(block)
