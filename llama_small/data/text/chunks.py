"""Documents to chunks, and chunks to ids: BOS, if the tokenizer uses one, + text + EOS."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np

from llama_small.data.epochs import Tokens
from llama_small.process import usable_cores
from llama_small.reading.documents import Tally
from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    SECTION_CHARS,
    Documents,
    Section,
    Text,
    in_bulk,
)
from llama_small.tokenizer.interface import CONTEXT_CHARS, UNJOINED_CONTEXT, Tokenizer

CHUNK_CHARS = (1 << 20) * min(usable_cores(), 16)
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
    spans: list[Span | Documents]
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
        hashed = hash(tuple(section.text for section in start))
        if hashed in seen and len(start) <= most:
            tally.duplicates += 1
        else:
            seen.add(hashed)
            yield from chain(start, rest)  # noqa: B031


def spans(texts: Iterable[Text], tokenizer: Tokenizer) -> Iterator[Span | Documents]:
    """Move each cut within a document to a place that no token spans."""
    context = pending = ""
    for text in texts:
        if isinstance(text, Documents) or not text.continues:
            if pending:
                yield Span(context, pending, ends_document=True)
            context = pending = ""
        elif len(pending) >= SECTION_CHARS // 2:
            if cut := tokenizer.last_boundary(pending):
                yield Span(context, pending[:cut], ends_document=False)
                context = pending[max(0, cut - CONTEXT_CHARS) : cut]
                pending = pending[cut:]
            elif len(pending) > LONGEST_UNCUT_CHARS:
                yield Span(context, pending, ends_document=False)
                context = UNJOINED_CONTEXT
                pending = ""
        if isinstance(text, Documents):
            yield text
        else:
            pending += text.text
    if pending:
        yield Span(context, pending, ends_document=True)


def in_groups(files: Iterator[Iterator[Text]]) -> Iterator[Iterator[Text]]:
    """Small files joined up to the next save, so that their text too is handled in bulk."""

    def group(first: Iterator[Text]) -> Iterator[Text]:
        chars = 0
        for file in chain([first], files):
            for text in file:
                chars += len(text.text)
                yield text
            if chars >= SAVE_AFTER_CHARS:
                return

    return map(group, files)


def chunks(files: Iterable[Iterable[Span | Documents]], tally: Tally, chunk_size: int) -> Iterator[Chunk]:
    """At most `chunk_size` documents and about CHUNK_CHARS characters at a time."""
    pending: list[Span | Documents] = []
    documents = chars = unsaved_chars = 0
    for file in files:
        for span in _no_larger_than(chunk_size, file):
            count = len(span.texts) if isinstance(span, Documents) else 1
            if documents + count > chunk_size or chars >= CHUNK_CHARS:
                yield Chunk(pending, None)
                pending = []
                documents = chars = 0
            pending.append(span)
            documents += count
            chars += len(span.text)
            unsaved_chars += len(span.text)
        if unsaved_chars >= SAVE_AFTER_CHARS:
            yield Chunk(pending, dataclasses.replace(tally))
            pending = []
            documents = chars = unsaved_chars = 0
    yield Chunk(pending, dataclasses.replace(tally))


def _no_larger_than(size: int, spans: Iterable[Span | Documents]) -> Iterator[Span | Documents]:
    for span in spans:
        if isinstance(span, Documents) and len(span.texts) > size:
            yield from (
                in_bulk(span.texts[start : start + size]) for start in range(0, len(span.texts), size)
            )
        else:
            yield span


def encode(spans: Sequence[Span | Documents], tokenizer: Tokenizer) -> np.ndarray:
    return encode_with_bounds(spans, tokenizer).ids


def encode_with_bounds(spans: Sequence[Span | Documents], tokenizer: Tokenizer) -> Tokens:
    """The bounds are 0, and the end of each document that ends here."""
    texts: list[str] = []
    contexts: dict[int, str] = {}
    unfinished: list[int] = []
    for span in spans:
        if isinstance(span, Documents):
            texts += span.texts
            continue
        if span.context:
            contexts[len(texts)] = span.context
        if not span.ends_document:
            unfinished.append(len(texts))
        texts.append(span.text)
    text_ids, lengths = tokenizer.encode_joined(contexts, texts)

    opens = np.full(len(texts), bool(tokenizer.opening))
    opens[list(contexts)] = False
    closes = np.full(len(texts), True)
    closes[unfinished] = False
    lengths = lengths + opens + closes
    ends = np.cumsum(lengths)
    ids = np.full(lengths.sum(), -1, np.int32)
    ids[(ends - lengths)[opens]] = tokenizer.bos_id
    ids[ends[closes] - 1] = tokenizer.eos_id
    ids[ids < 0] = text_ids
    return Tokens(ids, np.append(0, ends[closes]))
