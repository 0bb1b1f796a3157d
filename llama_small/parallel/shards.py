"""Between a whole tensor and this rank's part of it, for weights and for optimizer state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm


@dataclass(frozen=True)
class Shards:
    """Tensors are named by the weight that they belong to. By default, nothing is split."""

    split_dims: Mapping[str, int] = field(default_factory=dict)
    whole_shapes: Mapping[str, torch.Size] = field(default_factory=dict)
    group: Any = None  # the ranks that a weight is split over
    ranks: int = 1  # of the whole run

    def whole_shape(self, name: str, part: Tensor) -> torch.Size:
        return self.whole_shapes.get(name, part.shape)

    def part(self, name: str, whole: Tensor) -> Tensor:
        dim = self._dim(name, whole)
        return whole if dim is None else _my_part(whole, dim, self.group)

    def whole(self, name: str, part: Tensor) -> Tensor:
        """All ranks of the group must call this together."""
        dim = self._dim(name, part)
        return part if dim is None else _gathered(part, dim, self.whole_shapes[name][dim], self.group)

    def whole_stack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Tensors of one shape that are split alike, stacked and made whole in one exchange."""
        name = next(iter(parts))
        stack = torch.stack(list(parts.values()))
        dim = self._dim(name, parts[name])
        return stack if dim is None else _gathered(stack, dim + 1, self.whole_shapes[name][dim], self.group)

    def shared_out(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """`function(stack)`, for a stack that all ranks hold. Each computes some of its items."""
        if self.ranks == 1:
            return function(stack)
        everyone = dist.group.WORLD
        return _gathered(function(_my_part(stack, 0, everyone)), 0, len(stack), everyone)

    def norm(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The norm of all the whole tensors together."""
        whole = get_total_norm([part for name, part in parts.items() if name not in self.split_dims])
        if not self.split_dims:
            return whole
        square = get_total_norm([part for name, part in parts.items() if name in self.split_dims]).square()
        dist.all_reduce(square, group=self.group)
        return (square + whole.square()).sqrt()

    def _dim(self, name: str, tensor: Tensor) -> int | None:
        # State that isn't shaped like its weight, such as a number for each row, is whole on every rank.
        is_split = name in self.split_dims and tensor.ndim == len(self.whole_shapes[name])
        return self.split_dims[name] if is_split else None


def _my_part(whole: Tensor, dim: int, group: Any) -> Tensor:
    length = whole.size(dim)
    share = math.ceil(length / group.size())
    start = min(share * group.rank(), length)
    return whole.narrow(dim, start, min(share, length - start))


def _gathered(part: Tensor, dim: int, length: int, group: Any) -> Tensor:
    # The last ranks' parts can be short, and a gather needs equal ones.
    padded = part.new_zeros(*part.shape[:dim], math.ceil(length / group.size()), *part.shape[dim + 1 :])
    padded.narrow(dim, 0, part.size(dim)).copy_(part)
    parts = [torch.empty_like(padded) for _ in range(group.size())]
    dist.all_gather(parts, padded, group=group)
    return torch.cat(parts, dim).narrow(dim, 0, length)
