"""How long a plan takes on this machine, from a few real steps."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.data.batches import Batch
from llama_small.data.dataset import validation_tokens
from llama_small.execution.hardware import Hardware
from llama_small.model.building import fill, unset_shapes
from llama_small.model.llama import Llama
from llama_small.parallel.layout import Layout
from llama_small.training.cadence import Cadence, validation_cost
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Trainer

TIMED_PLACES = (0.5, 0.1, 0.9, 0.3, 0.7)  # shares of the run
TIMED_SECONDS = 2.0
# A large model's step can take an hour on a CPU. Beyond this many micro-batches, one stands for all.
MOST_TIMED_MICRO_BATCHES = 4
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
    micro_batches = plan.batch_size / (micro_batch_size * layout.data_size)

    def seconds_of(work: Callable[[], Tensor]) -> float:
        began = time.perf_counter()
        float(work())  # Reading it waits for the device.
        return layout.world.largest(round((time.perf_counter() - began) * 1e6)) / 1e6

    def step_seconds(step: int) -> float:
        trainer.step = step
        if micro_batches <= MOST_TIMED_MICRO_BATCHES:
            return seconds_of(lambda: trainer.train_step(batches(step), lr_scale=0.0).loss)
        part = _first_sequences(batches(step), share=1 / micro_batches)
        one_more = seconds_of(lambda: trainer.accumulate_gradients(part)[0])
        with_update = seconds_of(lambda: trainer.train_step(part, lr_scale=0.0).loss)
        return with_update + (micro_batches - 1) * one_more

    # A run's phases differ in their sequences and their softmax, and each is compiled when it first comes.
    steps = [plan.first_step + int(share * (plan.steps - plan.first_step)) for share in TIMED_PLACES]
    one_of_each_phase = {flops_per_token(plan, step): step for step in steps}
    for step in one_of_each_phase.values():
        step_seconds(step)

    seconds: list[float] = []
    flops: list[float] = []
    for step in itertools.cycle(steps):
        seconds.append(step_seconds(step))
        flops.append(flops_per_token(plan, step))
        if sum(seconds) >= TIMED_SECONDS:
            break
    return Pace(statistics.fmean(seconds), statistics.fmean(flops))


def _first_sequences(batch: Batch, share: float) -> Batch:
    count = max(1, round(share * len(batch.inputs)))
    lengths = None if batch.lengths is None else batch.lengths[:count]
    return Batch(batch.inputs[:count], batch.targets[:count], lengths)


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
