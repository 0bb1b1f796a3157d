"""Causal attention. This is its definition, and the rest of the package follows an edit to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llama_small.model.attention_kernels import scaled_dot_product_attention

# Queries, keys and values to attention's output, all (batch, heads, time, head_dim).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """There may be fewer KV heads than query heads. The call takes torch's options, such as `scale`."""
    return scaled_dot_product_attention(q, k, v, is_causal=True)


class Packing(NamedTuple):
    """Examples that lie end to end in one sequence."""

    lengths: tuple[int, ...]
    positions: Tensor  # of each token in its example
    bounds: Tensor  # where each example starts, and where the last one ends

    @staticmethod
    def of(lengths: Sequence[int], to_device: Callable[[np.ndarray], Tensor] = torch.from_numpy) -> "Packing":
        positions = np.concatenate([np.arange(length) for length in lengths])[None]
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        return Packing(tuple(lengths), to_device(positions), to_device(bounds))


class PackedAttention:
    """Each example attends to itself. A mask would cost the square of their total length."""

    def expect(self, packing: Packing) -> None:
        self.packing = packing

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        examples = (part.split_with_sizes(self.packing.lengths, dim=2) for part in (q, k, v))
        return torch.cat(list(map(attend_causally, *examples)), dim=2)
