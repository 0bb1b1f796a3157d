"""Each setting's best value of an axis such as the learning rate, chosen on a seed of its own."""

from collections.abc import Collection
from dataclasses import dataclass

from llama_small.comparison.labels import Point, as_number
from llama_small.comparison.measures import Measure
from llama_small.comparison.trials import Trial


@dataclass(frozen=True)
class Choice:
    setting: Point  # without the axes that are chosen
    tried: list[tuple[Point, Trial]]
    best: Point | None  # None while a run is missing, or if all diverged

    def edge(self, axis: str) -> str | None:
        """Whether a better value may lie beyond those tried."""
        numbers = [number for point, _ in self.tried if (number := as_number(point[axis])) is not None]
        best = as_number(self.best[axis]) if self.best else None
        if not best:  # Names have no order, and nothing lies below zero.
            return None
        return {min(numbers): "lowest", max(numbers): "highest"}.get(best)


def choose(trials: list[Trial], axes: Collection[str], measure: Measure) -> list[Choice]:
    groups: dict[str, tuple[Point, list[tuple[Point, Trial]]]] = {}
    for trial in trials:
        for point in trial.points:
            setting = without(point, axes)
            groups.setdefault(str(setting), (setting, []))[1].append((point, trial))
    choices = []
    for setting, tried in groups.values():
        survivors = [(point, trial) for point, trial in tried if trial.status != "diverged"]
        best = None
        if survivors and all(t.status == "finished" and measure.of(t) is not None for _, t in survivors):
            best, _ = min(survivors, key=lambda survivor: measure.order(survivor[1]))
        choices.append(Choice(setting, tried, best))
    return choices


def without(point: Point, axes: Collection[str]) -> Point:
    return {axis: value for axis, value in point.items() if axis not in axes}
