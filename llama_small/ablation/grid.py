"""From flags with several values to the cells that are worth training."""

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llama_small.comparison.labels import Point, label, value_text
from llama_small.config.fields import flag_name
from llama_small.config.grid_settings import AXES, DEFAULT_SEEDS, MOST_CELLS
from llama_small.config.own_code import OWN_CODE_SETTINGS
from llama_small.config.settings import LENGTH_SETTINGS, Settings
from llama_small.console import each_message_once
from llama_small.data.dataset import Dataset
from llama_small.errors import UserError
from llama_small.parallel.choice import check_layout
from llama_small.recipes import RECIPES
from llama_small.training.experiment import Experiment
from llama_small.training.planning import WarmupError, default_epochs, recipe_name, run_tokens
from llama_small.training.rehearsal import rehearse
from llama_small.training.request import Request

FOLLOW_THE_LENGTH = ("batch_size", "lr", "weight_decay")


class Reference(NamedTuple):
    """The run for which defaults are derived, once for the whole grid."""

    tokens: int
    corpus_tokens: int
    epochs: int


class Earlier(NamedTuple):
    """What a study already has."""

    references: Sequence[Reference] = ()
    identities: Collection[str] = ()


@dataclass
class Cell:
    experiment: Experiment
    points: list[Point]  # several, if they come to the same experiment


@dataclass
class Grid:
    axes: dict[str, list[str]]
    seeds: list[int]
    reference: Reference
    cells: list[Cell] = field(default_factory=list)
    skipped: list[tuple[Point, str]] = field(default_factory=list)


def make_grid(flags: dict[str, Any], seed_count: int | None, processes: int, earlier: Earlier) -> Grid:
    values = {name: value if name in AXES else [value] for name, value in flags.items()}
    seeds = _seeds(values.pop("seed", [0]), seed_count)
    if (count := len(seeds) * math.prod(map(len, values.values()))) > MOST_CELLS:
        raise UserError(f"the grid has {count:,} cells, and the limit is {MOST_CELLS:,}.")
    axes = [name for name in values if len(values[name]) > 1]
    asked = [
        _settings(dict(zip(values, one, strict=True)), axes) for one in itertools.product(*values.values())
    ]
    inputs = _Inputs()
    for point, settings in asked:  # Whatever the flags alone get wrong comes out before any tokenizing.
        inputs.check(point, settings, processes)
    unpinned = [(point, inputs.experiment(settings)) for point, settings in asked]
    _refuse_other_validation(unpinned)

    values_of = {axis: list(dict.fromkeys(point[axis] for point, _ in asked)) for axis in axes}
    # Added values must leave the earlier cells as they are. A grid that shares none starts afresh.
    for reference in earlier.references:
        grid = _filled(Grid(values_of, seeds, reference), unpinned)
        if any(cell.experiment.identity in earlier.identities for cell in grid.cells):
            return grid
    return _filled(Grid(values_of, seeds, _reference([experiment for _, experiment in unpinned])), unpinned)


def _filled(grid: Grid, unpinned: list[tuple[Point, Experiment]]) -> Grid:
    cells: dict[str, Cell] = {}
    for seed, (point, experiment) in itertools.product(grid.seeds, unpinned):
        experiment = _pinned(experiment, grid.reference, seed)
        try:
            cell = cells.setdefault(experiment.identity, Cell(experiment, []))
            cell.points += [point] * (point not in cell.points)
        except WarmupError as error:
            grid.skipped += [(point, error.reason)] * (seed == grid.seeds[0])
    if not cells:
        raise UserError(f"every cell would be skipped: {grid.skipped[0][1]}.")
    grid.cells = list(cells.values())
    return grid


def _seeds(given: list[Any], count: int | None) -> list[int]:
    seeds = list(dict.fromkeys(Settings.of(seed=seed).optimization.seed for seed in given))
    if len(given) > 1 and count:
        raise UserError("--seed lists the seeds, and --seeds counts them: give only one.")
    if (count or 0) > MOST_CELLS:
        raise UserError(f"--seeds {count:,} is past the limit of {MOST_CELLS:,} cells.")
    return seeds if len(given) > 1 else list(range(seeds[0], seeds[0] + (count or DEFAULT_SEEDS)))


def _settings(values: dict[str, Any], axes: list[str]) -> tuple[Point, Settings]:
    settings = Settings.of(**values | ({"lora": True} if "lora" in axes else {}))
    checked = settings.flat() | ({"lora": values["lora"]} if "lora" in axes else {})
    if "lora" in axes and not values["lora"]:
        settings = Settings.of(
            **{name: value for name, value in values.items() if not name.startswith("lora")}
        )
    return {axis: value_text(checked[axis]) for axis in axes}, settings


class _Inputs:
    """Each model and each corpus is opened once."""

    def __init__(self) -> None:
        self._requests: dict[object, Request] = {}
        self._data: dict[object, Dataset] = {}
        self._said: set[str] = set()

    def check(self, point: Point, settings: Settings, processes: int) -> None:
        try:
            request = self._request(settings.without_warmup())
            plan = request.provisional_plan()
            check_layout(settings.execution, plan, processes)
            rehearse(request, plan)
        except UserError as error:
            raise UserError(f"with {label(point)}: {error}" if point else error) from None

    def experiment(self, settings: Settings) -> Experiment:
        # The length decides how much of a huge corpus is read, and the row's which examples are kept.
        length = settings.length
        budget = length.max_tokens or (
            length.max_steps and (length, settings.model, settings.optimization.batch_size)
        )
        key = (settings.data, settings.base, settings.tuning, settings.model.seq_len, budget)
        if key not in self._data:
            with each_message_once(self._said):
                self._data[key] = self._request(settings).open_data()
        return Experiment(self._request(settings), self._data[key])

    def _request(self, settings: Settings) -> Request:
        values = settings.flat()
        key = (settings.base, *(values[name] for name in OWN_CODE_SETTINGS))
        if key not in self._requests:
            self._requests[key] = Request.of(settings)
        return replace(self._requests[key], settings=settings)


def _refuse_other_validation(experiments: list[tuple[Point, Experiment]]) -> None:
    texts = {experiment.fingerprints["validation"]: point for point, experiment in experiments}
    if len(texts) > 1:
        first, second, *_ = texts.values()
        differing = " and ".join(flag_name(axis) for axis in first if first[axis] != second[axis])
        raise UserError(
            f"the values of {differing} give different validation text, so the cells couldn't be ranked. "
            "Give one --val-data for all, and no axis that changes which of it is used."
        )


def _reference(experiments: list[Experiment]) -> Reference:
    lengths = {run_tokens(one.settings, one.architecture.seq_len, one.data.size) for one in experiments}
    size = statistics.median_low({one.data.size for one in experiments})
    return Reference(round(statistics.geometric_mean(lengths)), size.tokens, default_epochs(size))


def _pinned(experiment: Experiment, reference: Reference, seed: int) -> Experiment:
    settings = experiment.settings
    values = settings.flat() | {"seed": seed}
    if not any(values[name] for name in LENGTH_SETTINGS):
        values["epochs"] = reference.epochs
    if not settings.base:
        defaults = RECIPES[recipe_name(settings)].defaults(
            experiment.architecture, reference.tokens, reference.corpus_tokens
        )
        values |= {name: defaults[name] for name in FOLLOW_THE_LENGTH if values[name] is None}
    return experiment.with_settings(Settings.of(**values))
