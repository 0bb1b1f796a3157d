"""How long a plan takes on this machine, from a few real steps."""

import statistics
import time
from typing import NamedTuple

from llama_small.data.dataset import validation_tokens
from llama_small.execution.hardware import Hardware
from llama_small.parallel.layout import Layout
from llama_small.training.cadence import Cadence, validation_cost
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Trainer

WARMING_STEPS = 2  # They compile, and fill the allocator's pools.
FEWEST_TIMED_STEPS = 3
TIMED_SECONDS = 2.0


class Pace(NamedTuple):
    step_seconds: float
    flops_per_token: float  # of the steps that were timed

    def run_seconds(self, experiment: Experiment) -> float:
        """For a plan with the same model and batch, of any length. Its validations count too."""
        plan = experiment.plan
        data = experiment.data
        cadence = Cadence.of(plan, experiment.settings, data.size.tokens, validation_tokens(data))
        steps = range(plan.first_step, plan.steps)
        sample = steps[:: max(1, len(steps) // 100)]
        work = statistics.fmean(flops_per_token(plan, step) for step in sample) / self.flops_per_token
        validating = cadence.validation_count() * validation_cost(plan, validation_tokens(data))
        return self.step_seconds * (len(steps) * work + validating)


def measure_pace(experiment: Experiment, hardware: Hardware, layout: Layout, micro_batch_size: int) -> Pace:
    """All ranks call this together, and get the same pace. The run then reuses what it compiled."""
    plan = experiment.plan
    trainer = Trainer(experiment, hardware, layout, micro_batch_size)
    batches = experiment.data.batches(plan)
    step = trainer.step = (plan.first_step + plan.steps) // 2

    def timed_step(number: int) -> float:
        began = time.perf_counter()
        trainer.step = step
        float(trainer.train_step(batches(number), lr_scale=0.0).loss)  # Reading it waits for the device.
        return layout.world.largest(round((time.perf_counter() - began) * 1e6)) / 1e6

    for number in range(WARMING_STEPS):
        timed_step(number)
    seconds: list[float] = []
    while len(seconds) < FEWEST_TIMED_STEPS or sum(seconds) < TIMED_SECONDS:
        seconds.append(timed_step(WARMING_STEPS + len(seconds)))
    return Pace(statistics.fmean(seconds), flops_per_token(plan, step))
