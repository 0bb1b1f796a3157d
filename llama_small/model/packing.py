"""Attention for examples that lie end to end in one row, without padding."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from llama_small.model.layers import QUERY_BLOCK, attend_causally

# Plain bf16 products beat the library's CPU kernel, but a backward pass has to keep their scores.
LONGEST_PLAIN, LONGEST_WITH_GRADIENTS = 4096, 1024


class PackedAttention:
    """Each example attends to itself alone. A mask would cost the square of the whole row."""

    lengths: Sequence[int] = ()

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        examples = zip(*(part.split_with_sizes(self.lengths, dim=2) for part in (q, k, v)), strict=True)
        outputs = [output for example in examples for output in _attended(*example)]
        return torch.cat(outputs).flatten(1, 2)[None].transpose(1, 2)


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
    """In stretches of (time, KV head, query in its group, head_dim)."""
    _, kv_heads, length, head_dim = k.shape
    is_too_long = length > (LONGEST_WITH_GRADIENTS if q.requires_grad else LONGEST_PLAIN)
    if is_too_long or not (q.is_cpu and q.dtype == torch.bfloat16):
        yield attend_causally(q, k, v).squeeze(0).transpose(0, 1).unflatten(1, (kv_heads, -1))
        return
    group, keys, values = q.size(1) // kv_heads, k.squeeze(0).contiguous(), v.squeeze(0).contiguous()
    queries = q.view(kv_heads, group, length, head_dim).transpose(1, 2).flatten(1, 2)
    # Blocks of queries skip most of the masked half.
    for start, block in zip(
        range(0, length, QUERY_BLOCK), queries.split(QUERY_BLOCK * group, 1), strict=True
    ):
        end = min(length, start + QUERY_BLOCK)
        mask = _future(start, group)[: block.size(1), :end]
        scores = torch.baddbmm(mask, block, keys[:, :end].mT, alpha=head_dim**-0.5)
        yield (scores.softmax(-1) @ values[:, :end]).unflatten(1, (-1, group)).transpose(0, 1)


@lru_cache
def _future(start: int, group: int) -> Tensor:
    mask = torch.full((QUERY_BLOCK, start + QUERY_BLOCK), -torch.inf, dtype=torch.bfloat16)
    return mask.triu(start + 1).repeat_interleave(group, dim=0)
