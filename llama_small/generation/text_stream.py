"""A completion's text as its tokens come: whole characters, and nothing from a stop text on."""

from collections.abc import Sequence

from llama_small.tokenizer.interface import Tokenizer

INCOMPLETE_CHARACTER = "\ufffd"
# A token's text depends on those before it, for the leading space and for a character's bytes.
TOKENS_OF_CONTEXT = 4
MOST_TOKENS_HELD = 64


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._held = ""  # what may turn out to be the start of a stop text
        self.has_stopped = False
        self._slide(list(prompt))

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        if text.endswith(INCOMPLETE_CHARACTER) and len(self._window) < MOST_TOKENS_HELD:
            return ""
        pending = self._held + text[self._known :]
        self._slide(self._window)
        if found := [place for stop in self._stops if (place := pending.find(stop)) >= 0]:
            self._held = ""
            self.has_stopped = True
            return pending[: min(found)]
        begun = (size for stop in self._stops for size in range(len(stop)) if pending.endswith(stop[:size]))
        certain = len(pending) - max(begun, default=0)
        self._held = pending[certain:]
        return pending[:certain]

    def rest(self) -> str:
        """At the end: what was held back, without a last character that was never completed."""
        return self._held + self._tokenizer.decode(self._window)[self._known :].rstrip(INCOMPLETE_CHARACTER)

    def _slide(self, ids: list[int]) -> None:
        # Some decoders give up on a whole run of bytes if it starts within a character.
        for size in range(TOKENS_OF_CONTEXT, 2 * TOKENS_OF_CONTEXT):
            self._window = ids[-size:]
            text = self._tokenizer.decode(self._window)
            if not text.startswith(INCOMPLETE_CHARACTER):
                break
        self._known = len(text)
