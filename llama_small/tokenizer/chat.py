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
from llama_small.tokenizer.turns import text_of

Messages = Sequence[Mapping[str, str]]
# Put inside a "</s>" that a message holds. Encoding breaks there, so that the marker stays text.
BREAK = "\U0010fffe"
READS_INPUT = re.compile(r"""\[['"]input['"]\]|\.input\b""")
# Stands in for a message's text, to find where a template puts it. Digits survive every filter.
PLACEHOLDER = "7305918246013579"
OPENING_TAG = re.compile(r"\s*(<\w+>)\s*")


class LostTextError(UserError):
    """The template would leave out a part of the conversation."""


class Part(NamedTuple):
    text: str
    is_response: bool


class Encoded(NamedTuple):
    ids: list[int]
    is_response: list[bool]  # for each id; true through a response's end token


class Chat:
    def __init__(self, tokenizer: JsonTokenizer, date: datetime | None = None) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template or ""
        self._reads_input = bool(READS_INPUT.search(source))
        self._marker = marker_pattern(tokenizer.markers)
        stops = set(map(tokenizer.spelling, tokenizer.stop_ids))
        self._stop = marker_pattern([marker for marker in tokenizer.markers if marker in stops])
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": (date or datetime.now()).strftime}
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        # transformers' own tag marks responses, which we find by rendering.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
        try:
            self._template = sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
        except TemplateError as error:
            raise UserError(f"the chat template is not valid Jinja: {error}.") from None

    def prompt(self, messages: Messages) -> list[int]:
        """The ids after which the model gives its next response."""
        return self.encode([[Part(self._render(messages, asks=True), False)]])[0].ids

    def sequences(self, messages: Messages, responses: Sequence[int]) -> list[list[Part]]:
        """Each of the `responses` after the prompt that generation would give it.

        They share one sequence for as long as each prompt goes on from the response before it. A template
        that rewrites earlier turns, to drop their reasoning for instance, needs a new sequence each time.
        """
        sequences: list[list[Part]] = []
        written = ""
        for index in responses:
            prompt = self._render(messages[:index], asks=True) if index else self._opening_prompt(messages[0])
            if prompt is None:
                continue
            response = self._response(messages[: index + 1], prompt)
            if not (sequences and prompt.startswith(written)):
                sequences.append([])
                written = ""
            sequences[-1] += [Part(prompt[len(written) :], False), Part(response, True)]
            written = prompt + response
        self._refuse_lost_prompts(messages, written)
        return sequences

    def encode(self, conversations: Sequence[Sequence[Part]]) -> list[Encoded]:
        """Each part keeps the ids that it has before the next one exists, as it will in generation."""
        stretches = [list(_stretches(parts)) for parts in conversations]
        pairs = [(context, text) for one in stretches for _, context, text in one]
        befores = self._tokenizer.encode_marked([context for context, _ in pairs])
        wholes = self._tokenizer.encode_marked([context + text for context, text in pairs])
        kept = [
            whole[len(before) :] if whole[: len(before)] == before else self._encode_apart(text)
            for before, whole, (_, text) in zip(befores, wholes, pairs, strict=True)
        ]
        self._tokenizer.check_marked([text for _, text in pairs], kept)
        continuations = iter(kept)
        results = []
        for parts, one in zip(conversations, stretches, strict=True):
            ids: list[list[int]] = [[] for _ in parts]
            for index, _, _ in one:
                ids[index] += next(continuations)
            results.append(self._joined(parts, ids))
        return results

    def _joined(self, parts: Sequence[Part], parts_ids: list[list[int]]) -> Encoded:
        tokenizer = self._tokenizer
        result = Encoded([], [])
        for number, (part, ids) in enumerate(zip(parts, parts_ids, strict=True), 1):
            if number == 1 and not ids:  # The first response needs something to follow.
                ids = [tokenizer.bos_id]
            scored = 0
            if part.is_response:
                end = next((place for place, token in enumerate(ids, 1) if token in tokenizer.stop_ids), None)
                if number == len(parts):
                    ids = ids[:end] if end else [*ids, tokenizer.eos_id]
                scored = end or len(ids)
            result.ids.extend(ids)
            result.is_response.extend([True] * scored + [False] * (len(ids) - scored))
        return result

    def _encode_apart(self, text: str) -> list[int]:
        before, whole = self._tokenizer.encode_marked([UNJOINED_CONTEXT, UNJOINED_CONTEXT + text])
        return whole[len(before) :]

    def _response(self, messages: Messages, prompt: str) -> str:
        """What the model has to write after `prompt` to give the last message."""
        *earlier, message = messages
        texts = self._as_text(message)
        content = texts["content"]
        if (tag := OPENING_TAG.match(content)) and prompt.rstrip().endswith(tag[1]):
            content = content[tag.end() :]  # The prompt has opened the reasoning already.

        answered = self._render(messages, asks=False)
        if earlier and not answered.startswith(prompt):
            # The system message may move from turn to turn, so compare only what follows the last prompt.
            earlier[-1] = {"role": earlier[-1]["role"], "content": PLACEHOLDER}
            prompt = self._after_placeholder(earlier, asks=True)
            answered = self._after_placeholder([*earlier, message], asks=False)
        response = self._until_stop(answered[len(prompt) :])
        if not (answered.startswith(prompt) and _shows(response, content)):
            # The template writes a past turn, without its reasoning, and not what the model generates.
            stand_in = {"role": "assistant", "content": PLACEHOLDER}
            closing = self._after_placeholder([*messages[:-1], stand_in], asks=False)
            response = content + self._until_stop(closing)
        if not _shows(response, texts.get("reasoning_content", "")):
            raise LostTextError(
                "the chat template leaves out a turn's reasoning_content. Write it into the content, as in "
                "<think>...</think>, or pass --ignore-fields with the name of the reasoning's field"
            )
        return response

    def _until_stop(self, text: str) -> str:
        stop = self._stop.search(text)
        return text[: stop.end()] if stop else text

    def _refuse_lost_prompts(self, messages: Messages, written: str) -> None:
        for index, message in enumerate(messages):
            for key in ("content", "input"):
                if message["role"] != "assistant" and message.get(key, "").strip() not in written:
                    # This raises unless the text was only escaped or reworded.
                    probe = [*messages[:index], {**message, key: PLACEHOLDER}, *messages[index + 1 : -1]]
                    self._after_placeholder(probe, asks=True)

    def _after_placeholder(self, messages: Messages, asks: bool) -> str:
        _, found, after = self._render(messages, asks).rpartition(PLACEHOLDER)
        if not found:
            role = next(message["role"] for message in messages if PLACEHOLDER in message.values())
            raise LostTextError(
                f"the chat template leaves out text of a {role} message. Write it into another turn, or "
                "pass another --template"
            )
        return after

    def _opening_prompt(self, response: Mapping[str, str]) -> str | None:
        """Many templates have no prompt for a response that opens a conversation."""
        try:
            prompt = self._render([], asks=True)
            return prompt if self._render([response], asks=False).startswith(prompt) else None
        except UserError:
            return None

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
            fields["content"] = text_of(fields)
            del fields["input"]
        return fields


def marker_pattern(markers: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker) for marker in markers if len(marker) > 1) or "(?!)")


def _shows(rendered: str, text: str) -> bool:
    """Templates trim and add white space."""
    return text in rendered or "".join(text.split()) in "".join(rendered.split())


def _stretches(parts: Sequence[Part]) -> Iterator[tuple[int, str, str]]:
    """What is encoded in one go: its part's index, the text before it, and its own."""
    context = ""
    for index, part in enumerate(parts):
        for number, text in enumerate(part.text.split(BREAK)):
            yield index, UNJOINED_CONTEXT if number else context, text
            context = (UNJOINED_CONTEXT + text if number else context + text)[-CONTEXT_CHARS:]


def _refuse(message: Any) -> NoReturn:
    raise TemplateError(str(message))
