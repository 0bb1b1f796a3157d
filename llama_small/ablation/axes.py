"""From flags with several values to the settings that they ask for, each at its point of the grid."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from llama_small.comparison.labels import Point, value_texts
from llama_small.config.fields import flag_name
from llama_small.config.grid_settings import AXES, DEFAULT_SEEDS, MOST_CELLS
from llama_small.config.settings import Settings
from llama_small.errors import UserError


class Asked(NamedTuple):
    point: Point
    settings: Settings


def expand(flags: dict[str, Any], seed_count: int | None) -> tuple[list[Asked], list[int]]:
    """Every combination of the flags' values, and the seeds."""
    if flags.get("extend"):
        raise UserError("--extend goes on from one run, and a grid starts its cells anew. Drop it.")
    values = {name: _values(name, given) for name, given in flags.items()}
    seeds = _seeds(values.pop("seed", [0]), seed_count)
    if (count := len(seeds) * math.prod(map(len, values.values()))) > MOST_CELLS:
        raise UserError(f"the grid has {count:,} cells, and the limit is {MOST_CELLS:,}.")
    axes = [name for name in values if len(values[name]) > 1]
    combinations = [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]

    checked = [_checked(combination, axes) for combination in combinations]
    texts = {axis: value_texts(axis, [one[axis] for one in checked]) for axis in axes}
    return [
        Asked({axis: texts[axis][index] for axis in axes}, _settings(combination, axes))
        for index, combination in enumerate(combinations)
    ], seeds


def _values(name: str, given: Any) -> list[Any]:
    if name not in AXES:
        return [given]
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if name == "weights":
        return _mixtures(values)
    if not values:
        raise UserError(f"{flag_name(name)} has an empty list of values. Give at least one.")
    return values


def _mixtures(values: list[Any]) -> list[Any]:
    """`3 1` is one mixture, and `3:1 1:1` are two."""
    values = [value.split(":") if isinstance(value, str) and ":" in value else value for value in values]
    are_mixtures = [isinstance(value, list | tuple) for value in values]
    if not any(are_mixtures):
        return [values]
    if not all(are_mixtures):
        raise UserError("--weights takes one mixture, such as 3 1, or several, such as 3:1 1:1.")
    return values


def _seeds(given: list[Any], count: int | None) -> list[int]:
    seeds = list(dict.fromkeys(Settings.of(seed=seed).optimization.seed for seed in given))
    if len(given) > 1 and count:
        raise UserError("--seed lists the seeds, and --seeds counts them: give only one.")
    if (count or 0) > MOST_CELLS:
        raise UserError(f"--seeds {count:,} is past the limit of {MOST_CELLS:,} cells.")
    return seeds if len(given) > 1 else list(range(seeds[0], seeds[0] + (count or DEFAULT_SEEDS)))


def _checked(values: dict[str, Any], axes: list[str]) -> dict[str, Any]:
    """The values as the settings parse them, even those that this combination has no use for."""
    if "lora" in axes:
        return Settings.of(**values | {"lora": True}).flat() | {"lora": values["lora"]}
    return Settings.of(**values).flat()


def _settings(values: dict[str, Any], axes: list[str]) -> Settings:
    if "lora" in axes and not values["lora"]:
        values = {name: value for name, value in values.items() if not name.startswith("lora")}
    if "weights" in axes and not values.get("val_weights"):
        # All mixtures then share one tokenizer and one validation text.
        values = values | {"val_weights": [1] * len(values["weights"])}
    return Settings.of(**values)
