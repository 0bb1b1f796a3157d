"""Encoding by a table, for a vocabulary of single characters or bytes. The library is far slower at it."""

import sys
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import models, pre_tokenizers

from llama_small.tokenizer.interface import Joined, lengths_of

MISSING = -1


def _byte_spellings() -> list[str]:
    """GPT-2's: a byte that is a visible character in Latin-1 is itself, and the others follow U+00FF."""
    others = map(chr, count(256))
    return [c if c.isprintable() and c != " " else next(others) for c in map(chr, range(256))]


BYTE_SPELLINGS = _byte_spellings()


@dataclass(frozen=True)
class Lookup:
    table: NDArray[np.int32]  # the id of each code point, or of each byte
    is_bytes: bool

    def encode(self, texts: list[str]) -> Joined | None:
        """None if the table lacks something in them."""
        if self.is_bytes:
            encoded = [text.encode() for text in texts]
            joined = Joined(self.table[np.frombuffer(b"".join(encoded), np.uint8)], lengths_of(encoded))
        else:
            code_points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
            joined = Joined(self.table[code_points], lengths_of(texts))
        return None if MISSING in joined.ids else joined


def lookup_for(tokenizer: Any, vocabulary: dict[str, int]) -> Lookup | None:
    """The table that gives the ids of the library's `tokenizer`, if one does."""
    added = tokenizer.get_added_tokens_decoder()
    is_bytes = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
    changes_text = tokenizer.pre_tokenizer.add_prefix_space if is_bytes else tokenizer.pre_tokenizer
    if changes_text or tokenizer.normalizer is not None or not isinstance(tokenizer.model, models.BPE):
        return None
    if not all(token.special for token in added.values()):
        return None
    if any(len(token) != 1 for token, index in vocabulary.items() if index not in added):
        return None
    if is_bytes:
        return Lookup(np.array([vocabulary.get(byte, MISSING) for byte in BYTE_SPELLINGS], np.int32), True)
    table = np.full(sys.maxunicode + 1, MISSING, np.int32)
    for token, index in vocabulary.items():
        if index not in added:
            table[ord(token)] = index
    return Lookup(table, False)
