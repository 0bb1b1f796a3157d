"""Cutting documents into passages, and choosing among them without a random draw."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from llama_small.reading.documents import digest
from llama_small.reading.formats.records import Section

PASSAGE_CHARS = 4096


def passages(text: str, size: int) -> Iterator[str]:
    """`text` in parts of at most `size` characters that end with a line, or else a word."""
    start = 0
    while len(text) - start > size:
        earliest, latest = start + size // 2, start + size
        end = text.rfind("\n", earliest, latest) + 1 or text.rfind(" ", earliest, latest) + 1 or latest
        yield text[start:end]
        start = end
    yield text[start:]


def keep_passages(sections: Iterable[Section], size: int, keeps: Callable[[str], bool]) -> Iterator[Section]:
    """The passages that `keeps` accepts. After a gap, a new document starts."""
    unbroken = False
    for section in sections:
        unbroken = unbroken and section.continues
        for kept, run in groupby(passages(section.text, size), keeps):
            if kept:
                yield Section("".join(run), continues=unbroken)
            unbroken = kept


def passage_digest(text: str) -> int:
    return digest(text.strip())


def lowest_by_hash(sections: Iterable[Section], size: int, budget: float) -> list[str]:
    """An even sample of distinct passages, of at most `budget` bytes but at least one passage."""
    parts = (part for section in sections for part in passages(section.text, size) if not part.isspace())
    chosen: list[str] = []
    for _, part in sorted({passage_digest(part): part for part in parts}.items()):
        budget -= len(part.encode())
        if budget < 0 and chosen:
            break
        chosen.append(part)
    return chosen


def spread_evenly(sections: Iterable[Section], document_bytes: list[int], budget: int) -> Iterator[Section]:
    """At most `budget` bytes, in passages at even distances. A long document counts as a shorter one."""
    sizes = np.array(document_bytes)
    longest = max(_water_level(sizes, budget), 4 * float(np.median(sizes)))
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
        earned = credit >= size - 1e-6
        credit -= size * earned
        return earned

    return keep_passages(with_rates(), min(PASSAGE_CHARS, max(1, budget // 16)), is_earned)


def _water_level(sizes: np.ndarray, budget: int) -> float:
    """The cap on a document's size at which the sizes add up to `budget`."""
    ascending = np.sort(sizes)
    smaller = np.cumsum(ascending) - ascending
    return float(((budget - smaller) / np.arange(len(sizes), 0, -1)).max())
