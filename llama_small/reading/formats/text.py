"""Text files of any size. Line breaks around a document are not part of it."""

import re
from collections.abc import Iterator
from itertools import repeat
from typing import IO

from llama_small.reading.formats.records import SECTION_CHARS, Section, Text, in_bulk

END_OF_TEXT = "<|endoftext|>"
SEPARATORS = {
    "endoftext": re.compile(r"<\|endoftext\|>"),
    "blank-lines": re.compile(r"\n[ \t]{0,256}\n|<\|endoftext\|>"),
}
# Held back from each section, since a separator or the last line breaks may begin there.
LOOKAHEAD_CHARS = 1 << 10


def read_text(stream: IO[str], split_on: str) -> Iterator[Text]:
    is_empty = True
    for text in _texts(stream, split_on):
        if text.text:
            is_empty = False
            yield text
    if is_empty:
        yield Section("")


def _texts(stream: IO[str], split_on: str) -> Iterator[Text]:
    pending = Section("", line=1)  # the document that is still open
    while block := stream.read(SECTION_CHARS):
        text = pending.text + block
        first, *others = _split(text, split_on)
        pending = pending._replace(text=first)
        if others:
            last = others.pop()
            yield from _sections(pending)
            last_line = pending.line + text.count("\n", 0, len(text) - len(last))
            documents = in_bulk(list(filter(None, map(str.strip, others, repeat("\n")))), last_line)
            if documents.is_faultless():
                yield documents
            else:
                yield from _one_by_one(text, len(first), others, pending.line)
            pending = Section(last, line=last_line)
        pending = _without_leading_breaks(pending)
        while len(pending.text) > SECTION_CHARS + LOOKAHEAD_CHARS:
            section, pending = _cut(pending)
            yield section
    yield from _sections(pending)


def _split(text: str, split_on: str) -> list[str]:
    if split_on == "lines":  # Several times faster than a pattern.
        return text.replace(END_OF_TEXT, "\n").split("\n")
    return SEPARATORS[split_on].split(text)


def _one_by_one(text: str, start: int, documents: list[str], first_line: int) -> Iterator[Section]:
    """The documents that follow `start` in the text, with their lines."""
    line = first_line + text.count("\n", 0, start)
    for document in documents:
        place = text.index(document, start)
        line += text.count("\n", start, place)
        yield from _sections(Section(document, line=line))
        line += document.count("\n")
        start = place + len(document)


def _sections(end_of_document: Section) -> Iterator[Section]:
    rest = _without_leading_breaks(end_of_document)
    rest = rest._replace(text=rest.text.rstrip("\n"))
    while len(rest.text) > SECTION_CHARS:
        section, rest = _cut(rest)
        yield section
    yield rest


def _cut(long: Section) -> tuple[Section, Section]:
    first = long.text[:SECTION_CHARS]
    rest = Section(long.text[SECTION_CHARS:], continues=True, line=long.line + first.count("\n"))
    return long._replace(text=first), rest


def _without_leading_breaks(section: Section) -> Section:
    if section.continues or not section.text.startswith("\n"):
        return section
    body = section.text.lstrip("\n")
    return Section(body, line=section.line + len(section.text) - len(body))
