"""The shapes in which people write an example, each read as a conversation."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llama_small.config.tuning_settings import Fields
from llama_small.reading.formats.records import FormatError, RecordError
from llama_small.reading.schema.record_fields import (
    EXAMPLE_PART,
    LOSS_FLAG,
    Record,
    as_text,
    is_filled,
    plain_name,
    refuse,
    refuse_meaningful,
    truth,
)

# Each in the order in which they are tried.
TURN_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "question", "prompt", "query", "problem", "input")
RESPONSE_FIELDS = ("output", "response", "answer", "completion", "target")
INPUT_FIELDS = ("input", "context", "question")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
LOSS_FLAGS = ("weight", "loss", "train", "training")
ANY_LOSS_FLAG = re.compile("weight|loss|train|mask|learn|skip|ignore|exclude")
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
}
JSON_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')
TEXT_PARTS = ("text", "input_text", "output_text")

Message = dict[str, str]


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    responses: list[int] = field(default_factory=list)  # the messages that are scored
    is_completion: bool = False  # the response just goes on from the prompt
    unused: list[tuple[str, Any]] = field(default_factory=list)  # the filled fields that are no part of it

    def add(self, message: Message, is_scored: bool) -> None:
        if is_scored and message["role"] == "assistant":
            self.responses.append(len(self.messages))
        self.messages.append(message)

    def refuse_lost_fields(self) -> None:
        refuse_meaningful(self.unused, [message["content"] for message in self.messages])


def conversation_in(values: dict[str, Any], fields: Fields, needs_response: bool = True) -> Conversation:
    record = Record(values, fields.ignored)
    prompt = record.find([fields.prompt] if fields.prompt else [*TURN_FIELDS, *PROMPT_FIELDS])
    response = record.find([fields.response] if fields.response else RESPONSE_FIELDS)
    has_turns = prompt is not None and not fields.prompt and plain_name(prompt) in TURN_FIELDS
    if not prompt or (needs_response and not response and not has_turns):
        # Preference data has no response, and is refused as what it is.
        if record.find(["rejected"]):
            refuse_meaningful([pair for pair in record.unused() if pair[0] != prompt], ())
        raise _no_fields(values, fields)
    asked = _unpacked(record.left.pop(prompt))

    conversation = Conversation()
    if (system := record.take_text(*SYSTEM_FIELDS)).strip():
        conversation.add({"role": "system", "content": system}, is_scored=False)
    if is_filled(history := _unpacked(record.take("history"))):
        _add_turns(conversation, _history_turns(history), "history", fields, is_scored=False)

    if isinstance(asked, list) or (plain_name(prompt) in TURN_FIELDS and is_filled(asked)):
        if has_turns and _ends_with_response(asked):
            response = None  # A further response is a copy, or is refused.
        elif response and _ends_with_response(asked):
            raise FormatError(
                f'the turns in "{prompt}" end with a response, so "{response}" has no prompt to answer. Give '
                'the whole conversation as "messages", with the weight 0 on responses that are only context'
            )
        _add_turns(conversation, asked, prompt, fields, is_scored=not response)
    else:
        conversation.add(_user_turn(record, as_text(asked, prompt), prompt), is_scored=False)
        is_named_so = (plain_name(prompt), plain_name(response or "")) == ("prompt", "completion")
        conversation.is_completion = is_named_so and not is_filled(history)

    answered = _unpacked(record.left.pop(response, None)) if response else None
    if response and _are_turns(answered):
        turns = answered if isinstance(answered, list) else [answered]
        answer = Conversation()
        _add_turns(answer, turns, response, fields, is_scored=True)
        _continue_with(conversation, answer)
    elif response and (text := as_text(answered, response)):
        conversation.add({"role": "assistant", "content": text}, is_scored=True)
    conversation.unused += record.unused()
    return conversation


def _continue_with(conversation: Conversation, answer: Conversation) -> None:
    """The turns of a response may start with a copy of the prompt."""
    known = len(conversation.messages)
    repeated = known if answer.messages[:known] == conversation.messages else 0
    for index in range(repeated, len(answer.messages)):
        conversation.add(answer.messages[index], is_scored=index in answer.responses)
    conversation.unused += answer.unused


def _user_turn(record: Record, text: str, prompt_field: str) -> Message:
    turn = {"role": "user", "content": text}
    if plain_name(prompt_field) in PROMPT_FIELDS:
        inputs = [one for one in map(record.take_text, INPUT_FIELDS) if one.strip()]
        if inputs:
            turn["input"] = "\n\n".join(inputs)
    return turn


def _unpacked(value: Any) -> Any:
    """A table's cell holds turns as JSON text."""
    if isinstance(value, str) and JSON_TURNS.match(value):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _ends_with_response(turns: Any) -> bool:
    if not (isinstance(turns, list) and turns and isinstance(turns[-1], dict)):
        return False
    return ROLES.get(plain_name(str(Record(turns[-1], ()).take("role", "from")))) == "assistant"


def _are_turns(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)


def _history_turns(history: Any) -> Any:
    """A history is a list of turns, or of pairs of a prompt and its response."""
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if not _are_turns(history):
        refuse(["history"], EXAMPLE_PART)
    return history


def _add_turns(conversation: Conversation, turns: Any, name: str, fields: Fields, is_scored: bool) -> None:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RecordError(f'the field "{name}" must hold a list of objects with role and content')
    for values in turns:
        turn = Record(values, fields.ignored)
        role = turn.take("role", "from")
        if plain_name(str(role)) not in ROLES:
            raise RecordError(f"a turn has the role {role!r}, not system, user, assistant or tool")
        if not turn.find(["content", "value"]):
            refuse_meaningful(turn.unused(), ())
            raise RecordError("a turn has no content")
        content = _content(conversation, turn.take("content", "value"), fields)
        message = {"role": ROLES[plain_name(role)], "content": content}
        is_response = message["role"] == "assistant"
        if is_response and (reasoning := turn.take_text(*REASONING_FIELDS)).strip():
            message["reasoning_content"] = reasoning
        has_loss = _has_loss(turn, is_response)
        conversation.unused += turn.unused()
        if message["role"] != "system" or message not in conversation.messages[-1:]:
            conversation.add(message, is_scored and has_loss)


def _has_loss(turn: Record, is_response: bool) -> bool:
    flags = [name for name, _ in turn.unused() if ANY_LOSS_FLAG.search(plain_name(name))]
    has_loss = True
    for flag in flags:
        is_on = truth(turn.left.pop(flag))
        if plain_name(flag) not in LOSS_FLAGS or is_on is None or (is_on and not is_response):
            refuse([flag], LOSS_FLAG)
        has_loss &= is_on
    return has_loss


def _content(conversation: Conversation, content: Any, fields: Fields) -> str:
    """Text, or a list of parts. A part of another type, such as an image, counts as a field of that name."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return as_text(content, "content")
    texts = []
    for part in content:
        kind = str(part.get("type", "text"))
        if kind in TEXT_PARTS:
            record = Record(part, [*fields.ignored, "type"])
            texts.append(record.take_text("text", "content"))
        else:
            record = Record({kind: [part]}, fields.ignored)
        conversation.unused += record.unused()
    return "".join(texts)


def _no_fields(values: dict[str, Any], fields: Fields) -> RecordError:
    found = ", ".join(map(repr, list(values)[:20]))
    if fields.prompt:
        return RecordError(f"no fields {fields.prompt} and {fields.response} (found: {found})")
    return RecordError(
        f"no fields messages, instruction, question or prompt with its response (found: {found}). Name them "
        "with --prompt-field and --response-field, or name plain text with --text-field"
    )
