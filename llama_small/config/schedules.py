"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    scheduler: str
    steps: int
    warmup_steps: int
    min_lr_ratio: float = 0.0
    decay_fraction: float = 0.2
    first_step: int = 0  # `steps` and the warmup count from here
    own_shape: Callable[[float], float] | None = None  # a researcher's, of the progress

    def __call__(self, step: int) -> float:
        """The share of the peak learning rate for `step`, counted from 0. Ours give no step zero."""
        step -= self.first_step
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.own_shape:
            height = float(self.own_shape(self.progress(step)))
        else:
            height = SCHEDULERS[self.scheduler](self, step)
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * height

    def progress(self, step: int) -> float:
        """From 0 at the end of warmup to 1 at the end of the run."""
        return (step - self.warmup_steps) / (self.steps - self.warmup_steps)


def cosine(schedule: Schedule, step: int) -> float:
    return (1 + math.cos(math.pi * schedule.progress(step))) / 2


def linear(schedule: Schedule, step: int) -> float:
    return 1 - schedule.progress(step)


def constant(schedule: Schedule, step: int) -> float:
    return 1.0


def warmup_stable_decay(schedule: Schedule, step: int) -> float:
    decay_steps = min(schedule.decay_fraction * schedule.steps, schedule.steps - schedule.warmup_steps)
    return min(1.0, (schedule.steps - step) / max(1.0, decay_steps))


def inverse_sqrt(schedule: Schedule, step: int) -> float:
    # Without a warmup to set the time scale, the rate would halve within four steps.
    peak_step = schedule.warmup_steps
    time_scale = peak_step or max(1, schedule.steps // 20)
    return math.sqrt(time_scale / (time_scale + step - peak_step))


SCHEDULERS: dict[str, Callable[[Schedule, int], float]] = {
    "cosine": cosine,
    "linear": linear,
    "constant": constant,
    "wsd": warmup_stable_decay,
    "inverse-sqrt": inverse_sqrt,
}
