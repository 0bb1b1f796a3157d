"""What is known about each piece of the vocabulary before training."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llama_small.tokenizer.interface import SPACE, Tokenizer

SMALLEST_GROUP = 3


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    frequencies: np.ndarray  # shares of the training tokens, smoothed so that none is zero

    @cached_property
    def spelling_groups(self) -> np.ndarray:
        """Pieces that are spelled alike tend to be used alike. (pieces, traits), numbered from 0."""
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


def _traits(piece: str) -> tuple[object, ...]:
    word = piece.strip(SPACE)
    form = (piece.startswith(SPACE), word[:1].isupper(), word.isalpha(), len(piece) > 4)
    return form, piece[-1:], piece[-2:], piece[-3:], word.lower()[:5]
