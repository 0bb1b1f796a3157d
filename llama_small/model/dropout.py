"""Dropout whose mask is a hash of a key for each row, so that no split of a batch can change it."""

import torch
from torch import Tensor


def dropout(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    """`x` is (batch, time, dim) and `keys` is (batch,) int32. Without keys, nothing is dropped."""
    if keys is None:
        return x
    places = torch.arange(x[0].numel(), dtype=torch.int32, device=x.device).view(x.shape[1:])
    uniform = _scramble(_scramble(places) ^ keys[:, None, None]) & 0xFFFFFF
    return torch.where(uniform >= round(rate * 2**24), x / (1 - rate), 0)


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x45D9F3B
    return bits ^ ((bits >> 16) & 0xFFFF)
