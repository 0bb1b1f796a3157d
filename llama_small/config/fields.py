"""How a setting is declared: its default, its help text and the parser of its values.

A parser takes a flag's text or a value from Python or JSON, and returns the checked value.
"""

import codecs
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from llama_small.errors import UserError

Parser = Callable[[Any], Any]
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
POWERS_OF_TEN = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def setting(default: Any, parse: Parser, help: str, *, many: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help, "many": many})


def refuse_unknown(values: Mapping[str, Any], known: Collection[str], purpose: str) -> None:
    if unknown := [name for name in values if name not in known]:
        raise UserError(f"{flag_name(unknown[0])} is not a setting of {purpose}.")


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The flags that give these settings."""
    arguments = []
    for name, value in values.items():
        if isinstance(value, bool):
            arguments.append(flag_name(name if value else f"no_{name}"))
        elif value not in (None, [], ()):
            arguments += [
                flag_name(name),
                *map(as_text, value if isinstance(value, list | tuple) else [value]),
            ]
    return arguments


def as_text(value: Any) -> str:
    is_short = isinstance(value, float) and float(f"{value:g}") == value
    return f"{value:g}" if is_short else str(value)


def flag_name(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Checked:
    """Base of the settings classes. Values get the same checks wherever they come from."""

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From those of `values` that are this class's."""
        return cls(
            **{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}
        )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, parse = getattr(self, field.name), field.metadata["parse"]
            if value is None and field.default is None:
                continue
            try:
                if field.metadata["many"]:
                    values = value if isinstance(value, list | tuple) else [value]
                    parsed = tuple(map(parse, values))
                else:
                    parsed = parse(value)
            except (ValueError, TypeError, LookupError) as error:
                raise UserError(f"{flag_name(field.name)}: {error}.") from None
            object.__setattr__(self, field.name, parsed)


def _as_float(value: Any) -> float:
    """Also 10M and 1.5B, as we print them."""
    if match := re.fullmatch(r"([\d.]+)([kKMBGT])", str(value)):
        return float(f"{match[1]}e{POWERS_OF_TEN[match[2].upper()]}")
    return float(value)


def number(wanted: str, holds: Callable[[float], bool], kind: type = float) -> Parser:
    def parse(value: Any) -> Any:
        try:
            parsed = _as_float(value)
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and holds(parsed) and kind(parsed) == parsed):
            raise ValueError(f"expected {wanted}, got {value!r}")
        return kind(parsed)

    return parse


count = number("a whole number from 1", lambda value: 1 <= value < 2**53, int)
whole = number("a whole number from 0", lambda value: 0 <= value < 2**53, int)
vocabulary = number("a whole number from 300 (256 tokens are bytes)", lambda value: 300 <= value < 2**24, int)
positive = number("a number above 0", lambda value: value > 0)
non_negative = number("a number from 0", lambda value: value >= 0)
share = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
below_one = number("a number from 0 to below 1", lambda value: 0 <= value < 1)


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r}")
    return value


def path(value: Any) -> str:
    if not str(value):
        raise ValueError("expected a path, got an empty string")
    return str(value)


@dataclasses.dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    def __call__(self, value: Any) -> str:
        if value not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}, got {value!r}")
        return str(value)


def steps_or_percent(value: Any) -> str:
    if not re.fullmatch(r"\d+(e\d)?|\d*\.?\d+%", str(value)):
        raise ValueError(f"expected steps such as 2000, or a share such as 5%, got {value!r}")
    return str(value)


def steps_or_epochs(value: Any) -> int | str:
    if match := re.fullmatch(r"([\d.]+) ?(?:ep|epochs?)", str(value)):
        return f"{positive(match[1])}epochs"
    return int(number("steps such as 500, or epochs such as 0.5ep", lambda value: value >= 1, int)(value))


def steps_or_log(value: Any) -> int | str:
    if value == "log":
        return "log"
    return int(number("steps such as 500, or log", lambda value: value >= 1, int)(value))


def duration(value: Any) -> str:
    """Kept as text: a bare number could be seconds or minutes."""
    seconds_in(str(value))
    return str(value)


def seconds_in(duration: str) -> float:
    if not re.fullmatch(r"(\d*\.?\d+[smhd])+", duration):
        raise ValueError(f"expected a time such as 90s, 30m or 1h30m, got {duration!r}")
    parts = re.findall(r"([\d.]+)([smhd])", duration)
    return float(positive(sum(float(number) * SECONDS[unit] for number, unit in parts)))


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"expected some text, got {value!r}")
    return value


def bytes_or_all(value: Any) -> int | str:
    if value == "all":
        return "all"
    match = re.fullmatch(r"([\d.e]+) ?(?:([kmg])(i?))?b?", str(value).lower())
    if not match:
        raise ValueError(f"expected a size such as 512KiB, or all, got {value!r}")
    unit = (1024 if match[3] else 1000) ** " kmg".index(match[2] or " ")
    return int(count(round(positive(match[1]) * unit)))


def text_encoding(value: Any) -> str:
    "".encode(value)  # Refuses codecs such as base64, which lookup() accepts.
    return codecs.lookup(value).name
