"""A `tokenizer.json`: the tokenizer of Hub models, and of any model with a template or added tokens."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Self

import numpy as np
import tokenizers

from llama_small.errors import UserError
from llama_small.file_names import SENTENCE_PIECE_FILE, TOKENIZER_JSON
from llama_small.tokenizer.coverage import Coverage, JsonCoverage, encode_or_refuse
from llama_small.tokenizer.interface import SPACE, Joined, Tokenizer
from llama_small.tokenizer.lookup import lookup_for

BYTE_LEVEL_SPACE = "\u0120"


@dataclass(eq=False)
class JsonTokenizer(Tokenizer):
    definition: str
    roles: dict[str, str]  # such as eos_token, and its token
    other_stops: tuple[int, ...] = ()
    chat_template: str | None = None
    sentence_piece: bytes | None = None  # the model that it was converted from, which llama.cpp needs
    generation_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vocabulary = self._plain.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.eos_id = vocabulary[self.roles["eos_token"]]
        self.stop_ids = frozenset([self.eos_id, *self.other_stops])
        bos = self.roles.get("bos_token", self.roles["eos_token"])
        self.opening = self._find_opening()
        if self.opening:
            self.bos_id = self.opening[0]
        elif any(name in (self.chat_template or "") for name in ("bos_token", bos)):
            self.bos_id = vocabulary[bos]
        else:  # A start token that nothing adds has never been trained on.
            self.bos_id = self.eos_id
        identity = f"{vocabulary[bos]} {self.eos_id} {self.definition}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        self._lookup = lookup_for(self._plain, vocabulary)

    def encode_marked(self, texts: list[str]) -> list[list[int]]:
        """For a template's output, where "<s>" stands for its token. Pass what is kept to `check_marked`."""
        encode = partial(self._marked.encode_batch_fast, add_special_tokens=False)
        return [encoding.ids for encoding in encode_or_refuse(encode, texts)]

    def check_marked(self, texts: Sequence[str], ids: Sequence[list[int]]) -> None:
        """Raises an `UnencodableError` if a text's ids lose some of it."""
        self._marked_coverage.check(texts, Joined.of_lists(ids).ids)

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self._plain.decode(list(ids)))
        if "\ufffd" not in text or None in self._byte_ids:
            return text
        # The library gives up on a whole run of byte tokens if one is stray, so we replace those first.
        mended: list[int] = []
        for is_bytes, run in groupby(ids, self._byte_ids.__contains__):
            if is_bytes:
                valid = bytes(map(self._byte_ids.index, run)).decode(errors="replace").encode()
                mended += [self._byte_ids[byte] for byte in valid]
            else:
                mended += run
        return str(self._plain.decode(mended))

    def spelling(self, token_id: int) -> str:
        return str(self._plain.id_to_token(token_id) or "").replace(BYTE_LEVEL_SPACE, SPACE)

    def id_of(self, token: str) -> int | None:
        return self._plain.token_to_id(token)

    @property
    def markers(self) -> list[str]:
        """The special tokens."""
        return [token.content for token in self._plain.get_added_tokens_decoder().values() if token.special]

    def for_new_model(self) -> Self:
        return dataclasses.replace(self, other_stops=(), chat_template=None, generation_config={})

    def with_template(self, chat_template: str | None) -> Self:
        definition = self.definition
        added = self._plain.get_added_tokens_decoder().values()
        has_normalized_markers = any(token.special and token.normalized for token in added)
        if chat_template and has_normalized_markers and self._plain.normalizer is not None:
            # The normalizer can put a space before such a marker, which then isn't found right after a word.
            parsed = json.loads(definition)
            for token in parsed["added_tokens"]:
                token["normalized"] &= not token["special"]
            definition = json.dumps(parsed, ensure_ascii=False)
        return dataclasses.replace(self, definition=definition, chat_template=chat_template)

    def with_tokens(self, tokens: Sequence[str]) -> Self:
        """They are never split, wherever they occur, and they show in generated text."""
        if special := [token for token in tokens if token in self.markers]:
            raise UserError(
                f"--add-tokens: {special[0]} is already one of the model's special tokens. Drop it."
            )
        extended = self._open()
        extended.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
        return dataclasses.replace(self, definition=extended.to_str())

    def _ids(self, texts: list[str]) -> Joined:
        if self._lookup and (joined := self._lookup.encode(texts)):
            return joined
        encodings = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        return Joined.of_arrays([np.array(encoding.ids, np.int32) for encoding in encodings])

    def _find_opening(self) -> list[int]:
        """What the post-processor puts before a text. A marker is the one text that is sure to encode."""
        self._plain.encode_special_tokens = False
        encoding = self._plain.encode(self.roles["eos_token"])
        self._plain.encode_special_tokens = True
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def _files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        files = {TOKENIZER_JSON: self.definition.encode()}
        config: dict[str, Any] = dict(self.roles)
        if self.sentence_piece:
            files[SENTENCE_PIECE_FILE] = self.sentence_piece
            # llama.cpp's converter reads tokenizer.model, and looks here for the tokens that it lacks.
            added = sorted(self._plain.get_added_tokens_decoder().items())
            config["added_tokens_decoder"] = {
                index: dict(sorted(token.__getstate__().items())) for index, token in added
            }
        if self.chat_template:
            config["chat_template"] = self.chat_template
        elif self._lookup:
            config["split_special_tokens"] = True
        return files, config

    @cached_property
    def _coverage(self) -> Coverage:
        return JsonCoverage(self._plain, self._unknown_id)

    @cached_property
    def _marked_coverage(self) -> Coverage:
        return JsonCoverage(self._marked, self._unknown_id)

    @cached_property
    def _unknown_id(self) -> int | None:
        model = self._plain.model
        if isinstance(model, tokenizers.models.Unigram):  # It has no attribute for this.
            return json.loads(self.definition)["model"].get("unk_id")
        return model.token_to_id(model.unk_token) if model.unk_token else None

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
