"""From records with fields to the text in one of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, islice
from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.console import say
from llama_small.reading.formats.json_records import Lines
from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    REPEATED,
    SECTION_CHARS,
    TOO_LARGE,
    USUAL_FIELDS,
    BadRecord,
    Documents,
    FormatError,
    Objects,
    Record,
    Section,
    SplitField,
    find_field,
    no_field,
    repeated,
    sections,
)

RECORDS_TO_CHOOSE_FROM = 20  # since the first may be the odd one
NEVER_THE_TEXT = re.compile(r"(.*_)?(id|uuid|url|path|hash|date|label|source|type|version)", re.IGNORECASE)
NUMBER_OR_NOTHING = re.compile(r"[-+\d.,\s]*(?:\d[eE][-+]?\d+)?")


def value_may_be_text(value: Any) -> bool:
    """A list could be the text, in a form that we don't read."""
    return value is REPEATED or (isinstance(value, str | list) and bool(value))


def cell_may_be_text(cell: Any) -> bool:
    return cell is REPEATED or not NUMBER_OR_NOTHING.fullmatch(cell)


def choose_field(holds_text: Mapping[str, bool], wanted: str | None, line: int = 0) -> str:
    if found := find_field(list(holds_text), wanted):
        return found
    candidates = [name for name in holds_text if holds_text[name]]
    if wanted or len(candidates) != 1 or NEVER_THE_TEXT.fullmatch(candidates[0]):
        raise FormatError(no_field(wanted, list(holds_text)), line)
    _announce(candidates[0])
    return candidates[0]


def texts(
    groups: Iterable[Lines | Objects], settings: DataSettings, may_be_text: Callable[[Any], bool]
) -> Iterator[Record]:
    wanted = settings.text_field
    split_field = SplitField(settings.splits)
    field = None

    def one_by_one_or_in_bulk() -> Iterator[tuple[int, Any]]:
        """In bulk only once the field is chosen."""
        for group in groups:
            if field and isinstance(group, Lines) and (documents := group.documents(field, is_guess)):
                yield documents.line, documents
            else:
                yield from group

    objects = one_by_one_or_in_bulk()
    first_line, first = next(objects, (0, None))
    while isinstance(first, BadRecord):
        yield first
        first_line, first = next(objects, (0, None))
    if first is None:
        return
    ahead: list[tuple[int, dict[str, Any] | BadRecord]] = [(first_line, first)]
    if (wanted or USUAL_FIELDS[0]) not in first:
        ahead += islice(objects, RECORDS_TO_CHOOSE_FROM - 1)
    holds_text: dict[str, bool] = {}
    for _, record in ahead:
        if isinstance(record, dict):
            holds_text |= {name: holds_text.get(name) or may_be_text(record[name]) for name in record}
    field = choose_field(holds_text, wanted, first_line)
    is_guess = not find_field([field], wanted)

    for line, record in chain(ahead, objects):
        if isinstance(record, (Documents, BadRecord)):
            yield record
            continue
        split_field.check(record, line)
        if is_guess and any(may_be_text(value) for name, value in record.items() if name != field):
            if find_field(list(record), None):  # The usual field is missing from the first records.
                raise FormatError(no_field(None, list(first)), first_line)
            raise FormatError(no_field(None, list(record)), line)
        elif field not in record:
            yield BadRecord(no_field(field, list(record)), line)
        elif isinstance(text := record[field], str) and len(text) <= SECTION_CHARS:
            yield Section(text, False, line)
        else:
            yield from _unusual_text(text, field, line)


def _unusual_text(value: Any, field: str, line: int) -> Iterator[Record]:
    if value is REPEATED:
        raise FormatError(repeated(field), line)
    if not isinstance(value, str | None):
        yield BadRecord(f'the field "{field}" holds {type(value).__name__}, not text', line)
    elif value and len(value) > LARGEST_RECORD_CHARS:
        yield BadRecord(TOO_LARGE, line)
    else:
        yield from sections(value or "", line)


@cache
def _announce(field: str) -> None:
    say(f"Taking the text from {field!r}, the only field that holds any")
