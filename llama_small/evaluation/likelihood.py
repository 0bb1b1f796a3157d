"""Exact scores over every token of a text, a few sequences at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from llama_small.data.batches import IGNORED, Batch
from llama_small.data.dataset import Dataset
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import my_micro_batches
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
            f"{self.bits_per_byte:.3f} bits per byte, token accuracy {self.accuracy:.1%}"
        )


@dataclass(frozen=True)
class Sums:
    nats: float
    right_guesses: float
    targets: int

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.nats + other.nats, self.right_guesses + other.right_guesses, self.targets + other.targets
        )

    def likelihood(self, text_bytes: int) -> Likelihood:
        loss = self.nats / self.targets
        perplexity = math.exp(min(loss, 700))
        bits = self.nats / math.log(2)
        return Likelihood(loss, perplexity, bits / text_bytes, self.right_guesses / self.targets)


@dataclass(frozen=True)
class Validation:
    whole: Likelihood
    by_source: dict[str, Likelihood]  # if there are several

    def as_event(self) -> dict[str, float]:
        """As metrics.jsonl has it."""
        event = {f"val_{name}": value for name, value in vars(self.whole).items()}
        for source, scores in self.by_source.items():
            event[f"val_loss/{source}"] = scores.loss
            event[f"val_bits_per_byte/{source}"] = scores.bits_per_byte
        return event

    def __str__(self) -> str:
        sources = [f"{source} {scores.loss:.4f}" for source, scores in self.by_source.items()]
        return f"{self.whole} ({', '.join(sources)})" if sources else str(self.whole)


def validate(
    objective: nn.Module,
    data: Dataset,
    seq_len: int,
    micro_batch_tokens: int,
    hardware: Hardware,
    layout: Layout,
    check: Callable[[], None] = lambda: None,
) -> Validation:
    validation_sets = data.validation_sets
    total = Sums(0, 0, 0)
    by_source = {}
    for validation in validation_sets:
        batches = validation.batches(seq_len, micro_batch_tokens * layout.data_size)
        sums = score_batches(objective, batches, micro_batch_tokens, hardware, layout, check)
        total += sums
        if len(validation_sets) > 1:
            by_source[validation.name] = sums.likelihood(validation.text_bytes)
    return Validation(
        total.likelihood(sum(validation.text_bytes for validation in validation_sets)), by_source
    )


@torch.no_grad()
def score_batches(
    objective: nn.Module,
    batches: Iterable[Batch],
    micro_batch_tokens: int,
    hardware: Hardware,
    layout: Layout,
    check: Callable[[], None] = lambda: None,
) -> Sums:
    """All ranks call this with the same batches, and get the same sums. `check` may raise to stop it."""
    sums = torch.zeros(2, dtype=torch.float64)
    targets = 0
    was_training = objective.training
    objective.eval()
    try:
        for batch in batches:
            targets += int((batch.targets != IGNORED).sum())
            for part in my_micro_batches(batch, micro_batch_tokens, layout.data_rank, layout.data_size):
                check()
                sums += layout.world.sum(objective(part.on_device(hardware))).cpu()
    finally:
        objective.train(was_training)
    return Sums(float(sums[0]), float(sums[1]), targets)
