"""Cutting documents into passages, and choosing among them without a random draw."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from llama_small.data.hashes import BLOCK_LENGTH
from llama_small.reading.documents import digest
from llama_small.reading.formats.records import Documents, Section, Text

PASSAGE_CHARS = 4096


class Bundle(NamedTuple):
    """Enough sections for numpy to be worth calling."""

    texts: list[str]
    continuing: list[int]  # the indices of those that continue the previous one's document
    chars: int


def bundles(stream: Iterable[Text]) -> Iterator[Bundle]:
    texts: list[str] = []
    continuing: list[int] = []
    chars = 0
    for text in stream:
        if isinstance(text, Documents):
            texts += text.texts
        else:
            if text.continues:
                continuing.append(len(texts))
            texts.append(text.text)
        chars += len(text.text)
        if chars >= BLOCK_LENGTH:
            yield Bundle(texts, continuing, chars)
            texts = []
            continuing = []
            chars = 0
    if texts:
        yield Bundle(texts, continuing, chars)


def passages(text: str, size: int) -> Iterator[str]:
    """`text` in parts of at most `size` characters that end with a line, or else a word."""
    start = 0
    while len(text) - start > size:
        earliest = start + size // 2
        latest = start + size
        end = text.rfind("\n", earliest, latest) + 1 or text.rfind(" ", earliest, latest) + 1 or latest
        yield text[start:end]
        start = end
    yield text[start:]


def _keep_passages(sections: Iterable[Section], size: int, keeps: Callable[[str], bool]) -> Iterator[Section]:
    """The passages that `keeps` accepts. After a gap, a new document starts."""
    unbroken = False
    for section in sections:
        unbroken = unbroken and section.continues
        for kept, run in groupby(passages(section.text, size), keeps):
            if kept:
                yield Section("".join(run), continues=unbroken)
            unbroken = kept


def lowest_by_hash(texts: Iterable[str], size: int, budget: float) -> list[str]:
    """An even sample of distinct passages, of at most `budget` bytes but at least one passage."""
    parts = (part for text in texts for part in passages(text, size) if not part.isspace())
    by_hash = {digest(part.strip()): part for part in parts}
    ascending = np.sort(np.fromiter(by_hash, np.uint64))
    return first_within((by_hash[int(hashed)] for hashed in ascending), budget)


def first_within(texts: Iterable[str], budget: float) -> list[str]:
    """At most `budget` bytes, but at least one text."""
    chosen: list[str] = []
    for text in texts:
        budget -= len(text.encode())
        if budget < 0 and chosen:
            break
        chosen.append(text)
    return chosen


def spread_evenly(sections: Iterable[Section], sizes: np.ndarray, budget: int) -> Iterator[Section]:
    """At most `budget` bytes, in passages at even distances. A long document counts as a shorter one.

    `sizes` are the bytes of each document.
    """
    longest = max(water_level(sizes, budget), 4 * float(np.median(sizes)))
    counted = np.minimum(sizes, longest)
    rates = iter((counted / sizes * budget / counted.sum()).tolist())
    rate = credit = 0.0

    def with_rates() -> Iterator[Section]:
        nonlocal rate
        for section in sections:
            rate = rate if section.continues else next(rates)
            yield section

    def is_earned(passage: str) -> bool:
        nonlocal credit
        size = len(passage.encode())
        credit += rate * size
        if credit < size - 1e-6:
            return False
        credit -= size
        return True

    return _keep_passages(with_rates(), min(PASSAGE_CHARS, max(1, budget // 16)), is_earned)


def water_level(sizes: np.ndarray, budget: int) -> float:
    """The cap at which the sizes add up to `budget`."""
    ascending = np.sort(sizes)
    smaller = np.cumsum(ascending) - ascending
    return float(((budget - smaller) / np.arange(len(sizes), 0, -1)).max())
