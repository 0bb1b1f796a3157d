"""Text to ids and back: what the rest of the package asks of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

SPACE = "\u2581"  # how a piece spells a space
# The text before a cut is encoded again with what follows, so that this gets no leading space.
CONTEXT_CHARS = 128
UNJOINED_CONTEXT = "\0"  # No piece joins a NUL to what follows.


class Tokenizer(ABC):
    vocab_size: int
    bos_id: int
    eos_id: int
    opening: list[int]  # what a document starts with: the start piece, or for some models nothing
    stop_ids: frozenset[int]  # pieces that end a document or a turn
    fingerprint: str

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, without start and end pieces. A literal "<s>" stays text."""
        return list(self.encode_batch([text])[0].tolist())

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Like `encode`, on all cores."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special pieces, and ids past the vocabulary, have no text."""

    @abstractmethod
    def spelling(self, piece_id: int) -> str: ...

    @abstractmethod
    def files(self, context: int) -> dict[str, bytes]:
        """The tokenizer's files in a model folder, by name."""

    def last_boundary(self, text: str) -> int | None:
        """A position near the end of `text` that no piece can span, whatever text follows."""
        last = len(text) - CONTEXT_CHARS
        places = range(last, max(1, last - 64 * CONTEXT_CHARS), -1)
        unjoined = (
            cut
            for cut in places
            if not text[cut - 1].isspace()
            and text[cut - 1 : cut + 1].replace(" ", SPACE) not in self._joined_pairs
        )
        # A model's normalizer can still join the two characters.
        for cut in islice(unjoined, 64):
            before = text[max(0, cut - CONTEXT_CHARS) : cut]
            ids = self.encode(before)
            if self.encode(before + text[cut : cut + CONTEXT_CHARS])[: len(ids)] == ids:
                return cut
        return None

    @cached_property
    def _joined_pairs(self) -> set[str]:
        # Decoded too, since a byte-level piece spells text beyond ASCII in an alphabet of its own.
        pieces = [text for i in range(self.vocab_size) for text in (self.spelling(i), self.decode([i]))]
        return {piece[start : start + 2] for piece in pieces for start in range(len(piece) - 1)}
