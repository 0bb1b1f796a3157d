"""JSON Lines, and JSON arrays of any length."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    TOO_LARGE,
    USUAL_FIELDS,
    BadRecord,
    FormatError,
    Objects,
    as_fields,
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


def json_objects(stream: IO[str], bare_field: str | None, keeps_spelling: bool) -> Objects:
    """A bare string is a record that has only `bare_field`."""
    decoder = json.JSONDecoder(object_pairs_hook=as_fields, parse_float=Number if keeps_spelling else float)
    line = 1
    while (start := stream.readline(BLOCK_CHARS)).isspace():
        line += start.count("\n")
    spans_lines = start.lstrip().startswith("[") or start.strip() == "{"
    values = _Scanner(stream, start, line, decoder) if spans_lines else _lines(stream, start, line, decoder)
    for line, value in values:
        if isinstance(value, (dict, BadRecord)):
            yield line, value
        elif isinstance(value, str | None):
            yield line, {bare_field or USUAL_FIELDS[0]: value}
        else:
            yield line, BadRecord(f"expected a JSON object, found {value!r:.40}", line)


def _broken(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "a record nests deeper than the limit of about 1,000 levels"
    return f"broken JSON ({getattr(error, 'msg', error)})"


def _lines(stream: IO[str], start: str, line: int, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    text = start if start.endswith("\n") else start + stream.readline(LARGEST_RECORD_CHARS + 1)
    while text:
        if len(text) > LARGEST_RECORD_CHARS:
            yield line, BadRecord(TOO_LARGE, line)
            while text and not text.endswith("\n"):
                text = stream.readline(BLOCK_CHARS)
        elif record := text.lstrip("\ufeff").strip():
            try:
                value, end = decoder.raw_decode(record)  # twice as fast as decode() on short records
                if end < len(record):
                    value = BadRecord("broken JSON (more text follows the record)", line)
            except (ValueError, RecursionError) as error:
                value = BadRecord(_broken(error), line)
            yield line, value
        text, line = stream.readline(LARGEST_RECORD_CHARS + 1), line + 1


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
            self._window, self._position = unread + block, 0
        return bool(block)
