"""A SentencePiece model."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from llama_small.process import usable_cores
from llama_small.tokenizer.interface import Tokenizer


class SentencePiece(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor: Any = SentencePieceProcessor(model_proto=model)
        self.vocab_size, self.eos_id = self._processor.vocab_size(), self._processor.eos_id()
        # Models such as T5's have no start piece. The end piece then opens a document too.
        self.bos_id = self._processor.bos_id() if self._processor.bos_id() >= 0 else self.eos_id
        self.opening, self.stop_ids = [self.bos_id], frozenset([self.eos_id])
        self.fingerprint = hashlib.sha256(model).hexdigest()

    def encode(self, text: str) -> list[int]:
        return list(self._processor.encode(text))

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int32]]:
        return list(self._processor.encode(texts, return_type="numpy", num_threads=usable_cores()))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([i for i in ids if i < self.vocab_size]))

    def spelling(self, piece_id: int) -> str:
        return str(self._processor.id_to_piece(piece_id))

    def files(self, context: int) -> dict[str, bytes]:
        from llama_small.tokenizer.transformers_files import tokenizer_files

        return tokenizer_files(self, context)
