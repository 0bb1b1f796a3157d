"""What is known about each token of the vocabulary before training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llama_small.tokenizer.interface import SPACE, Tokenizer

SMALLEST_GROUP = 3
# Pairs of neighbouring tokens are sampled in stretches, which are quick to read from a large corpus.
MOST_PAIRS = 1 << 22
STRETCH_TOKENS = 1024


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    frequencies: np.ndarray  # shares of the training tokens, smoothed so that none is zero
    texts: Sequence[tuple[np.ndarray, float]] = ()  # each source's training tokens, and its share

    @cached_property
    def pairs(self) -> np.ndarray:
        """(count, 2): tokens and their successors, from evenly spaced places, in the sources' shares."""
        total = min(MOST_PAIRS, sum(len(tokens) for tokens, _ in self.texts))
        pairs = [np.empty((0, 2), np.int32)]
        for tokens, share in self.texts:
            length = min(STRETCH_TOKENS, len(tokens) - 1)
            starts = np.linspace(
                0, len(tokens) - 1 - length, math.ceil(share * total / length), dtype=np.int64
            )
            places = (starts[:, None] + np.arange(length)).ravel()
            pairs.append(np.stack([tokens[places], tokens[places + 1]], axis=1, dtype=np.int32))
        return np.concatenate(pairs)

    @cached_property
    def spelling_groups(self) -> np.ndarray:
        """Tokens that are spelled alike tend to be used alike. (tokens, traits), numbered from 0."""
        numbers: dict[object, int] = {}
        spellings = map(self.tokenizer.spelling, range(self.tokenizer.vocab_size))
        return np.array(
            [[numbers.setdefault(trait, len(numbers)) for trait in enumerate(_traits(s))] for s in spellings]
        )

    @cached_property
    def ending_groups(self) -> np.ndarray:
        """The same for form and ending alone, with 0 in place of a group too small to learn from."""
        groups = self.spelling_groups[:, :-1]
        is_large = np.bincount(groups.flat) >= SMALLEST_GROUP
        return (is_large.cumsum() * is_large)[groups]


def _traits(spelling: str) -> tuple[object, ...]:
    word = spelling.strip(SPACE)
    form = (spelling.startswith(SPACE), word[:1].isupper(), word.isalpha(), len(spelling) > 4)
    return form, spelling[-1:], spelling[-2:], spelling[-3:], word.lower()[:5]
