"""JSON Lines, and JSON arrays of any length."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    TOO_LARGE,
    BadRecord,
    FormatError,
    Record,
    choose_field,
    field_text,
    find_field,
    no_field,
)

BLOCK_CHARS = 1 << 16
# Joining files with `cat` leaves byte-order marks between records.
_GAP = re.compile(r"[\s\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def read_json(stream: IO[str], wanted: str | None) -> Iterator[Record]:
    field, is_guess = None, False
    for line, value in _values(stream):
        if isinstance(value, BadRecord):
            yield value
        elif not isinstance(value, dict):
            yield from field_text(value, "record", line) if _is_text(value) else [_not_an_object(value, line)]
        else:
            if field is None:
                # A list could be the text, in a form that we don't read.
                field = choose_field(
                    {n: _is_text(v) or isinstance(v, list) for n, v in value.items()}, wanted
                )
                is_guess = field is not None and not find_field([field], wanted)
            if is_guess and any(isinstance(v, str | list) for name, v in value.items() if name != field):
                raise FormatError(no_field(wanted, list(value)), line)
            if field in value:
                yield from field_text(value[field], str(field), line)
            else:
                yield BadRecord(no_field(field or wanted, list(value)), line)


def json_objects(stream: IO[str]) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    for line, value in _values(stream):
        if isinstance(value, str):
            value = {"text": value}
        yield line, value if isinstance(value, dict | BadRecord) else _not_an_object(value, line)


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _not_an_object(value: Any, line: int) -> BadRecord:
    return BadRecord(f"expected a JSON object, found {type(value).__name__}", line)


def _broken(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "a record nests deeper than the limit of about 1,000 levels"
    return f"broken JSON ({getattr(error, 'msg', error)})"


def _values(stream: IO[str]) -> Iterator[tuple[int, Any]]:
    line = 1
    while (start := stream.readline(BLOCK_CHARS)).isspace():
        line += start.count("\n")
    if start.lstrip().startswith("[") or start.strip() == "{":
        return _Scanner(stream, start, line).values()
    return _lines(stream, start, line)


def _lines(stream: IO[str], start: str, line: int) -> Iterator[tuple[int, Any]]:
    text = start if start.endswith("\n") else start + stream.readline(LARGEST_RECORD_CHARS + 1)
    while text:
        if len(text) > LARGEST_RECORD_CHARS:
            yield line, BadRecord(TOO_LARGE, line)
            while text and not text.endswith("\n"):
                text = stream.readline(BLOCK_CHARS)
        elif not text.isspace():
            try:
                value = json.loads(text.lstrip("\ufeff"))
            except (ValueError, RecursionError) as error:
                value = BadRecord(_broken(error), line)
            yield line, value
        text, line = stream.readline(LARGEST_RECORD_CHARS + 1), line + 1


class _Scanner:
    """The items of arrays, or objects that span lines, read through a sliding window."""

    def __init__(self, stream: IO[str], start: str, line: int) -> None:
        self._stream, self._window, self._position, self._line = stream, start, 0, line

    def values(self) -> Iterator[tuple[int, Any]]:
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
                value, end = _decode(self._window, self._position)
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
        self._position += found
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
