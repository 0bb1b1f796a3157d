"""Text files of any size. Line breaks around a document are not part of it."""

import re
from collections.abc import Iterator
from typing import IO

from llama_small.reading.formats.records import SECTION_CHARS, Section, sections

SEPARATORS = {
    "endoftext": re.compile(r"(<\|endoftext\|>)"),
    "lines": re.compile(r"(\n|<\|endoftext\|>)"),
    "blank-lines": re.compile(r"(\n[ \t]{0,256}\n|<\|endoftext\|>)"),
}
# Held back from each section, since a separator or the last line breaks may begin there.
LOOKAHEAD_CHARS = 1 << 10


def read_text(stream: IO[str], split_on: str) -> Iterator[Section]:
    pending, line, continues, is_empty = "", 1, False, True

    def drop_leading_breaks(text: str) -> str:
        nonlocal line
        body = text if continues else text.lstrip("\n")
        line += len(text) - len(body)
        return body

    def emit(text: str) -> Iterator[Section]:
        nonlocal is_empty
        first_line = line
        for section in sections(text, line, continues) if text else ():
            yield Section(section.text, section.continues, first_line)
            first_line, is_empty = first_line + section.text.count("\n"), False

    while block := stream.read(SECTION_CHARS):
        *finished, pending = SEPARATORS[split_on].split(pending + block)
        for document, separator in zip(finished[::2], finished[1::2], strict=True):
            body = drop_leading_breaks(document)
            yield from emit(body.rstrip("\n"))
            line, continues = line + body.count("\n") + separator.count("\n"), False
        pending = drop_leading_breaks(pending)
        while len(pending) > SECTION_CHARS + LOOKAHEAD_CHARS:
            section, pending = pending[:SECTION_CHARS], pending[SECTION_CHARS:]
            yield from emit(section)
            line, continues = line + section.count("\n"), True
    yield from emit(pending.rstrip("\n"))
    if is_empty:
        yield Section("")
