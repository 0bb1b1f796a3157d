"""Finding where text recurs, at any offset and whatever its spaces, line ends and capitals.

Lengths here count letters, by which we mean all characters but spaces and ASCII control codes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from llama_small.data.epochs import ranges
from llama_small.data.hashes import HashSet, RunHashes
from llama_small.data.text.passages import bundles
from llama_small.reading.formats.records import Section

# A text shorter than this is only a phrase, which longer texts may well hold.
PHRASE_LETTERS = 32
# Some twenty words. Fewer recur by chance in simple prose and in code.
RUN_LETTERS = 96
# Short runs start this far apart, so any shared stretch of RUN_LETTERS + STRIDE holds one.
STRIDE = 16
# A text is also covered end to end by long runs: of the greatest of these lengths that fits, or all of it.
LONG_RUN_LETTERS = np.array([96, 192, 384, 768])
# What occurs this many times as often as the text around it is boilerplate.
COMMON = 8
LOWER_CASE_BIT = 0x20  # of Latin letters. It confuses other pairs too, which no long run depends on.


class Letters:
    """Those of several texts, one after the other."""

    def __init__(self, texts: list[str]) -> None:
        characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        self.places = np.flatnonzero(characters > ord(" "))  # of each letter, among the characters
        self.hashes = RunHashes(characters.take(self.places) | LOWER_CASE_BIT)
        self.char_bounds = np.append(0, np.cumsum(np.fromiter(map(len, texts), np.int64)))  # of each text
        self.bounds = np.searchsorted(self.places, self.char_bounds)


class Matches(NamedTuple):
    starts: np.ndarray  # among the letters
    stops: np.ndarray
    runs: np.ndarray  # their numbers among the distinct runs
    phrases: np.ndarray  # the number of each opening phrase that was met, whether or not its run followed


class Census(NamedTuple):
    """How some texts recur in a corpus."""

    copies: np.ndarray  # of each whole text, and at least 1
    is_telling: np.ndarray  # for each distinct run: it points to its text, and is no boilerplate


RUN = np.dtype([("text", "i8"), ("length", "i2"), ("is_long", "?"), ("phrase", "u8"), ("hash", "u8")])


class Runs:
    """Runs of letters that cover some texts, and a way to find them in others."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._text_count = 0
        parts = [np.empty(0, RUN)]
        for letters in _letters_of(texts):
            sizes = np.diff(letters.bounds)
            fitting = np.searchsorted(LONG_RUN_LETTERS, sizes, side="right")
            long = np.where(fitting, LONG_RUN_LETTERS[fitting - 1], np.maximum(sizes, PHRASE_LETTERS))
            parts.append(self._cover(letters, long, strides=long, is_long=True))
            parts.append(self._cover(letters, np.full_like(sizes, RUN_LETTERS), STRIDE, is_long=False))
            self._text_count += len(sizes)
        self._runs = np.concatenate(parts)
        self._lengths = np.unique(self._runs["length"]).tolist()
        self._phrases = HashSet(self._runs["phrase"])
        self._distinct = HashSet(self._runs["hash"])

    def __len__(self) -> int:
        return len(self._distinct.members)

    def find(self, letters: Letters, document_bounds: np.ndarray) -> Matches:
        """A match lies within one document."""
        starts, phrases = self._phrases.find(letters.hashes.everywhere(PHRASE_LETTERS))
        room = document_bounds[np.searchsorted(document_bounds, starts, side="right")] - starts
        found = [np.empty((3, 0), np.int64)]
        for length in self._lengths:
            if len(fitting := starts[room >= length]):
                indices, runs = self._distinct.find(letters.hashes.at(fitting, length))
                found.append(np.stack([fitting[indices], fitting[indices] + length, runs]))
        starts, stops, runs = np.concatenate(found, axis=1)
        return Matches(starts, stops, runs, phrases)

    def mostly_in(self, others: Iterable[str]) -> np.ndarray:
        """For each text, whether `others` hold half of its long runs or more."""
        is_found = np.zeros(len(self), bool)
        for letters in _letters_of(others):
            is_found[self.find(letters, letters.bounds[[0, -1]]).runs] = True
        long = self._runs[self._runs["is_long"]]
        _, numbers = self._distinct.find(long["hash"])
        found = np.bincount(long["text"], is_found[numbers], self._text_count)
        return (found > 0) & (2 * found >= np.bincount(long["text"], minlength=self._text_count))

    def census(self, corpus: list[str]) -> Census:
        runs = self._runs
        run_counts = np.zeros(len(self), np.int64)
        phrase_counts = np.zeros(len(self._phrases.members), np.int64)
        if len(self):
            for letters in _letters_of(text for text in corpus if len(text) >= PHRASE_LETTERS):
                matches = self.find(letters, letters.bounds)
                np.add.at(run_counts, matches.runs, 1)
                np.add.at(phrase_counts, matches.phrases, 1)
        _, numbers = self._distinct.find(runs["hash"])
        _, phrases = self._phrases.find(runs["phrase"])
        # In text that is made of few phrases, even a rare short run recurs by chance.
        counts = np.where(runs["is_long"], run_counts[numbers], phrase_counts[phrases])

        proves_copy = runs["is_long"] & (runs["length"] >= RUN_LETTERS)
        copies = np.ones(self._text_count, np.int64)
        copies[runs["text"][proves_copy]] = counts.max(initial=1)
        np.minimum.at(copies, runs["text"][proves_copy], np.maximum(counts[proves_copy], 1))

        is_telling = np.zeros(len(self), bool)
        is_telling[numbers[counts < COMMON * copies[runs["text"]]]] = True
        return Census(copies, is_telling)

    def _cover(
        self, letters: Letters, lengths: np.ndarray, strides: np.ndarray | int, is_long: bool
    ) -> np.ndarray:
        """Runs of each text's length, if it fits, at each stride from its start, and one at its end."""
        last = np.diff(letters.bounds) - lengths
        counts = np.where(last >= 0, 1 - -last // strides, 0)
        texts = np.repeat(np.arange(len(counts)), counts)
        offsets = ranges(np.zeros_like(counts), counts) * np.broadcast_to(strides, counts.shape)[texts]
        starts = letters.bounds[texts] + np.minimum(offsets, last[texts])
        runs = np.empty(len(starts), RUN)
        runs["text"] = self._text_count + texts
        runs["length"] = lengths[texts]
        runs["is_long"] = is_long
        runs["phrase"] = letters.hashes.at(starts, PHRASE_LETTERS)
        runs["hash"] = letters.hashes.at(starts, lengths[texts])
        return runs


def _letters_of(texts: Iterable[str]) -> Iterator[Letters]:
    return (Letters(bundle.texts) for bundle in bundles(map(Section, texts)))
