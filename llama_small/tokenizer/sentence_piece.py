"""A SentencePiece model."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llama_small.process import usable_cores
from llama_small.tokenizer.coverage import Coverage, SentencePieceCoverage
from llama_small.tokenizer.interface import Tokenizer


class SentencePiece(Tokenizer):
    def __init__(self, model: bytes, generation_config: dict[str, Any] | None = None) -> None:
        self.model = model
        self.generation_config = generation_config or {}
        self._processor: Any = SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._processor.vocab_size()
        self.eos_id = self._processor.eos_id()
        # Models such as T5's have no start token. The end token then opens a document too.
        self.bos_id = self._processor.bos_id() if self._processor.bos_id() >= 0 else self.eos_id
        self.opening = [self.bos_id]
        self.stop_ids = frozenset([self.eos_id])
        self.fingerprint = hashlib.sha256(model).hexdigest()

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([i for i in ids if i < self.vocab_size]))

    def spelling(self, token_id: int) -> str:
        return str(self._processor.id_to_piece(token_id))

    def for_new_model(self) -> Self:
        return type(self)(self.model)

    @property
    def roles(self) -> dict[str, str]:
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "unk_token": self._processor.unk_id()}
        return {role: self.spelling(token_id) for role, token_id in ids.items()}

    @cached_property
    def definition(self) -> str:
        """The tokenizer.json that gives the same ids."""
        from llama_small.tokenizer.conversion import definition_of  # A plain run needs it only to save.

        return definition_of(ModelProto.FromString(self.model), self.bos_id)

    def _ids(self, texts: list[str]) -> list[NDArray[np.int32]]:
        threads = min(usable_cores(), len(texts))
        return list(self._processor.encode(texts, return_type="numpy", num_threads=threads))

    @cached_property
    def _coverage(self) -> Coverage | None:
        proto = ModelProto.FromString(self.model)
        is_lossless = proto.trainer_spec.byte_fallback and not proto.normalizer_spec.precompiled_charsmap
        return None if is_lossless else SentencePieceCoverage(self._processor)

    def _files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        files = {"tokenizer.model": self.model, "tokenizer.json": self.definition.encode()}
        return files, {**self.roles, "add_bos_token": True, "split_special_tokens": True}
