"""Documents to chunks, and chunks to ids: BOS, if the tokenizer uses one, + text + EOS."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np

from llama_small.process import usable_cores
from llama_small.reading.documents import Tally, digest
from llama_small.reading.formats.records import LARGEST_RECORD_CHARS, SECTION_CHARS, Section
from llama_small.tokenizer.interface import CONTEXT_CHARS, UNJOINED_CONTEXT, Tokenizer

CHUNK_CHARS = (1 << 20) * min(2 * usable_cores(), 32)
# Progress is saved at the end of a file once this much has been read since the last time.
SAVE_AFTER_CHARS = 1 << 20
# Text with no safe place to cut, such as one character repeated, is cut anyway at this length.
LONGEST_UNCUT_CHARS = 1 << 22


class Span(NamedTuple):
    """Text that encodes, after its context, to the ids that it has within its whole document."""

    context: str
    text: str
    ends_document: bool


class Chunk(NamedTuple):
    spans: list[Span]
    tally: Tally | None  # the reader's, if the chunk ends with a file


def without_duplicates(sections: Iterable[Section], seen: set[int], tally: Tally) -> Iterator[Section]:
    """Documents past the limit on a record's size are kept unchecked, so that memory stays bounded."""
    document = 0

    def number(section: Section) -> int:
        nonlocal document
        document += not section.continues
        return document

    most = LARGEST_RECORD_CHARS // SECTION_CHARS
    for _, rest in groupby(sections, number):
        start = list(islice(rest, most + 1))
        hashed = hash(tuple(digest(section.text) for section in start))
        if hashed in seen and len(start) <= most:
            tally.duplicates += 1
        else:
            seen.add(hashed)
            yield from chain(start, rest)  # noqa: B031


def spans(sections: Iterable[Section], tokenizer: Tokenizer) -> Iterator[Span]:
    """Move each cut within a document to a place that no piece spans."""
    context = pending = ""
    for section in sections:
        if not section.continues:
            if pending:
                yield Span(context, pending, ends_document=True)
            context = pending = ""
        elif len(pending) >= SECTION_CHARS // 2:
            cut = tokenizer.last_boundary(pending)
            if cut:
                yield Span(context, pending[:cut], ends_document=False)
                context, pending = pending[max(0, cut - CONTEXT_CHARS) : cut], pending[cut:]
            elif len(pending) > LONGEST_UNCUT_CHARS:
                yield Span(context, pending, ends_document=False)
                context, pending = UNJOINED_CONTEXT, ""
        pending += section.text
    if pending:
        yield Span(context, pending, ends_document=True)


def chunks(files: Iterable[Iterable[Span]], tally: Tally, chunk_size: int) -> Iterator[Chunk]:
    """At most `chunk_size` documents and about CHUNK_CHARS characters at a time."""
    pending: list[Span] = []
    chars = unsaved_chars = 0
    for file in files:
        for span in file:
            if len(pending) == chunk_size or chars >= CHUNK_CHARS:
                yield Chunk(pending, None)
                pending, chars = [], 0
            pending.append(span)
            chars, unsaved_chars = chars + len(span.text), unsaved_chars + len(span.text)
        if unsaved_chars >= SAVE_AFTER_CHARS:
            yield Chunk(pending, dataclasses.replace(tally))
            pending, chars, unsaved_chars = [], 0, 0
    yield Chunk(pending, dataclasses.replace(tally))


def encode(spans: list[Span], tokenizer: Tokenizer) -> np.ndarray:
    bos, eos = np.array(tokenizer.opening, np.int32), np.array([tokenizer.eos_id], np.int32)
    parts = [bos[:0]]
    for span, ids in zip(spans, tokenizer.encode_batch([s.context + s.text for s in spans]), strict=True):
        parts += [ids[len(tokenizer.encode(span.context)) :]] if span.context else [bos, ids]
        if span.ends_document:
            parts.append(eos)
    return np.concatenate(parts)
