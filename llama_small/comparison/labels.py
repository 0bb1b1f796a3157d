"""A setting is a point: a value for each axis. This is how points are put into words."""

import re
from typing import Any

from llama_small.config.fields import as_text

Point = dict[str, str]
SPEAK_FOR_THEMSELVES = ("scheduler", "recipe", "preset")
COUNTED = {"epochs": "epoch", "max_steps": "step", "layers": "layer", "heads": "head"}


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(value_text, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else as_text(value)


def phrase(axis: str, value: str) -> str:
    """cosine, 3 epochs, warmup 10%, no lora"""
    name = axis.replace("_", "-")
    if axis in COUNTED and value != "none":
        return f"{value} {COUNTED[axis]}{'s' * (value != '1')}"
    if value in ("true", "false", "none"):
        return "no " * (value != "true") + name
    return value if axis in SPEAK_FOR_THEMSELVES else f"{name} {value}"


def label(point: Point) -> str:
    return ", ".join(phrase(axis, value) for axis, value in point.items()) or "the only setting"


def folder_name(point: Point, seed: int, identity: str) -> str:
    words = [phrase(axis, value.rpartition("/")[2]).replace("%", "pct") for axis, value in point.items()]
    safe = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", word) for word in words)[:120].strip("._-")
    return "_".join(filter(None, [safe, f"seed{seed}", identity]))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
