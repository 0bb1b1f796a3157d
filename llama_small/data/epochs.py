"""An epoch of text: the documents in a new order, joined in a ring, and cut from a new starting point."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from llama_small.data.shuffle import keyed, mix

# Shuffling more documents than this would hold up the first step of each epoch. They are then dealt into
# random groups once, and an epoch shuffles the groups, and within a group only when a sequence needs it.
MOST_UNGROUPED = 1 << 17
GROUP_SIZE = 64


class Tokens(NamedTuple):
    ids: np.ndarray
    bounds: np.ndarray  # document i is ids[bounds[i] : bounds[i + 1]]


class _Epoch(NamedTuple):
    groups: np.ndarray  # in the order of the ring
    bounds: np.ndarray  # of the groups in the ring, twice round, since a sequence may cross the join
    key: np.ndarray


class Epochs:
    def __init__(self, tokens: Tokens, key: np.ndarray) -> None:
        self._tokens = tokens
        self._key = key
        count = len(tokens.bounds) - 1
        size = 1 if count <= MOST_UNGROUPED else GROUP_SIZE
        # Numbers past the last document fill the last group, and have no tokens.
        documents = np.arange(count + -count % size, dtype=np.min_scalar_type(count + size))
        _random(key).shuffle(documents[:count])
        self._members = documents.reshape(-1, size)
        blocks = np.array_split(self._members, 1 + count // MOST_UNGROUPED)
        self._group_lengths = np.concatenate([self._lengths(block).sum(axis=1) for block in blocks])
        self._epoch = lru_cache(maxsize=2)(self._shuffled)

    def read(self, number: int, starts: np.ndarray, length: int) -> np.ndarray:
        """(starts, length): the tokens from each of these positions in that epoch."""
        epoch = self._epoch(number)
        starts = (starts + int(epoch.key[0]) % len(self._tokens.ids)) % len(self._tokens.ids)
        places, offsets, lengths = _covered(epoch.bounds, starts, np.full(len(starts), length))

        members = self._members[epoch.groups.take(places, mode="wrap")]
        documents = np.take_along_axis(members, mix(members ^ epoch.key).argsort(axis=1), axis=1).ravel()
        bounds = _bounds(self._lengths(documents))
        places, offsets, lengths = _covered(bounds, bounds[: -1 : members.shape[1]] + offsets, lengths)

        positions = ranges(self._tokens.bounds.take(documents[places], mode="clip") + offsets, lengths)
        return self._tokens.ids[positions].reshape(-1, length)

    def _shuffled(self, number: int) -> _Epoch:
        key = keyed(self._key, number)
        groups = _random(key).permutation(len(self._members))
        return _Epoch(groups, _bounds(np.tile(self._group_lengths[groups], 2)), key)

    def _lengths(self, documents: np.ndarray) -> np.ndarray:
        bounds = self._tokens.bounds
        return np.asarray(bounds.take(documents + 1, mode="clip") - bounds.take(documents, mode="clip"))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, one after the other."""
    return np.asarray(np.repeat(starts - _bounds(lengths)[:-1], lengths) + np.arange(lengths.sum()))


def _covered(
    bounds: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parts between `bounds` that each range covers: their places, and the offset and length in each."""
    stops = starts + lengths
    first = np.searchsorted(bounds, starts, side="right") - 1
    counts = np.searchsorted(bounds, stops) - first
    places = ranges(first, counts)
    starts = np.maximum(np.repeat(starts, counts), bounds[places])
    stops = np.minimum(np.repeat(stops, counts), bounds[places + 1])
    return places, starts - bounds[places], stops - starts


def _bounds(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def _random(key: np.ndarray) -> np.random.RandomState:
    """Unlike a Generator, it draws the same numbers in every release of numpy."""
    return np.random.RandomState(divmod(int(key[0]), 1 << 32))
