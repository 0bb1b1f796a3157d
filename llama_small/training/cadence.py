"""At which steps a run logs, validates and saves."""

import math
from dataclasses import dataclass
from typing import Self

from llama_small.config.plan import Plan
from llama_small.config.settings import RunSettings

# A validation's cost in training tokens: a third of the exact arithmetic for each of its own, with
# room for its less efficient scoring, and a fixed part for the sample and for saving `best/`.
SCORING_COST, FIXED_TOKENS = 0.45, 12_000
VALIDATIONS_BEFORE_THINNING = 8


@dataclass(frozen=True)
class Cadence:
    last_step: int
    log_every: int
    eval_every: int
    thins_out: bool
    save_every: int | None

    @classmethod
    def of(cls, plan: Plan, settings: RunSettings, validation_tokens: int) -> Self:
        model = plan.architecture
        exact_over_trained = model.training_flops() / model.training_flops(plan.scored_pieces(0))
        cost = SCORING_COST * validation_tokens * exact_over_trained + FIXED_TOKENS
        every = settings.eval_every or 10 * math.ceil(cost / plan.batch_tokens)
        return cls(plan.steps, settings.log_every, every, not settings.eval_every, settings.save_every)

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or step == 1

    def validates(self, step: int) -> bool:
        # The gap doubles whenever the run's age does.
        doublings = (step // (2 * VALIDATIONS_BEFORE_THINNING * self.eval_every)).bit_length()
        gap = self.eval_every << doublings * self.thins_out
        return step > 0 and (step % gap == 0 or step == self.last_step)

    def saves(self, step: int) -> bool:
        return step == self.last_step or bool(self.save_every and step % self.save_every == 0)
