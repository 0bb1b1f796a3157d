"""Exact scores over every token of a text, a few rows at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from llama_small.data.batches import IGNORED, Batch
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import my_passes
from llama_small.execution.objective import on_device
from llama_small.parallel.layout import Layout


@dataclass(frozen=True)
class Likelihood:
    loss: float
    perplexity: float
    bits_per_byte: float
    accuracy: float

    def __str__(self) -> str:
        return (
            f"loss {self.loss:.4f}, perplexity {self.perplexity:.1f}, "
            f"{self.bits_per_byte:.3f} bits per byte, accuracy {self.accuracy:.1%}"
        )


@dataclass(frozen=True)
class Sums:
    nats: float
    right_guesses: float
    targets: int

    def likelihood(self, text_bytes: int) -> Likelihood:
        loss, bits = self.nats / self.targets, self.nats / math.log(2)
        return Likelihood(
            loss, math.exp(min(loss, 700)), bits / text_bytes, self.right_guesses / self.targets
        )


@torch.no_grad()
def score_batches(
    objective: nn.Module,
    batches: Iterable[Batch],
    pass_tokens: int,
    hardware: Hardware,
    layout: Layout,
    between_passes: Callable[[], None] = lambda: None,
) -> Sums:
    """All ranks call this with the same batches, and get the same sums."""
    sums, targets, was_training = torch.zeros(2, dtype=torch.float64), 0, objective.training
    objective.eval()
    try:
        for batch in batches:
            targets += int((batch.targets != IGNORED).sum())
            for part in my_passes(batch, pass_tokens, layout.data_rank, layout.data_size):
                between_passes()
                sums += layout.world.sum(objective(*on_device(part, hardware))).cpu()
    finally:
        objective.train(was_training)
    return Sums(float(sums[0]), float(sums[1]), targets)
