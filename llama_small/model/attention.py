"""Causal attention. This is its definition, and the rest of the package follows an edit to it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llama_small.model.attention_kernels import scaled_dot_product_attention

# Queries, keys and values to attention's output, all (batch, heads, time, head_dim).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """There may be fewer KV heads than query heads. The call takes torch's options, such as `scale`."""
    return scaled_dot_product_attention(q, k, v, is_causal=True)


class PackedAttention:
    """Examples lie end to end, and each attends to itself. A mask would cost the square of their total."""

    lengths: Sequence[int] = ()

    def expect(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        examples = (part.split_with_sizes(self.lengths, dim=2) for part in (q, k, v))
        return torch.cat(list(map(attend_causally, *examples)), dim=2)
