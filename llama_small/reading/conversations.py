"""Fine-tuning records, recognised by their fields, as conversations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.documents import Tally
from llama_small.reading.files import DataFile
from llama_small.reading.formats.records import RecordError, find_field
from llama_small.reading.objects import read_objects

# The fields of a prompt and of its response, in the order in which they are tried.
PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("input", "output"),
]
PROMPT_FIELDS = tuple(dict(PAIRS))
TURN_FIELDS = ("messages", "conversations")
ROLES = {"system": "system", "tool": "tool", "user": "user", "human": "user"} | dict.fromkeys(
    ["assistant", "gpt"], "assistant"
)
Fields = tuple[str, str] | None  # as --prompt-field and --response-field name them


class Conversation(NamedTuple):
    messages: list[dict[str, str]]
    is_completion: bool = False  # the response just goes on from the prompt


def holds_examples(file: DataFile, settings: DataSettings, fields: Fields) -> bool:
    """False for plain text."""
    if fields or settings.text_field:
        return bool(fields)
    with suppress(UserError):  # The reader of text then says what is wrong.
        for record in islice(read_objects(file, settings, Tally(), lambda record: record, PROMPT_FIELDS), 1):
            names = list(record)
            return any(find_field(names, name) for name in TURN_FIELDS) or bool(_pair(names, PAIRS))
    return False


def read_conversations(
    files: Sequence[DataFile],
    settings: DataSettings,
    fields: Fields,
    tally: Tally,
    convert: Callable[[Conversation], Any] = lambda conversation: conversation,
) -> Iterator[Any]:
    """Each ends with a response. A `RecordError` from `convert` is reported with its record's place."""

    def parse(record: dict[str, Any]) -> Any:
        messages, is_completion = conversation_in(record, fields)
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        needed = ["assistant"] if is_completion else ["user", "assistant"]
        if not messages or any(
            m["role"] in needed and not (m["content"].strip() or "input" in m) for m in messages
        ):
            tally.empty += 1
            return None
        return convert(Conversation(messages, is_completion))

    for file in files:
        yield from filter(None, read_objects(file, settings, tally, parse, fields or PROMPT_FIELDS))


def conversation_in(
    record: dict[str, Any], fields: Fields = None, needs_response: bool = True
) -> Conversation:
    names = list(record)
    if not fields and (turns := next(filter(None, (find_field(names, name) for name in TURN_FIELDS)), None)):
        return Conversation(_system(record) + _turns(record[turns], turns))
    pair = _pair(names, [fields] if fields else PAIRS, needs_response)
    if not pair:
        wanted = (
            " and ".join(fields) if fields else "messages, instruction, question or prompt with its response"
        )
        raise RecordError(
            f"no fields {wanted} (found: {', '.join(map(repr, names[:20]))}). Name them with --prompt-field "
            "and --response-field"
        )
    prompt, response = pair
    kind = prompt.strip().lower(), response.strip().lower()
    if isinstance(record[prompt], list):
        return Conversation(_turns(record[prompt], prompt) + _turns(record.get(response, []), response))
    asked = {"role": "user", "content": _text(record[prompt], prompt)}
    context = find_field(names, "input") or find_field(names, "context")
    if (
        kind[0] in PROMPT_FIELDS
        and context
        and context not in pair
        and _text(record[context], context).strip()
    ):
        asked["input"] = _text(record[context], context)
    answered = {"role": "assistant", "content": _text(record.get(response), response)}
    return Conversation([*_system(record), asked, answered], kind == ("prompt", "completion"))


def _pair(names: list[str], pairs: list[tuple[str, str]], needs_response: bool = True) -> Fields:
    for prompt, response in pairs:
        if (asked := find_field(names, prompt)) and (answered := find_field(names, response)):
            return asked, answered
    for prompt, response in () if needs_response else pairs:
        if asked := find_field(names, prompt):
            return asked, response
    return None


def _system(record: dict[str, Any]) -> list[dict[str, str]]:
    field = find_field(list(record), "system") or find_field(list(record), "system_prompt")
    return [{"role": "system", "content": _text(record[field], field)}] if field and record[field] else []


def _turns(turns: Any, field: str) -> list[dict[str, str]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RecordError(f'the field "{field}" must hold a list of objects with role and content')
    messages = []
    for turn in turns:
        role = turn.get("role", turn.get("from"))
        if (known := ROLES.get(str(role).strip().lower())) is None:
            raise RecordError(f"a turn has the role {role!r}, not system, user, assistant or tool")
        if turn.get("tool_calls") or not turn.keys() & {"content", "value"}:
            raise RecordError("a turn has tool calls, or no content. Write each turn as text in its content")
        messages.append({"role": known, "content": _text(turn.get("content", turn.get("value")), "content")})
    return messages


def _text(value: Any, field: str) -> str:
    """A number is fine: answers are often saved as such."""
    if not isinstance(value, str | int | float | None) or value != value:
        raise RecordError(f'the field "{field}" holds {value!r:.40}, not text')
    text = "" if value is None else str(value)
    text.encode()  # The reader names the record if this fails.
    return text
