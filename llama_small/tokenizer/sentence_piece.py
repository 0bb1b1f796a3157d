"""A SentencePiece model."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llama_small.file_names import SENTENCE_PIECE_FILE, TOKENIZER_JSON
from llama_small.process import usable_cores
from llama_small.tokenizer.conversion import definition_of
from llama_small.tokenizer.coverage import Coverage, SentencePieceCoverage
from llama_small.tokenizer.interface import Joined, Tokenizer

SHORT_TEXT_CHARS = 100  # Below this, the library makes a text's list faster than its array.


class SentencePiece(Tokenizer):
    def __init__(
        self, model: bytes, other_stops: Sequence[int] = (), generation_config: dict[str, Any] | None = None
    ) -> None:
        self.model = model
        self.generation_config = generation_config or {}
        self._processor: Any = SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._processor.vocab_size()
        self.eos_id = self._processor.eos_id()
        # Models such as T5's have no start token. The end token then opens a document too.
        self.bos_id = self._processor.bos_id() if self._processor.bos_id() >= 0 else self.eos_id
        self.opening = [self.bos_id]
        self.stop_ids = frozenset([self.eos_id, *other_stops])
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

    @property
    def user_symbols(self) -> dict[str, int]:
        """Tokens that are matched whole, before any merge, and their ids."""
        tokens = enumerate(self._proto.pieces)
        return {token.piece: index for index, token in tokens if token.type == token.USER_DEFINED}

    @cached_property
    def definition(self) -> str:
        """The tokenizer.json that gives the same ids."""
        return definition_of(self._proto, self.bos_id, list(self.user_symbols))

    def _ids(self, texts: list[str]) -> Joined:
        threads = min(usable_cores(), len(texts))
        if sum(map(len, texts)) < SHORT_TEXT_CHARS * len(texts):
            return Joined.of_lists(self._processor.encode(texts, num_threads=threads))
        return Joined.of_arrays(self._processor.encode(texts, return_type="numpy", num_threads=threads))

    @cached_property
    def _coverage(self) -> Coverage | None:
        proto = self._proto
        if proto.trainer_spec.byte_fallback and not proto.normalizer_spec.precompiled_charsmap:
            return None
        return SentencePieceCoverage(self._processor)

    @property
    def _proto(self) -> Any:
        return ModelProto.FromString(self.model)

    def _files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        files = {SENTENCE_PIECE_FILE: self.model, TOKENIZER_JSON: self.definition.encode()}
        return files, {**self.roles, "add_bos_token": True, "split_special_tokens": True}
