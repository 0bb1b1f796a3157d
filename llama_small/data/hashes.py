"""Hashing every run of characters or tokens in a text, and looking up millions of hashes at a time."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

BASE = 0x9E3779B97F4A7C15
MODULUS = 1 << 64
# Arrays of this length stay in the CPU's cache.
BLOCK_LENGTH = 1 << 16


class RunHashes:
    """A run's hash is the sum of value * BASE ** place, so two running sums give it in constant time."""

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _powers(len(values).bit_length())
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[1 : len(values) + 1], out=self._sums[1:])

    def at(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return np.asarray((self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts])

    def everywhere(self, length: int) -> np.ndarray:
        hashes = self._sums[length:] - self._sums[:-length]
        hashes *= self._inverses[: len(hashes)]
        return np.asarray(hashes)


class HashSet:
    def __init__(self, hashes: np.ndarray) -> None:
        ascending = np.sort(hashes)
        self.members = np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])
        # A table of the top bits spares nearly all other hashes the binary search.
        bits = min(len(self.members).bit_length() + 6, 27)
        self._shift = np.uint64(64 - bits)
        self._may_hold = np.zeros(1 << bits, bool)
        self._may_hold[self.members >> self._shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the hashes that are members, and their indices among the members."""
        suspects = np.flatnonzero(self._may_hold.take((hashes >> self._shift).view(np.int64)))
        members = np.searchsorted(self.members, hashes[suspects])
        is_member = self.members.take(members, mode="clip") == hashes[suspects]
        return suspects[is_member], members[is_member]


def shared_runs(ours: Iterable[np.ndarray], theirs: Iterable[Iterable[np.ndarray]], length: int) -> float:
    """The share of a stream's runs of `length` values that also occur in any of the other streams."""
    hashes = np.concatenate([np.empty(0, np.uint64), *_hashes_of_stream(ours, length)])
    distinct = HashSet(hashes)
    occurs = np.zeros(len(distinct.members), bool)
    for stream in theirs:
        for block in _hashes_of_stream(stream, length):
            occurs[distinct.find(block)[1]] = True
    return float(occurs[distinct.find(hashes)[1]].sum() / max(1, len(hashes)))


def small_blocks(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        for start in range(0, len(block), BLOCK_LENGTH):
            yield block[start : start + BLOCK_LENGTH]


def _hashes_of_stream(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    values = np.empty(0, np.uint8)
    for block in small_blocks(blocks):
        values = np.concatenate([values[1 - length :], block])
        yield RunHashes(values).everywhere(length)


@cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The first 2 ** bits powers of BASE, and of its inverse."""
    factors = np.ones((2, 1 << bits), np.uint64)
    factors[0, 1:] = BASE
    factors[1, 1:] = pow(BASE, -1, MODULUS)
    powers, inverses = np.cumprod(factors, axis=1)
    return powers, inverses
