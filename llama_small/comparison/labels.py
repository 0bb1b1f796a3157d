"""A setting is a point: a value for each axis. This is how points are put into words."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from llama_small.config.fields import as_text
from llama_small.config.own_code import OWN_CODE_SETTINGS, is_own_code, reference_from_anywhere
from llama_small.config.saved import MODEL_NAMES, PATH_SETTINGS
from llama_small.locations import from_anywhere, is_hub_name, is_url, short_name, without_secrets

Point = dict[str, str]
SPEAK_FOR_THEMSELVES = ("name", "scheduler", "optimizer", "recipe", "preset")
COUNTED = {"epochs": "epoch", "max_steps": "step", "layers": "layer", "heads": "head"}


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(value_text, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else as_text(value)


def value_texts(axis: str, values: Sequence[Any]) -> list[str]:
    """A path is cut to as few of its last names as tell it from the axis's other paths."""
    if axis == "weights":
        return [":".join(map(as_text, value or ())) or "none" for value in values]
    if axis not in PATH_SETTINGS:
        return list(map(value_text, values))
    listed = [value if isinstance(value, list | tuple) else [value] for value in values]
    names = {one: _names_in(axis, one) for value in listed for one in value}
    distinct = set(names.values())
    depth = 1
    while len({parts[-depth:] for parts in distinct}) < len(distinct):
        depth += 1
    return [value_text(["/".join(names[one][-depth:]) for one in value]) for value in listed]


def _names_in(axis: str, value: str | None) -> tuple[str, ...]:
    if not value or (axis in MODEL_NAMES and is_hub_name(value)):
        return (value_text(value),)
    if axis in OWN_CODE_SETTINGS:
        return PurePath(reference_from_anywhere(value) if is_own_code(value) else value).parts
    return PurePath(from_anywhere(value)).parts


def shareable(location: str) -> str:
    """For the report's files: a path from the working folder if it lies there, or else its last name."""
    if is_url(location):
        return without_secrets(location)
    if not os.path.isabs(location):
        return location
    path = Path(location)
    return (
        path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else short_name(location)
    )


def phrase(axis: str, value: str) -> str:
    """cosine, 3 epochs, warmup 10%, no lora"""
    name = axis.replace("_", "-")
    if axis in COUNTED and value != "none":
        return f"1 {COUNTED[axis]}" if value == "1" else f"{value} {COUNTED[axis]}s"
    if axis in SPEAK_FOR_THEMSELVES or (axis in OWN_CODE_SETTINGS and is_own_code(value)):
        return value
    if (axis, value) == ("variant", "none"):
        return "plain model"
    if value in ("true", "false", "none"):
        return name if value == "true" else f"no {name}"
    return f"{name} {value}"


def label(point: Point) -> str:
    return ", ".join(phrase(axis, value) for axis, value in point.items()) or "the only setting"


def folder_name(point: Point, seed: int, identity: str) -> str:
    words = [phrase(axis, value).rpartition(".py:")[2].replace("%", "pct") for axis, value in point.items()]
    safe = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", word) for word in words)[:120].strip("._-")
    return "_".join(filter(None, [safe, f"seed{seed}", identity]))


def as_number(value: str) -> float | None:
    try:
        return float(value.removesuffix("%"))
    except ValueError:
        return None


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
