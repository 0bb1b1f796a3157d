"""How long a plan takes on this machine, from a few real steps."""

import dataclasses
import statistics
import time
from typing import NamedTuple

import torch

from llama_small.config.architecture import Architecture
from llama_small.data.dataset import validation_tokens
from llama_small.execution.hardware import Hardware
from llama_small.model.building import fill, unset_shapes
from llama_small.model.llama import Llama
from llama_small.parallel.layout import Layout
from llama_small.training.cadence import Cadence, validation_cost
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Trainer

WARMING_STEPS = 2  # They compile, and fill the allocator's pools.
FEWEST_TIMED_STEPS = 3
TIMED_SECONDS = 2.0
CPU_PROBE_TOKENS = 1024
GPU_PROBE_TOKENS = 16_384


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
        float(
            trainer.train_step(batches(step + number), lr_scale=0.0).loss
        )  # Reading it waits for the device.
        return layout.world.largest(round((time.perf_counter() - began) * 1e6)) / 1e6

    for number in range(WARMING_STEPS):
        timed_step(number)
    seconds: list[float] = []
    while len(seconds) < FEWEST_TIMED_STEPS or sum(seconds) < TIMED_SECONDS:
        seconds.append(timed_step(WARMING_STEPS + len(seconds)))
    return Pace(statistics.fmean(seconds), flops_per_token(plan, step))


def block_flops_per_second(architecture: Architecture, hardware: Hardware) -> float:
    """One block's forward and backward pass, uncompiled: a quick guess at a shape's speed."""
    shape = dataclasses.replace(architecture, layers=1, vocab_size=1)
    model = Llama(shape)
    fill(model, {name: torch.full(size, 0.01) for name, size in unset_shapes(model).items()})
    model.to(hardware.device)
    sequences = max(
        1, (CPU_PROBE_TOKENS if hardware.device.type == "cpu" else GPU_PROBE_TOKENS) // shape.seq_len
    )
    tokens = torch.zeros(sequences, shape.seq_len, dtype=torch.int64, device=hardware.device)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        with hardware.autocast():
            model(tokens).sum().backward()
        float(model.norm.weight.sum().detach())  # Reading it waits for the device.
        seconds.append(time.perf_counter() - began)
    return tokens.numel() * shape.training_flops() / min(seconds)
