"""From a record of BLiMP, ARC, PIQA or LAMBADA to texts that a model can rank, in lm-eval's wording."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llama_small.console import some
from llama_small.reading.formats.records import FormatError, RecordError

Record = dict[str, Any]

ASKING = "Question:"
ANSWERING = "\nAnswer:"
QUESTION_FIELDS = ("question", "goal", "query")
LABEL_FIELDS = ("answerKey", "gold", "label", "answer")
WITHHELD_LABELS = ("-1", "")


class Question(NamedTuple):
    context: str
    choices: tuple[str, ...]  # each as it goes on from the context
    right: int | None  # None until a file of labels gives it


def pair_in(record: Record) -> Question:
    return Question("", (_text(record, "sentence_good"), _text(record, "sentence_bad")), 0)


def last_word_in(record: Record, field: str) -> Question:
    text = _text(record, field).rstrip()
    context = text.rpartition(" ")[0].rstrip()
    if not context:
        raise RecordError("its text has only one word")
    return Question(context, (text.removeprefix(context),), 0)


def choice_in(record: Record) -> Question:
    if isinstance(inner := record.get("question"), dict):  # ARC's own release
        record = record | {"question": inner.get("stem"), "choices": inner.get("choices")}
    choices, keys = _choices_and_keys(record)
    field = next((name for name in LABEL_FIELDS if record.get(name) is not None), None)
    right = None
    if field:
        is_spelled_out = field == "answer" and isinstance(record[field], str)
        right = right_choice(str(record[field]), keys or (choices if is_spelled_out else numbers_of(choices)))
    return Question(_context(record), tuple(f" {choice}" for choice in choices), right)


def numbers_of(choices: Sequence[str]) -> list[str]:
    return [str(number) for number in range(len(choices))]


def right_choice(label: str, keys: list[str]) -> int:
    """`keys` name the choices: their letters, their numbers from 0, or their own texts."""
    if label in keys:
        return keys.index(label)
    if label in WITHHELD_LABELS:
        raise FormatError("its right answer is withheld, as in PIQA's test split. Name the validation split")
    # No flag skips this: were the labels counted from 1, those that are left would all be wrong.
    raise FormatError(f"its label {label!r:.40} is none of {some(keys, 6):.80}. Number the choices from 0")


def _context(record: Record) -> str:
    field = next((name for name in QUESTION_FIELDS if name in record), None)
    if not field:
        raise _no_field(record, QUESTION_FIELDS)
    question = _text(record, field)
    if field != "query":
        return f"{ASKING} {question}{ANSWERING}"
    # A query is worded already, but llm-foundry's sets leave the cue for the answer to their reader.
    query = question.rstrip()
    return query + ANSWERING if query.startswith(ASKING) and not query.endswith("Answer:") else query


def _choices_and_keys(record: Record) -> tuple[list[str], list[str] | None]:
    if "sol1" in record:
        return [_text(record, "sol1"), _text(record, "sol2")], None
    if "choices" not in record:
        raise _no_field(record, ("choices", "sol1"))
    choices = record["choices"]
    keys = None
    if isinstance(choices, list) and choices and all(isinstance(choice, dict) for choice in choices):
        choices = {name: [choice.get(name) for choice in choices] for name in ("text", "label")}
    if isinstance(choices, dict):
        keys = choices.get("label")
        choices = choices.get("text")
    if not (isinstance(choices, list) and len(choices) > 1):
        raise RecordError('its "choices" are no list of two or more texts')
    if keys is not None and not (isinstance(keys, list) and len(keys) == len(choices)):
        raise RecordError('its "choices" have not one label each')
    return [_checked(choice, "one of its choices") for choice in choices], keys and list(map(str, keys))


def _text(record: Record, field: str) -> str:
    if field not in record:
        raise _no_field(record, (field,))
    return _checked(record[field], f'its "{field}"')


def _checked(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise RecordError(f"{what} holds no text")
    value.encode()  # The reader names the byte that this fails on.
    return value


def _no_field(record: Record, wanted: tuple[str, ...]) -> FormatError:
    names = " or ".join(f'"{name}"' for name in wanted)
    return FormatError(
        f"no field {names} (found: {some(list(record), 8)}). Check --task, or rename the field"
    )
