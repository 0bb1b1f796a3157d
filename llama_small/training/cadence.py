"""At which steps a run logs, validates and saves."""

import math
from dataclasses import dataclass
from typing import Self

from llama_small.config.plan import Plan
from llama_small.config.settings import Settings
from llama_small.training.sampled_softmax import candidate_count

# A validation's cost in training tokens: a third of the exact arithmetic for each of its own, with
# room for its less efficient scoring, and a fixed part for the sample and for saving `best/`.
SCORING_COST = 0.45
FIXED_TOKENS = 12_000
VALIDATIONS_BEFORE_THINNING = 8


@dataclass(frozen=True)
class Cadence:
    """Intervals are in steps. One given in epochs need not be whole."""

    first_step: int
    last_step: int
    log_every: float
    eval_every: float
    thins_out: bool
    save_every: float | None
    snapshot_every: int | str | None
    validates_first: bool  # Trained weights have a loss worth comparing with.

    @classmethod
    def of(cls, plan: Plan, settings: Settings, epoch_tokens: int, validation_tokens: int) -> Self:
        seq_len = plan.architecture.seq_len
        run = settings.run
        epoch_sequences = (
            epoch_tokens / plan.example_tokens if plan.example_tokens else (epoch_tokens - 1) // seq_len
        )

        def in_steps(interval: int | str) -> float:
            if isinstance(interval, int):
                return interval
            return max(1.0, float(interval.removesuffix("epochs")) * epoch_sequences / plan.batch_size)

        return cls(
            first_step=plan.first_step,
            last_step=plan.steps,
            log_every=in_steps(run.log_every),
            eval_every=in_steps(run.eval_every or 10 * validation_cost(plan, validation_tokens)),
            thins_out=not run.eval_every,
            save_every=in_steps(run.save_every) if run.save_every else None,
            snapshot_every=run.snapshots,
            validates_first=bool(settings.base or plan.first_step),
        )

    def logs(self, step: int) -> bool:
        return _is_due(step, self.log_every) or step == self.first_step + 1

    def validates(self, step: int) -> bool:
        if step == self.first_step:
            return self.validates_first
        interval = self.eval_every
        if self.thins_out:  # The interval doubles whenever the run's age does.
            interval *= 2 ** int(step // (2 * VALIDATIONS_BEFORE_THINNING * interval)).bit_length()
        return step == self.last_step or _is_due(step, interval)

    def validation_count(self) -> int:
        multiples = range(1, int(self.last_step / self.eval_every) + 1)
        steps = {math.ceil(round(multiple * self.eval_every, 9)) for multiple in multiples}
        steps |= {self.first_step, self.last_step}
        return sum(self.validates(step) for step in steps if step >= self.first_step)

    def snapshots(self, step: int) -> bool:
        if not self.snapshot_every:
            return False
        if step in (self.first_step, self.last_step):
            return True
        return (
            step % self.snapshot_every == 0 if isinstance(self.snapshot_every, int) else step.bit_count() == 1
        )

    def saves(self, step: int) -> bool:
        return step == self.last_step or bool(self.save_every and _is_due(step, self.save_every))


def validation_cost(plan: Plan, validation_tokens: int) -> int:
    """In training steps."""
    model = plan.architecture
    exact_over_trained = model.training_flops() / model.training_flops(candidate_count(plan, 0))
    return math.ceil(
        (SCORING_COST * validation_tokens * exact_over_trained + FIXED_TOKENS) / plan.batch_tokens
    )


def _is_due(step: int, interval: float) -> bool:
    """Whether this step completes another interval."""
    return int(round(step / interval, 9)) > int(round((step - 1) / interval, 9))
