"""At which steps a run logs, validates and saves."""

import math
from dataclasses import dataclass
from typing import Self

from llama_small.config.plan import Plan
from llama_small.config.settings import Settings

# A validation's cost in training tokens: a third of the exact arithmetic for each of its own, with
# room for its less efficient scoring, and a fixed part for the sample and for saving `best/`.
SCORING_COST, FIXED_TOKENS = 0.45, 12_000
VALIDATIONS_BEFORE_THINNING = 8


@dataclass(frozen=True)
class Cadence:
    """Gaps are in steps. One given in epochs need not be whole."""

    last_step: int
    log_every: float
    eval_every: float
    thins_out: bool
    save_every: float | None
    validates_first: bool  # Trained weights have a loss worth comparing with.

    @classmethod
    def of(cls, plan: Plan, settings: Settings, epoch_tokens: int, validation_tokens: int) -> Self:
        seq_len, run = plan.architecture.seq_len, settings.run
        epoch_rows = (
            epoch_tokens / plan.example_tokens if plan.example_tokens else (epoch_tokens - 1) // seq_len
        )

        def in_steps(gap: int | str) -> float:
            if isinstance(gap, int):
                return gap
            return max(1.0, float(gap.removesuffix("epochs")) * epoch_rows / plan.batch_size)

        return cls(
            last_step=plan.steps,
            log_every=in_steps(run.log_every),
            eval_every=in_steps(run.eval_every or 10 * validation_cost(plan, validation_tokens)),
            thins_out=not run.eval_every,
            save_every=in_steps(run.save_every) if run.save_every else None,
            validates_first=bool(settings.base),
        )

    def logs(self, step: int) -> bool:
        return _is_due(step, self.log_every) or step == 1

    def validates(self, step: int) -> bool:
        if step == 0:
            return self.validates_first
        # The gap doubles whenever the run's age does.
        doublings = int(step // (2 * VALIDATIONS_BEFORE_THINNING * self.eval_every)).bit_length()
        return step == self.last_step or _is_due(step, self.eval_every * 2 ** (doublings * self.thins_out))

    def saves(self, step: int) -> bool:
        return step == self.last_step or bool(self.save_every and _is_due(step, self.save_every))


def validation_cost(plan: Plan, validation_tokens: int) -> int:
    """In training steps."""
    model = plan.architecture
    exact_over_trained = model.training_flops() / model.training_flops(plan.scored_pieces(0))
    return math.ceil(
        (SCORING_COST * validation_tokens * exact_over_trained + FIXED_TOKENS) / plan.batch_tokens
    )


def _is_due(step: int, gap: float) -> bool:
    """Whether this step completes another gap."""
    return int(round(step / gap, 9)) > int(round((step - 1) / gap, 9))
