"""Attention for examples that lie end to end in one row, without padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llama_small.model.layers import attend_causally


class PackedAttention:
    """Each example attends to itself alone. A mask would cost the square of the whole row."""

    lengths: Sequence[int] = ()

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        examples = zip(*(part.split_with_sizes(self.lengths, dim=2) for part in (q, k, v)), strict=True)
        return torch.cat([attend_causally(*example).transpose(1, 2) for example in examples], 1).transpose(
            1, 2
        )
