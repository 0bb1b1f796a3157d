"""What every format's reader yields, and the choice of the field that holds the text."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from llama_small.console import say
from llama_small.errors import UserError

# A long document travels in sections of this many characters, so that memory doesn't grow with it.
SECTION_CHARS = 1 << 15
LARGEST_RECORD_CHARS = 1 << 26
TOO_LARGE = f"a record is longer than the limit of {LARGEST_RECORD_CHARS:,} characters"
USUAL_FIELDS = ("text", "content")
NEVER_THE_TEXT = re.compile(r"(.*_)?(id|uuid|url|path|hash|date|label|source|type|version)", re.IGNORECASE)


class Section(NamedTuple):
    """A document, or a stretch of a long one. An empty text stands for an empty or null document."""

    text: str
    continues: bool = False  # the previous section's document
    line: int = 0


class BadRecord(NamedTuple):
    """A record that can't be read, but after which reading can go on."""

    cause: str
    line: int


Record = Section | BadRecord


class FormatError(UserError):
    """A fault that ends a file. The reader of documents adds the file's name."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


class RecordError(Exception):
    """Raised about one record's fields. The reader adds its place, or skips it."""


def wrong_encoding(encoding: str) -> str:
    return f"not {encoding} text. Pass the right --encoding, such as cp1252 or utf-16"


def sections(text: str, line: int, continues: bool = False) -> Iterator[Section]:
    for start in range(0, len(text) or 1, SECTION_CHARS):
        yield Section(text[start : start + SECTION_CHARS], continues or start > 0, line)


def find_field(names: list[str], wanted: str | None) -> str | None:
    """`wanted`, or else a usual field, as `names` spell it."""
    spellings = {name.strip().lower(): name for name in reversed(names)}
    for candidate in [wanted] if wanted else USUAL_FIELDS:
        if found := candidate if candidate in names else spellings.get(candidate.lower()):
            return found
    return None


def choose_field(holds_text: Mapping[str, bool], wanted: str | None) -> str | None:
    """The field to read, given which fields could be text. None if that isn't clear."""
    found = find_field(list(holds_text), wanted)
    if found or wanted:
        return found
    candidates = [name for name in holds_text if holds_text[name]]
    if len(candidates) != 1 or NEVER_THE_TEXT.fullmatch(candidates[0]):
        return None
    _announce(candidates[0])
    return candidates[0]


@cache
def _announce(field: str) -> None:
    say(f"Taking the text from {field!r}, the only field that holds any")


def no_field(wanted: str | None, names: list[str]) -> str:
    found = ", ".join(repr(name[:40])[1:-1] for name in names[:20]) or "none"
    return f'no field "{wanted or USUAL_FIELDS[0]}" (found: {found}). Pass --text-field with the right one'


def field_text(value: Any, field: str, line: int) -> Iterator[Record]:
    if value is not None and not isinstance(value, str):
        yield BadRecord(f'the field "{field}" holds {type(value).__name__}, not text', line)
    elif value and len(value) > LARGEST_RECORD_CHARS:
        yield BadRecord(TOO_LARGE, line)
    else:
        yield from sections(value or "", line)
