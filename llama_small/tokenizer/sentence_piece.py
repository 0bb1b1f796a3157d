"""A SentencePiece model."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llama_small.file_names import SENTENCE_PIECE_FILE, TOKENIZER_JSON
from llama_small.process import usable_cores
from llama_small.tokenizer.conversion import definition_of
from llama_small.tokenizer.coverage import Coverage, SentencePieceCoverage
from llama_small.tokenizer.interface import SPACE, Joined, Tokenizer

SHORT_TEXT_CHARS = 100  # Below this, the library makes a text's list faster than its array.
# Finding a text's distinct words is several times faster than encoding it, but can use only one core.
FEW_CORES = 4
SAMPLE_CHARS = 1 << 14
MOST_DISTINCT_SHARE = 0.75  # of a sample's words
END_OF_TEXT = b"\xff"  # No UTF-8 text holds it.
SPANS_WORDS = re.compile(f"[^{SPACE}]{SPACE}| ")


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
        if usable_cores() <= FEW_CORES and _words_repeat(texts) and self._encodes_words_alone and all(texts):
            return self._ids_by_word(texts)
        return self._library_ids(texts)

    def _ids_by_word(self, texts: list[str]) -> Joined:
        """Encodes each distinct word once."""
        # Each new word gets the next number. Number 0 ends a text, and has no ids.
        numbering = defaultdict(count(1).__next__, {END_OF_TEXT: 0})
        numbers = np.fromiter(map(numbering.__getitem__, _words(texts)), np.int64)
        _, *distinct = numbering
        ids, lengths = self._library_ids([b"", *distinct]).take(numbers)
        ends = lengths.cumsum()[numbers == 0]
        return Joined(ids, np.diff(ends, prepend=0))

    def _library_ids(self, texts: list[str] | list[bytes]) -> Joined:
        threads = min(usable_cores(), len(texts))
        if sum(map(len, texts)) < SHORT_TEXT_CHARS * len(texts):
            return Joined.of_lists(self._processor.encode(texts, num_threads=threads))
        return Joined.of_arrays(self._processor.encode(texts, return_type="numpy", num_threads=threads))

    @cached_property
    def _encodes_words_alone(self) -> bool:
        """Whether a word has the same ids by itself as after any other, as with our models and LLaMA's."""
        proto = self._proto
        trainer = proto.trainer_spec
        normalizer = proto.normalizer_spec
        return (
            trainer.model_type == trainer.BPE
            and not self._coverage  # so it rewrites nothing, and has no <unk>s to merge
            and normalizer.add_dummy_prefix
            and normalizer.escape_whitespaces
            and not normalizer.remove_extra_whitespaces
            and not trainer.treat_whitespace_as_suffix
            and not any(SPANS_WORDS.search(one.piece) or one.type == one.UNUSED for one in proto.pieces)
        )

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


def _words_repeat(texts: list[str]) -> bool:
    """As in prose and code, but not in a short text, a list of names or a script without spaces."""
    sample = " ".join(texts)[:SAMPLE_CHARS]
    words = sample.split()
    return len(sample) == SAMPLE_CHARS and len(set(words)) < MOST_DISTINCT_SHARE * len(words)


def _words(texts: list[str]) -> list[bytes]:
    """The words of each text, then END_OF_TEXT. Each lacks its first space, which the library puts back."""
    space = SPACE.encode()
    joined = b" " + (END_OF_TEXT + b" ").join(map(str.encode, texts)) + END_OF_TEXT
    # A space that follows another, or ends a text, starts no word. Spelled as in a token, it stays put.
    joined = joined.replace(b"  ", b" " + space)
    joined = joined.replace(space + b" ", space + space)
    joined = joined.replace(b" " + END_OF_TEXT, space + END_OF_TEXT)
    return joined[1:].replace(END_OF_TEXT, b" " + END_OF_TEXT).split(b" ")
