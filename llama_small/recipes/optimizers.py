"""AdamW, Muon and a row-wise Adam, over plain tensors that may be this rank's part of a weight.

A step leaves the gradients at zero. When `failed` is 1, it leaves the weights as they were; that
is decided on the device, so that the host never waits for a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from llama_small.parallel.shards import Shards

Tensors = Mapping[str, Tensor]
# Each odd polynomial is the closest to 1 over the values that the one before it leaves, as in Polar
# Express (Amsel et al., 2025). Four take singular values from [0.002, 1.02] to [0.65, 1.35].
NEWTON_SCHULZ = [
    (7.4919, -20.2515, 14.0222),
    (4.1367, -3.4090, 0.7196),
    (3.8895, -3.1297, 0.6559),
    (2.8234, -2.0725, 0.4493),
]
CACHED_ENTRIES = 1 << 19
LARGEST_STACK = 1 << 23  # entries orthogonalized at once


@dataclass
class Optimizer:
    weights: Tensors
    lr: float
    # For each kind of state, a tensor for each weight.
    state: dict[str, dict[str, Tensor]] = field(init=False)

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        raise NotImplementedError

    def _zeros(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(weight) for name, weight in self.weights.items()}


@dataclass
class AdamW(Optimizer):
    beta1: float
    beta2: float
    weight_decay: float

    def __post_init__(self) -> None:
        self.state = {"momentum": self._zeros(), "variance": self._zeros()}

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        mine = [gradients[name] for name in self.weights]
        adamw(
            list(self.weights.values()),
            mine,
            list(self.state["momentum"].values()),
            list(self.state["variance"].values()),
            max_exp_avg_sqs=[],
            state_steps=list(failed.new_full((len(mine),), step).unbind()),
            fused=True,
            found_inf=None if failed.is_mps else failed,
            amsgrad=False,
            beta1=self.beta1,
            beta2=self.beta2,
            lr=self.lr * lr_scale,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        torch._foreach_zero_(mine)


@dataclass
class RowAdam(Optimizer):
    """Adam for one table of pieces, with one variance for each row and no momentum.

    With `groups` (pieces, traits), each group of rows also moves as one, by its summed gradient. A
    rare piece then learns from every piece that is spelled like it. Group 0 stands for none.
    """

    beta2: float
    shards: Shards
    groups: Tensor | None = None
    group_lr: float = 0.0

    def __post_init__(self) -> None:
        ((name, weight),) = self.weights.items()
        self._rows = torch.arange(self.shards.whole_shapes.get(name, weight.shape)[0], device=weight.device)
        self.state = {"variance": {name: weight.new_zeros(len(self._rows))}}
        if self.groups is not None:
            self.state["group_variance"] = {name: weight.new_zeros(int(self.groups.max()) + 1)}
            self.groups = self.groups.to(weight.device)

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        ((name, weight),) = self.weights.items()
        whole, rate = self.shards.whole(name, gradients[name]), -lr_scale * (1 - failed)
        scales, is_used = self._scales(whole, self.state["variance"][name], step)
        # A row without a gradient doesn't move. On a GPU, finding such rows would make the host wait.
        rows = is_used.nonzero()[:, 0] if whole.is_cpu else self._rows
        gradient = _finite_(whole.index_select(0, rows))
        moved = torch.zeros_like(whole) if self.shards.split_dims else weight
        if self.groups is not None:
            sums = _group_sums(gradient, self.groups[rows], len(self.state["group_variance"][name]))
            group_scales, _ = self._scales(sums, self.state["group_variance"][name], step)
            steps = _finite_(sums.mul_(group_scales * (rate * self.group_lr)))
            # A CPU takes a few rows at a time, which stay in its cache.
            size = CACHED_ENTRIES // moved.size(1) if moved.is_cpu else len(moved)
            for some_rows, their_groups in zip(moved.split(size), self.groups.split(size), strict=True):
                some_rows.add_(F.embedding_bag(their_groups, steps, mode="sum"))
        moved.index_add_(0, rows, gradient.mul_(scales[rows] * (rate * self.lr)))
        if moved is not weight:
            weight.add_(self.shards.part(name, moved))
        gradients[name].zero_()

    def _scales(self, gradient: Tensor, variance: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Adam's factor for each row, and whether the row has a gradient."""
        squares = torch.linalg.vector_norm(gradient, dim=1).square_() / gradient.size(1)
        variance.lerp_(squares, 1 - self.beta2)
        return _finite_((variance / (1 - self.beta2 ** (step + 1)) + 1e-24).rsqrt_())[:, None], squares > 0


@dataclass
class Muon(Optimizer):
    """Nesterov momentum, orthogonalized. `dtype` is that of the matrix products."""

    momentum: float
    weight_decay: float
    dtype: torch.dtype
    shards: Shards

    def __post_init__(self) -> None:
        self.state = {"momentum": self._zeros()}
        by_shape = defaultdict(list)
        for name, weight in self.weights.items():
            by_shape[self.shards.whole_shapes.get(name, weight.shape)].append(name)
        self._stacks = [
            names[start : start + size]
            for shape, names in by_shape.items()
            for size in [max(1, LARGEST_STACK // shape.numel())]
            for start in range(0, len(names), size)
        ]

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        rate = self.lr * lr_scale * (1 - failed)
        for names in self._stacks:
            weights, mine = [self.weights[name] for name in names], [gradients[name] for name in names]
            momenta = [self.state["momentum"][name] for name in names]
            torch._foreach_lerp_(momenta, mine, 1 - self.momentum)
            torch._foreach_lerp_(mine, momenta, self.momentum)
            # Orthogonalizing a shard would be another algorithm.
            stack = torch.stack([self.shards.whole(name, gradients[name]) for name in names])
            updates = _finite_(orthogonalize(stack, self.dtype).float())
            updates *= rate * math.sqrt(max(1, stack.size(1) / stack.size(2)))
            torch._foreach_mul_(weights, 1 - rate * self.weight_decay)
            torch._foreach_sub_(
                weights, [self.shards.part(n, u) for n, u in zip(names, updates, strict=True)]
            )
            torch._foreach_zero_(mine)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move each matrix's singular values close to 1, by Newton-Schulz iterations."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices.div_(norms + 1e-20).to(dtype)
    is_tall = x.size(1) > x.size(2)
    for a, b, c in NEWTON_SCHULZ:
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ polynomial if is_tall else polynomial @ x
    return x


def _group_sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    # Sorted, not scattered: every rank must add in the same order, or their weights would drift apart.
    ascending, order = groups.flatten().sort(stable=True)
    starts = torch.searchsorted(ascending, torch.arange(count, device=rows.device))
    sums = F.embedding_bag(order // groups.size(1), rows, starts, mode="sum")
    sums[0].zero_()
    return sums


def _finite_(update: Tensor) -> Tensor:
    """A failed step has a rate of zero, but zero times NaN would still be NaN."""
    return update.nan_to_num_(0, 0, 0)
