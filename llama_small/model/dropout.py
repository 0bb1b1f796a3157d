"""Dropout whose mask is a hash of a key for each sequence or token, so no split of a batch changes it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    def __init__(self, rate: float = 0.0) -> None:
        super().__init__()
        self.rate = rate
        self.keys: Tensor | None = None  # int32, (batch,) or (batch, time); None drops nothing

    def forward(self, x: Tensor) -> Tensor:
        """`x` is (batch, time, dim)."""
        if self.keys is None:
            return x
        shape = x.shape[self.keys.ndim :]
        places = torch.arange(math.prod(shape), dtype=torch.int32, device=x.device).view(shape)
        keys = self.keys.view(*self.keys.shape, *[1] * len(shape))
        uniform = _scramble(_scramble(places) ^ keys) & 0xFFFFFF
        return torch.where(uniform >= round(self.rate * 2**24), x / (1 - self.rate), 0)


def set_keys(dropouts: Sequence[Dropout], keys: Tensor | None) -> None:
    """Give each place in the model its own masks for the next micro-batch."""
    for place, dropout in enumerate(dropouts, 1):
        dropout.keys = None if keys is None else keys ^ (place * 0x9E3779B1 & 0x7FFFFFFF)


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x45D9F3B
    return bits ^ ((bits >> 16) & 0xFFFF)
