"""Between a whole tensor and this rank's part of it, for weights and for optimizer state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Shards:
    """Tensors are named by the weight that they belong to. By default, nothing is split."""

    split_dims: Mapping[str, int] = field(default_factory=dict)
    whole_shapes: Mapping[str, torch.Size] = field(default_factory=dict)
    group: Any = None

    def whole_shape(self, name: str, part: Tensor) -> torch.Size:
        return self.whole_shapes.get(name, part.shape)

    def part(self, name: str, whole: Tensor) -> Tensor:
        if (dim := self._dim(name, whole)) is None:
            return whole
        share = self._share(name, dim)
        start = min(share * self.group.rank(), whole.size(dim))
        return whole.narrow(dim, start, min(share, whole.size(dim) - start))

    def whole(self, name: str, part: Tensor) -> Tensor:
        """All ranks of the group must call this together."""
        if (dim := self._dim(name, part)) is None:
            return part
        # The last ranks' parts can be short, and a gather needs equal ones.
        padded = part.new_zeros(*part.shape[:dim], self._share(name, dim), *part.shape[dim + 1 :])
        padded.narrow(dim, 0, part.size(dim)).copy_(part)
        parts = [torch.empty_like(padded) for _ in range(self.group.size())]
        dist.all_gather(parts, padded, group=self.group)
        return torch.cat(parts, dim).narrow(dim, 0, self.whole_shapes[name][dim])

    def norm(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The norm of all the whole tensors together."""
        squares = torch.stack(torch._foreach_norm(list(parts.values()))).square_()
        if self.split_dims:
            copies = [1.0 if name in self.split_dims else self.group.size() for name in parts]
            squares = torch.stack(torch._foreach_div(squares.unbind(), copies))
            dist.all_reduce(squares, group=self.group)
        return squares.sum().sqrt()

    def _dim(self, name: str, tensor: Tensor) -> int | None:
        # State that isn't shaped like its weight, such as a number for each row, is whole on every rank.
        is_split = name in self.split_dims and tensor.ndim == len(self.whole_shapes[name])
        return self.split_dims[name] if is_split else None

    def _share(self, name: str, dim: int) -> int:
        return int(-(-self.whole_shapes[name][dim] // self.group.size()))
