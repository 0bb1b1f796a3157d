"""Refusing text that a tokenizer would drop or turn into <unk>, which a model would predict for free.

A tokenizer may rewrite a character, as NFKC and lower case do, and may remove whitespace between words.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_small.console import say
from llama_small.errors import UserError

BLANK = re.compile(r"[\s\u2581]*")  # with SentencePiece's mark for a space
MOST_SHOWN = 8
SHOWN_CHARS = 20


class UnencodableError(UserError):
    def __init__(self, text: str, losses: list[slice]) -> None:
        lost = list(dict.fromkeys(text[span].strip() or text[span] for span in losses))
        shown = ", ".join(map(_shown, lost[:MOST_SHOWN])) + (" and more" if len(lost) > MOST_SHOWN else "")
        start = losses[0].start
        around = text[max(0, start - SHOWN_CHARS) : start + SHOWN_CHARS]
        super().__init__(
            f"the tokenizer can't encode {shown}, in {around!r}. Change the text, or use a tokenizer that "
            "covers it. `finetune --add-tokens` extends a model's."
        )


def _shown(lost: str) -> str:
    return f"{lost!r} (U+{ord(lost):04X})" if len(lost) == 1 else repr(lost[:SHOWN_CHARS])


def encode_or_refuse[Ids](encode: Callable[[list[str]], Ids], texts: list[str]) -> Ids:
    """A library fails on half of a surrogate pair, and on a word that a vocabulary without <unk> lacks."""
    try:
        return encode(texts)
    except Exception:  # It raises nothing narrower, and doesn't say for which word.
        holders = {word: text for text in texts for word in text.split()}
        for word, text in holders.items():
            try:
                encode([word])
            except Exception:
                start = text.index(word)
                raise UnencodableError(text, [slice(start, start + len(word))]) from None
        raise


class Coverage(ABC):
    """Judges each distinct character once, and searches texts only for a doubtful one or an <unk>."""

    def __init__(self, unknown_id: int | None) -> None:
        self._unknown_id = unknown_id
        self._safe: set[str] = set()
        self._doubtful: set[str] = set()
        self._has_told = False

    def check(self, texts: Sequence[str], ids: NDArray[np.int32]) -> None:
        """`ids` are those of all the texts."""
        doubtful = self._doubtful_in("".join(texts))
        has_unknown = self._unknown_id is not None and self._unknown_id in ids
        if not doubtful and not has_unknown:
            return
        for text in texts:
            if (has_unknown or not doubtful.isdisjoint(text)) and (losses := self._losses(text)):
                raise UnencodableError(text, losses)

    def _doubtful_in(self, text: str) -> set[str]:
        # Deleting bytes is many times faster than collecting characters.
        safe_ascii = bytes(byte for byte in range(128) if chr(byte) in self._safe)
        characters = set(text.encode().translate(None, safe_ascii).decode()) - self._safe
        for character in sorted(characters - self._doubtful):
            if self._may_drop(character):
                self._doubtful.add(character)
            else:
                self._safe.add(character)
                self._tell_if_rewritten(character)
        return characters & self._doubtful

    def _tell_if_rewritten(self, character: str) -> None:
        if not (self._has_told or character == " " or character in self._normalize(character)):
            self._has_told = True
            say(
                f"The tokenizer rewrites characters such as {character!r}, so its bits per byte can't be "
                "compared with a lossless one's"
            )

    def _may_drop(self, character: str) -> bool:
        return self._is_dropped(character)

    def _is_dropped(self, character: str) -> bool:
        """Wherever it stands, unless in an added token."""
        return not BLANK.fullmatch(character) and bool(BLANK.fullmatch(self._normalize(character)))

    @abstractmethod
    def _normalize(self, text: str) -> str: ...

    @abstractmethod
    def _losses(self, text: str) -> list[slice]: ...


class SentencePieceCoverage(Coverage):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor.unk_id())
        self._processor = processor

    def _normalize(self, text: str) -> str:
        return str(self._processor.normalize(text))

    def _losses(self, text: str) -> list[slice]:
        lost = self._doubtful.intersection(text)
        if self._has_unknown(text):
            lost.update(filter(self._has_unknown, set(text)))
            if not lost:  # Its tokens are words.
                return [slice(0, len(text))]
        return [slice(place, place + 1) for place in sorted(map(text.index, lost))]

    def _has_unknown(self, text: str) -> bool:
        return self._unknown_id in self._processor.encode(text)


class JsonCoverage(Coverage):
    def __init__(self, tokenizer: Any, unknown_id: int | None) -> None:
        super().__init__(unknown_id)
        self._tokenizer = tokenizer
        self._added_ids = set(tokenizer.get_added_tokens_decoder())
        # BPE without an unknown token passes over what its vocabulary lacks. Other models raise an error.
        self._skips_unknown = getattr(tokenizer.model, "unk_token", "") is None

    def _normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def _may_drop(self, character: str) -> bool:
        is_split_off = not character.isspace() and not self._symbols(character)
        return is_split_off or self._is_dropped(character)

    def _is_dropped(self, character: str) -> bool:
        if self._skips_unknown and not all(map(self._tokenizer.model.tokenize, self._symbols(character))):
            return True
        return super()._is_dropped(character)

    def _symbols(self, character: str) -> str:
        """What the vocabulary is asked for."""
        text = self._normalize(character)
        if (splitter := self._tokenizer.pre_tokenizer) is None:
            return text
        return "".join(word for word, _ in splitter.pre_tokenize_str(text))

    def _losses(self, text: str) -> list[slice]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        losses = []
        in_token, in_added_token = np.zeros((2, len(text)), bool)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_unknown = token_id == self._unknown_id
            if is_unknown and text[start:end].strip() != self._tokenizer.id_to_token(token_id):
                losses.append(slice(start, end))
            in_token[start:end] = True
            in_added_token[start:end] = token_id in self._added_ids
        # A doubtful character can be kept in company, as the l of Cl is. Skipping shifts a word's offsets.
        is_kept = {
            character: in_added_token if self._is_dropped(character) else in_token
            for character in self._doubtful.intersection(text)
        }
        lost = (place for place, c in enumerate(text) if c in is_kept and not is_kept[c][place])
        return losses or [slice(place, place + 1) for place in lost]
