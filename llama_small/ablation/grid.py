"""From the settings that a grid asks for to the cells that are worth training."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from llama_small.ablation.axes import Asked
from llama_small.ablation.equal_time import Timer
from llama_small.comparison.labels import Point, label
from llama_small.config.fields import flag_name
from llama_small.config.identity import Config
from llama_small.config.own_code import OWN_CODE_SETTINGS, OwnCode
from llama_small.config.plan import Size
from llama_small.config.settings import LENGTH_SETTINGS, Settings
from llama_small.data.dataset import Dataset, validation_tokens
from llama_small.errors import UserError
from llama_small.execution.compiling import is_worth_compiling
from llama_small.execution.hardware import choose_device
from llama_small.parallel.choice import check_layout
from llama_small.training.cadence import Cadence
from llama_small.training.experiment import Experiment
from llama_small.training.planning import WarmupError, default_epochs, make_plan
from llama_small.training.rehearsal import rehearse
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token

# A recipe may derive these from a run's length, and a grid fixes them, so that length is all that differs.
# Regularization is left to each cell: a long one would overfit with that of a short one.
PINNED = ("batch_size", "lr", "table_lr_ratio", "beta1", "beta2")
FEWEST_VALIDATIONS = 4


class Reference(NamedTuple):
    """The run for which defaults are derived, once for the whole grid."""

    tokens: int
    corpus_tokens: int
    epochs: int


class Earlier(NamedTuple):
    """What a study already has."""

    references: Sequence[Reference] = ()
    identities: Collection[str] = ()


@dataclass(frozen=True)
class Cell:
    experiment: Experiment
    points: list[Point]  # several, if they come to the same experiment
    chooses: bool = False  # a value for --best-of

    @property
    def seed(self) -> int:
        return self.experiment.plan.seed

    @property
    def flop(self) -> float:
        plan = self.experiment.plan
        return plan.tokens * flops_per_token(plan, 0)

    def with_flags(self, **flags: Any) -> "Cell":
        """They must name no other data, base or own code."""
        settings = Settings.of(**self.experiment.settings.flat() | flags)
        return replace(self, experiment=self.experiment.with_settings(settings))


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[str]]
    seeds: list[int]
    reference: Reference
    settings: list[Cell]  # each with the first seed
    skipped: list[tuple[Point, str]]

    @property
    def cells(self) -> list[Cell]:
        return [setting.with_flags(seed=seed) for seed in self.seeds for setting in self.settings]

    def seed_at(self, index: int) -> int:
        """After those that were asked for, the seeds count on."""
        beyond = index - len(self.seeds)
        return self.seeds[index] if beyond < 0 else max(self.seeds) + 1 + beyond

    def variant_of(self, config: Config) -> OwnCode | None:
        """As the grid read it, whatever has been written to its file since."""
        variants = [cell.experiment.request.own_code.get("variant") for cell in self.settings]
        wanted = config["fingerprints"].get("variant")
        return next((code for code in variants if code and code.fingerprint == wanted), None)


def make_grid(
    asked: list[Asked], seeds: list[int], processes: int, earlier: Earlier, timer: Timer | None = None
) -> Grid:
    inputs = _Inputs()
    for point, settings in asked:  # Whatever the flags alone get wrong comes out before any tokenizing.
        inputs.check(point, settings, processes)
    if timer:
        asked = [Asked(point, timer.fixed(inputs.request(settings))) for point, settings in asked]
    unpinned = [(point, inputs.experiment(settings)) for point, settings in asked]
    _refuse_other_validation(unpinned)
    axes = {axis: list(dict.fromkeys(point[axis] for point, _ in asked)) for axis in asked[0].point}

    def grid_for(reference: Reference) -> Grid:
        cells: dict[str, Cell] = {}
        skipped = []
        for point, loose in unpinned:
            experiment = inputs.experiment(_pinned(loose, reference, seeds[0], "weights" in axes))
            try:
                cell = cells.setdefault(experiment.identity, Cell(experiment, []))
            except WarmupError as error:
                skipped.append((point, error.reason))
                continue
            if point not in cell.points:
                cell.points.append(point)
        settings = [_with_a_curve(cell) for cell in cells.values()]
        if not timer:  # There, the steps were measured with or without compiling.
            settings = _compiled_where_it_repays(settings, len(seeds))
        return Grid(axes, seeds, reference, settings, skipped)

    # Added values must leave the earlier cells as they are. A grid that shares none starts afresh.
    for grid in map(grid_for, earlier.references):
        if any(cell.experiment.identity in earlier.identities for cell in grid.cells):
            return grid
    grid = grid_for(_reference([experiment for _, experiment in unpinned]))
    if not grid.settings:
        raise UserError(f"every cell would be skipped: {grid.skipped[0][1]}.")
    return grid


class _Inputs:
    """Each model and each corpus is opened once, and each piece of own code is rehearsed once."""

    def __init__(self) -> None:
        self._requests: dict[object, Request] = {}
        self._data: dict[object, Dataset] = {}
        self._rehearsed: set[tuple[str, str]] = set()

    def check(self, point: Point, settings: Settings, processes: int) -> None:
        try:
            request = self.request(settings.without_warmup())
            plan = request.provisional_plan()
            check_layout(settings.execution, plan, processes)
        except UserError as error:
            raise UserError(f"with {label(point)}: {error}" if point else error) from None
        for setting, code in request.own_code.items():
            if (setting, code.reference) not in self._rehearsed:
                rehearse(replace(request, own_code={setting: code}), plan)
                self._rehearsed.add((setting, code.reference))

    def experiment(self, settings: Settings) -> Experiment:
        # The length decides how much of a huge corpus is read, and the sequence's which examples are kept.
        length = settings.length
        budget = length.max_tokens or (
            length.max_steps and (length, settings.model, settings.optimization.batch_size)
        )
        key = (
            settings.data,
            settings.base,
            settings.tuning,
            settings.model.seq_len,
            length.read_tokens or budget,
        )
        if key not in self._data:
            self._data[key] = self.request(settings).open_data()
        return Experiment(self.request(settings), self._data[key])

    def request(self, settings: Settings) -> Request:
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
    lengths = {one.with_settings(one.settings.without_warmup()).plan.tokens for one in experiments}
    size = statistics.median_low({one.data.size for one in experiments})
    epochs = default_epochs(experiments[0].settings, size)
    return Reference(round(statistics.geometric_mean(lengths)), size.tokens, epochs)


def _pinned(experiment: Experiment, reference: Reference, seed: int, mixtures_differ: bool) -> Settings:
    settings = experiment.settings
    values = settings.flat() | {"seed": seed}
    if not any(values[name] for name in LENGTH_SETTINGS):
        values["epochs"] = reference.epochs
    if mixtures_differ and values["epochs"]:  # Each mixture's epoch has another length.
        values |= {"epochs": None, "max_tokens": round(values["epochs"] * reference.corpus_tokens)}
    if not settings.base:
        length = dict.fromkeys(LENGTH_SETTINGS) | {"max_tokens": reference.tokens}
        typical = Settings.of(**values | length).without_warmup()
        plan = make_plan(typical, experiment.architecture, Size(reference.corpus_tokens))
        values |= {name: getattr(plan, name) for name in PINNED}
    return Settings.of(**values)


def _with_a_curve(cell: Cell) -> Cell:
    """By itself, a short run would validate only at its end."""
    experiment = cell.experiment
    data = experiment.data
    cadence = Cadence.of(experiment.plan, experiment.settings, data.size.tokens, validation_tokens(data))
    if experiment.settings.run.eval_every or cadence.validation_count() >= FEWEST_VALIDATIONS:
        return cell
    return cell.with_flags(eval_every=math.ceil(experiment.plan.steps / FEWEST_VALIDATIONS))


def _compiled_where_it_repays(settings: list[Cell], seeds: int) -> list[Cell]:
    """A job reuses its compiled code for all cells of one shape, so their steps repay it together."""

    def shape(cell: Cell) -> object:
        plan = cell.experiment.plan
        return plan.architecture, plan.batch_size, plan.variant, plan.lora

    steps = Counter[object]()
    for cell in settings:
        steps[shape(cell)] += seeds * cell.experiment.plan.steps

    def decided(cell: Cell) -> Cell:
        execution = cell.experiment.settings.execution
        together = replace(cell.experiment.plan, steps=steps[shape(cell)])
        repays = is_worth_compiling(together, torch.device(choose_device(execution.device)))
        return cell.with_flags(compile=True) if execution.compile is None and repays else cell

    return list(map(decided, settings))
