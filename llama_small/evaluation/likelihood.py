"""Exact scores over every token of a text, a few rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llama_small.data.batches import Batch, rows_at
from llama_small.data.store import TokenStore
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


def measure_likelihood(
    score: Callable[[Batch], Tensor], text: TokenStore, seq_len: int, rows_at_once: int, layout: Layout
) -> Likelihood:
    """`score` gives a batch's summed loss and its number of right guesses."""
    targets = len(text.tokens) - 1
    rows = -(-targets // seq_len)
    sums = torch.zeros(2, dtype=torch.float64)
    # Every rank makes the same number of equal passes. Rows past the end are padding.
    for start in range(0, rows, rows_at_once * layout.data_size):
        mine = start + layout.data_rank * rows_at_once + np.arange(rows_at_once)
        sums += layout.world.sum(score(rows_at(text.tokens, mine, seq_len))).cpu()
    nats, right = sums.tolist()
    loss = nats / targets
    return Likelihood(loss, math.exp(min(loss, 700)), nats / math.log(2) / text.text_bytes, right / targets)
