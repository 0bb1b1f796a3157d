"""Text to ids and back: what the rest of the package asks of a tokenizer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from functools import cache, cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from llama_small.file_names import GENERATION_CONFIG, TOKENIZER_CONFIG
from llama_small.tokenizer.coverage import Coverage, UnencodableError, encode_or_refuse

SPACE = "\u2581"  # how a token spells a space
# The text before a cut is encoded again with what follows, so that this gets no leading space.
CONTEXT_CHARS = 128
UNJOINED_CONTEXT = "\0"  # No token joins a NUL to what follows.


class Joined(NamedTuple):
    """The ids of several texts in one array. An array for each would cost short texts more than encoding."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int64]

    @classmethod
    def of_lists(cls, lists: Sequence[list[int]]) -> Self:
        return cls(np.fromiter(chain.from_iterable(lists), np.int32), lengths_of(lists))

    @classmethod
    def of_arrays(cls, arrays: Sequence[NDArray[np.int32]]) -> Self:
        return cls(np.concatenate(arrays), lengths_of(arrays))

    def take(self, indices: NDArray[np.int64]) -> Self:
        """The texts at `indices`, which may repeat."""
        lengths = self.lengths[indices]
        shifts = self.lengths.cumsum()[indices] - lengths.cumsum()
        return type(self)(self.ids[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    def split(self) -> list[NDArray[np.int32]]:
        return [self.ids[start:end] for start, end in pairwise([0, *self.lengths.cumsum().tolist()])]


def lengths_of(items: Sequence[Sized]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


class Tokenizer(ABC):
    vocab_size: int
    bos_id: int  # what comes before a document's text: the start token, or else the end of the one before
    eos_id: int
    opening: list[int]  # what a document starts with: the start token, or for some models nothing
    stop_ids: frozenset[int]  # tokens that end a document or a turn
    fingerprint: str
    generation_config: dict[str, Any]  # of the model that it came with, for a fine-tune to keep

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, without start and end tokens. A literal "<s>" stays text."""
        return list(self.encode_joined({}, [text]).ids.tolist())

    def encode_batch(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Like `encode`, on all cores."""
        return self.encode_joined({}, texts).split()

    def encode_joined(self, contexts: dict[int, str], texts: list[str]) -> Joined:
        """The text at each index of `contexts` goes on from that context, whose own ids are left out.

        Text that would be lost raises an `UnencodableError`. A context doesn't, as it may start mid-word.
        """
        wholes = texts.copy()
        for index, context in contexts.items():
            wholes[index] = context + texts[index]
        joined = self._encode(wholes)
        if contexts:
            parts = joined.split()
            for index, length in zip(contexts, self._encode(list(contexts.values())).lengths, strict=True):
                parts[index] = parts[index][length:]
            joined = Joined.of_arrays(parts)
        if self._coverage:
            self._coverage.check(texts, joined.ids)
        return joined

    def fault_finder(self) -> Callable[[str], str | None] | None:
        """A function that says why `encode` would refuse a text, if it would. None if nothing is refused."""
        if not self._coverage:
            return None

        def fault_in(text: str) -> str | None:
            try:
                self.encode(text)
            except UnencodableError as error:
                return str(error).removesuffix(".")
            return None

        # Encoding each text twice would be slow, and nearly all consist of characters that encode alone.
        fault_in_character = cache(fault_in)
        return lambda text: fault_in(text) if any(map(fault_in_character, set(text))) else None

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids past the vocabulary, have no text."""

    @abstractmethod
    def spelling(self, token_id: int) -> str: ...

    @abstractmethod
    def for_new_model(self) -> Self:
        """Without the template, stops and sampling defaults, which belong to the model that it came with."""

    def files(self, context: int) -> dict[str, bytes]:
        """The tokenizer's files in a model folder, by name."""
        files, config = self._files()
        config = {
            # Any other class would rebuild parts of the definition.
            "tokenizer_class": "PreTrainedTokenizerFast",
            # The end token is the last resort, since trainers that mask padding would never teach it.
            "pad_token": config.get("unk_token", config["eos_token"]),
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": context,
            **config,
        }
        files = files | {TOKENIZER_CONFIG: json.dumps(config, indent=2).encode()}
        if generation := self.generation_config:
            # transformers then looks nowhere else for the stops.
            if set(listed(generation.get("eos_token_id"))) != self.stop_ids:
                generation = generation | {"eos_token_id": sorted(self.stop_ids)}
            files[GENERATION_CONFIG] = json.dumps(generation, indent=2).encode()
        return files

    def last_boundary(self, text: str) -> int | None:
        """A position near the end of `text` that no token can span, whatever text follows."""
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
            ids, longer = self._encode([before, before + text[cut : cut + CONTEXT_CHARS]]).split()
            if np.array_equal(longer[: len(ids)], ids):
                return cut
        return None

    def _encode(self, texts: list[str]) -> Joined:
        return encode_or_refuse(self._ids, texts) if texts else Joined.of_lists([])

    @abstractmethod
    def _ids(self, texts: list[str]) -> Joined:
        """As the library gives them, whatever it loses."""

    @cached_property
    @abstractmethod
    def _coverage(self) -> Coverage | None:
        """None if no text can be lost."""

    @abstractmethod
    def _files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Those that hold the vocabulary, and this tokenizer's own keys of tokenizer_config.json."""

    @cached_property
    def _joined_pairs(self) -> set[str]:
        # Decoded too, since a byte-level token spells text beyond ASCII in an alphabet of its own.
        tokens = [text for i in range(self.vocab_size) for text in (self.spelling(i), self.decode([i]))]
        return {token[start : start + 2] for token in tokens for start in range(len(token) - 1)}


def listed(ids: int | list[int] | None) -> list[int]:
    """transformers' configs give no id, one, or several."""
    return [ids] if isinstance(ids, int) else ids or []
