"""The fields of a record or a turn. Each one that is filled gets used, listed as unused, or refused."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from llama_small.reading.formats.records import FormatError, RecordError

VERDICT = re.compile(
    "label|kto_tag|feedback|verdict|quality|helpfulness|correctness|rank|(.*_)?(score|rating|reward)"
    "|(is_)?(correct|good|accepted|approved|desirable|passed|success|valid|verified|safe|helpful|liked)"
)
OBJECTION = re.compile("(is_)?(bad|wrong|incorrect|toxic|unsafe|harmful|flagged)")
LOSS_FLAG = "a weight or a loss flag, of which only 0 or 1 on an assistant's turn is supported. Change it"
EXAMPLE_PART = "a part of the example. Write it into the prompt or the response"
# By what they hold, the names of fields that change an example's meaning even when they are short.
MEANINGFUL = {
    "preference data. To train on the better answers, name them with --prompt-field and --response-field": (
        "(.*_)?(chosen|rejected)|(chosen|rejected)_(response|answer)|(non_)?preferred_output"
    ),
    "a verdict on the response. Keep only the records with good responses": (
        f"labels|{VERDICT.pattern}|{OBJECTION.pattern}"
    ),
    LOSS_FLAG: "(sample_|loss_)?weight|loss|(loss_)?mask|train",
    "the choices of a question. Write them into the prompt": (
        r"choices|options|candidates|[a-d]|(option|choice|answer|ending|distractor|op)[ _]?[a-e\d]"
    ),
    "reasoning. Write it into the response": (
        "reasoning|reasoning_content|thinking|thought|rationale|explanation|cot|solution"
    ),
    "tools or tool calls. Write them as text in the turns": "tools|functions|tool_calls|function_call",
    "media, which a text model can't see. Remove such records": (
        "images?|image_url|image_path|input_image|audios?|input_audio|videos?"
    ),
    EXAMPLE_PART: (
        "instruction|question|prompt|query|input|context|passage|document|text|hint|history|system"
        "|system_prompt|system_message|messages|conversations|output|response|answer|completion|target"
    ),
}
TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
# Four words, a short sentence, a long string that is no URL, or a phrase in a script without spaces.
PROSE = re.compile(
    r"(\S+\s+){3}\S|\w\s+\S*\w[.?!]$|^(?!\w+://)\S{81}|[\u0e00-\u0eff\u3040-\u9fff]{8}",
)
LONGEST_LABEL = 300


class Record:
    """Remembers which fields were taken. Names match in any letter case."""

    def __init__(self, values: dict[str, Any], ignored: Collection[str]) -> None:
        self.left = dict(values)
        self._spellings: dict[str, list[str]] = {}
        for name in values:
            self._spellings.setdefault(plain_name(name), []).append(name)
        for ignored_name in ignored:
            for name in self._spellings.pop(plain_name(ignored_name), ()):
                del self.left[name]

    def find(self, wanted: Sequence[str]) -> str | None:
        """The first of `wanted` that is filled, or else that is there at all, as the record spells it."""
        empty = None
        for one in wanted:
            for name in self._spellings.get(plain_name(one), ()):
                if name in self.left:
                    if is_filled(self.left[name]):
                        return name
                    empty = empty or name
        return empty

    def take(self, *wanted: str) -> Any:
        name = self.find(wanted)
        return None if name is None else self.left.pop(name)

    def take_text(self, *wanted: str) -> str:
        name = self.find(wanted)
        return "" if name is None else as_text(self.left.pop(name), name)

    def unused(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.left.items() if is_filled(value)]


def refuse_meaningful(unused: Iterable[tuple[str, Any]], used_texts: Collection[str]) -> None:
    if lost := lost_fields(unused, used_texts):
        refuse(list(lost), next(iter(lost.values())))


def lost_fields(unused: Iterable[tuple[str, Any]], used_texts: Collection[str]) -> dict[str, str]:
    """The unused fields that matter, each with what it holds."""
    lost = {}
    for name, value in unused:
        plain = plain_name(name)
        if _approves(plain, value):
            continue
        if isinstance(value, str) and value in used_texts and plain != "rejected":  # Nothing is lost.
            continue
        if meaning := _meaning_of(plain):
            lost[name] = meaning
        elif isinstance(value, dict) and (verdict := _verdict_in(value)):
            lost[name] = _meaning_of(verdict)
        elif not _is_label(value):
            lost[name] = "prose or a list that would be left out. Write it into the prompt or the response"
    return lost


@lru_cache
def _meaning_of(name: str) -> str:
    return next((meaning for meaning, names in MEANINGFUL.items() if re.fullmatch(names, name)), "")


def _approves(name: str, value: Any) -> bool:
    """The record is then trained on just as it would be without this field."""
    if OBJECTION.fullmatch(name):
        return truth(value) is False
    return bool(truth(value) and (name in ("weight", "train") or VERDICT.fullmatch(name)))


def _verdict_in(metadata: dict[str, Any]) -> str:
    names = (plain_name(name) for name, value in metadata.items() if is_filled(value) and not truth(value))
    return next(filter(VERDICT.fullmatch, names), "")


def refuse(names: list[str], meaning: str) -> NoReturn:
    """A `FormatError` ends the file, so --skip-bad-records can't drop such records instead."""
    raise FormatError(f'the field "{names[0]}" holds {meaning}, or pass --ignore-fields {shlex.join(names)}')


def as_text(value: Any, field: str) -> str:
    """A number is fine: answers are often saved as such."""
    if not isinstance(value, str | int | float | None) or value != value:
        raise RecordError(f'the field "{field}" holds {value!r:.40}, not text')
    if value is None:
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    text.encode()  # The reader names the record if this fails.
    return text


def truth(value: Any) -> bool | None:
    """None if the value says neither yes nor no."""
    return TRUTH.get(str(value).strip().lower())


def is_filled(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    if isinstance(value, str):
        return value.strip() not in ("", "[]")  # A table spells an empty list as text.
    return value is not None and value != []


def plain_name(name: str) -> str:
    return name.strip().lower()


def _is_label(value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_label(inner) for inner in value.values() if is_filled(inner))
    if isinstance(value, str):
        text = value.strip()
        is_list = text.startswith("[") and text.endswith("]")
        return len(text) <= LONGEST_LABEL and not is_list and not PROSE.search(text)
    return not isinstance(value, list | bytes)
