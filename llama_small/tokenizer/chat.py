"""Conversations to ids, through a model's chat template. Training and generation share this one route."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_small.errors import UserError
from llama_small.tokenizer.interface import CONTEXT_CHARS, UNJOINED_CONTEXT
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

Messages = Sequence[Mapping[str, str]]
# Put inside a "</s>" that a message holds. Encoding breaks there, so that the marker stays text.
BREAK = "\U0010fffe"
READS_INPUT = re.compile(r"""\[['"]input['"]\]|\.input\b""")


class Part(NamedTuple):
    text: str
    is_response: bool


class Encoded(NamedTuple):
    ids: list[int]
    is_response: list[bool]  # for each id; true through a response's end piece


class Chat:
    def __init__(self, tokenizer: JsonTokenizer) -> None:
        self._tokenizer, source = tokenizer, tokenizer.chat_template or ""
        self._reads_input = bool(READS_INPUT.search(source))
        markers = [re.escape(marker) for marker in tokenizer.markers if len(marker) > 1]
        self._marker = re.compile("|".join(markers) or "(?!)")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        # transformers' own tag marks responses, which we find by rendering.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
        try:
            self._template = sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
        except TemplateError as error:
            raise UserError(f"the model's chat template is not valid Jinja: {error}.") from None

    def prompt(self, messages: Messages) -> list[int]:
        """The ids after which the model gives its next response."""
        return self.encode([[Part(self._render(messages, asks=True), False)]])[0].ids

    def parts(self, messages: Messages) -> list[Part]:
        """A conversation that ends with a response, as prompts and responses in turn."""
        whole, parts, done = self._render(messages, asks=False), [], 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self._render(messages[:index], asks=True) if index else self._opening_prompt()
            through = self._render(messages[: index + 1], asks=False)
            if whole.startswith(before) and whole.startswith(through):
                parts += [Part(whole[done : len(before)], False), Part(through[len(before) :], True)]
                done = len(through)
            elif index:  # Many templates have no prompt for an opening response.
                raise UserError("the chat template rewrites earlier turns, so responses can't be found in it")
        return parts

    def encode(self, conversations: Sequence[Sequence[Part]]) -> list[Encoded]:
        """Each part keeps the ids that it has before the next one exists, as it will in generation."""
        stretches = [list(_stretches(parts)) for parts in conversations]
        pairs = [(context, text) for one in stretches for _, context, text in one]
        befores = self._tokenizer.encode_marked([context for context, _ in pairs])
        wholes = self._tokenizer.encode_marked([context + text for context, text in pairs])
        continuations = (
            whole[len(before) :] if whole[: len(before)] == before else self._encode_apart(text)
            for before, whole, (_, text) in zip(befores, wholes, pairs, strict=True)
        )
        results = []
        for parts, one in zip(conversations, stretches, strict=True):
            ids: list[list[int]] = [[] for _ in parts]
            for index, _, _ in one:
                ids[index] += next(continuations)
            results.append(self._joined(parts, ids))
        return results

    def _joined(self, parts: Sequence[Part], parts_ids: list[list[int]]) -> Encoded:
        tokenizer, result = self._tokenizer, Encoded([], [])
        for number, (part, ids) in enumerate(zip(parts, parts_ids, strict=True), 1):
            if number == 1 and not ids:  # The first response needs something to follow.
                ids = [tokenizer.bos_id]
            end = next((place + 1 for place, piece in enumerate(ids) if piece in tokenizer.stop_ids), None)
            if part.is_response and number == len(parts):
                ids = ids[:end] if end else [*ids, tokenizer.eos_id]
            scored = (end or len(ids)) * part.is_response
            result.ids.extend(ids)
            result.is_response.extend([True] * scored + [False] * (len(ids) - scored))
        return result

    def _encode_apart(self, text: str) -> list[int]:
        before, whole = self._tokenizer.encode_marked([UNJOINED_CONTEXT, UNJOINED_CONTEXT + text])
        return whole[len(before) :]

    def _opening_prompt(self) -> str:
        try:
            return self._render([], asks=True)
        except UserError:
            return BREAK  # No rendering starts with it.

    def _render(self, messages: Messages, asks: bool) -> str:
        try:
            return self._template.render(
                messages=[self._as_text(message) for message in messages],
                add_generation_prompt=asks,
                tools=None,
                **self._tokenizer.roles,
            )
        except Exception as error:  # A template is a stranger's program, and can fail in any way.
            raise UserError(f"the chat template refuses this conversation: {error}") from None

    def _as_text(self, message: Mapping[str, str]) -> dict[str, str]:
        fields = {k: self._marker.sub(lambda m: m[0][0] + BREAK + m[0][1:], v) for k, v in message.items()}
        if fields.get("input") and not self._reads_input:
            fields["content"] += "\n\n" + fields.pop("input")
        return fields


def _stretches(parts: Sequence[Part]) -> Iterator[tuple[int, str, str]]:
    """What is encoded in one go: its part's index, the text before it, and its own."""
    context = ""
    for index, part in enumerate(parts):
        for number, text in enumerate(part.text.split(BREAK)):
            yield index, UNJOINED_CONTEXT if number else context, text
            context = (UNJOINED_CONTEXT + text if number else context + text)[-CONTEXT_CHARS:]


def _refuse(message: Any) -> NoReturn:
    raise TemplateError(str(message))
