"""A `tokenizer.json`: the tokenizer of Hub models, and of any model with a template or added tokens."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from llama_small.errors import UserError
from llama_small.tokenizer.interface import SPACE, Tokenizer

BYTE_LEVEL_SPACE = "\u0120"


@dataclass(eq=False)
class JsonTokenizer(Tokenizer):
    definition: str
    roles: dict[str, str]  # such as eos_token, and its piece
    other_stops: tuple[int, ...] = ()
    chat_template: str | None = None
    sentence_piece: bytes | None = None  # the model that it was converted from, which llama.cpp needs

    def __post_init__(self) -> None:
        self.vocab_size = max(self._plain.get_vocab().values()) + 1
        self.eos_id = self._plain.token_to_id(self.roles["eos_token"])
        self.bos_id = self._plain.token_to_id(self.roles.get("bos_token", self.roles["eos_token"]))
        self.opening = [self.bos_id] * (self._plain.encode("a").ids[0] == self.bos_id)
        self.stop_ids = frozenset([self.eos_id, *self.other_stops])
        self.fingerprint = hashlib.sha256(
            f"{self.bos_id} {self.eos_id} {self.definition}".encode()
        ).hexdigest()

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int32]]:
        encodings = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        """For a template's output, where "<s>" stands for its piece."""
        return [encoding.ids for encoding in self._marked.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self._plain.decode(list(ids)))
        if "\ufffd" not in text or None in self._byte_ids:
            return text
        # The library gives up on a whole run of byte pieces if one is stray, so we replace those first.
        mended: list[int] = []
        for is_bytes, run in groupby(ids, self._byte_ids.__contains__):
            if is_bytes:
                valid = bytes(map(self._byte_ids.index, run)).decode(errors="replace").encode()
                mended += [self._byte_ids[byte] for byte in valid]
            else:
                mended += run
        return str(self._plain.decode(mended))

    def spelling(self, piece_id: int) -> str:
        return str(self._plain.id_to_token(piece_id) or "").replace(BYTE_LEVEL_SPACE, SPACE)

    @property
    def markers(self) -> list[str]:
        """The special pieces."""
        return [token.content for token in self._plain.get_added_tokens_decoder().values() if token.special]

    def with_template(self, chat_template: str | None) -> Self:
        return dataclasses.replace(self, chat_template=chat_template)

    def with_tokens(self, pieces: Sequence[str]) -> Self:
        """They are never split, wherever they occur, and they show in generated text."""
        if special := [piece for piece in pieces if piece in self.markers]:
            raise UserError(
                f"--add-tokens: {special[0]} is already one of the model's special pieces. Drop it."
            )
        extended = self._open()
        extended.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in pieces])
        return dataclasses.replace(self, definition=extended.to_str())

    def files(self, context: int) -> dict[str, bytes]:
        config = {
            # Any other class would rebuild parts of the definition.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.roles,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": context,
            **({"chat_template": self.chat_template} if self.chat_template else {}),
        }
        return {
            "tokenizer.json": self.definition.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
            **({"tokenizer.model": self.sentence_piece} if self.sentence_piece else {}),
        }

    @cached_property
    def _plain(self) -> Any:
        tokenizer = self._open()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _marked(self) -> Any:
        return self._open()

    @cached_property
    def _byte_ids(self) -> list[Any]:
        return [self._plain.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]

    def _open(self) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
