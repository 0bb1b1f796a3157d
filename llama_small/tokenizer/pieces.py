"""Text to ids and back, with a SentencePiece model."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from llama_small.errors import UserError

SPACE = "\u2581"  # how a piece spells a space
# The text before a cut is encoded again with what follows, so that this gets no leading space.
CONTEXT_CHARS = 128
LARGEST_MODEL_BYTES = 256 << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Tokenizer:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor: Any = SentencePieceProcessor(model_proto=model)
        self.vocab_size: int = self._processor.vocab_size()
        self.eos_id: int = self._processor.eos_id()
        # Models such as T5's have no start piece. The end piece then opens a document too.
        self.bos_id: int = self._processor.bos_id() if self._processor.bos_id() >= 0 else self.eos_id
        self.fingerprint = hashlib.sha256(model).hexdigest()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Open a model file, or the `tokenizer.model` in a folder."""
        file = path / "tokenizer.model" if path.is_dir() else path
        if not file.is_file():
            raise UserError(f"no tokenizer at {file}.")
        try:
            if not 0 < file.stat().st_size <= LARGEST_MODEL_BYTES:
                raise RuntimeError("no model has this size")
            tokenizer = cls(file.read_bytes())
        except (RuntimeError, ValueError):
            raise UserError(
                f"{file} is not a SentencePiece model. `llama-small tokenizer` trains one."
            ) from None
        if tokenizer.eos_id < 0:
            raise UserError(f"{file} has no end-of-text piece, which documents need to end with.")
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, without start and end pieces. A literal "<s>" stays text."""
        return list(self._processor.encode(text))

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Like `encode`, on all cores."""
        return list(self._processor.encode(texts, return_type="numpy", num_threads=usable_cores()))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode(list(ids)))

    def piece(self, piece_id: int) -> str:
        return str(self._processor.id_to_piece(piece_id))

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
        pieces = map(self.piece, range(self.vocab_size))
        return {piece[start : start + 2] for piece in pieces for start in range(len(piece) - 1)}
