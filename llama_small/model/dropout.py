"""Dropout whose mask is a hash of a key for each row or token, so that no split of a batch can change it."""

import math

import torch
from torch import Tensor


def dropout(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    """`x` is (batch, time, dim). `keys` is int32, (batch,) or (batch, time); None drops nothing."""
    if keys is None or not rate:
        return x
    shape = x.shape[keys.ndim :]
    places = torch.arange(math.prod(shape), dtype=torch.int32, device=x.device).view(shape)
    uniform = _scramble(_scramble(places) ^ keys.view(*keys.shape, *[1] * len(shape))) & 0xFFFFFF
    return torch.where(uniform >= round(rate * 2**24), x / (1 - rate), 0)


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x45D9F3B
    return bits ^ ((bits >> 16) & 0xFFFF)
