"""AdamW, Muon and a row-wise Adam, over plain tensors that may be this rank's part of a weight.

A step leaves the gradients at zero. When `failed` is 1, it leaves the weights as they were; that
is decided on the device, so that the host never waits for a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from llama_small.data.vocabulary import Vocabulary
from llama_small.execution.foreach import each, is_worth_merging, merged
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
LARGEST_STACK = 1 << 23  # entries that a rank orthogonalizes at once


class Trained(NamedTuple):
    """What a recipe makes its optimizers for."""

    weights: Tensors  # this rank's part of each
    shards: Shards
    vocabulary: Vocabulary
    dtype: torch.dtype  # of the matrix products

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shards.whole_shape(name, self.weights[name])


@dataclass
class Optimizer:
    weights: Tensors
    lr: float
    # For each kind of state, a tensor for each weight.
    state: dict[str, dict[str, Tensor]] = field(init=False, default_factory=dict)

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        raise NotImplementedError

    def saved(self) -> dict[str, Tensor]:
        """This rank's part of the state, by keys of the form WEIGHT.KIND."""
        return {f"{name}.{kind}": part for kind, parts in self.state.items() for name, part in parts.items()}

    def restore(self, saved: Tensors) -> None:
        """A kind of state that an earlier release didn't keep starts anew."""
        for key, part in self.saved().items():
            if key in saved:
                part.copy_(saved[key])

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
        if failed.is_mps and failed:  # The kernel for MPS can't skip a step by itself.
            each("zero_", mine)
            return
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
        each("zero_", mine)


@dataclass
class RowAdam(Optimizer):
    """Adam for tables with a row for each token, with one variance for each row and no momentum.

    With `groups` (tokens, traits), each group of rows also moves as one, by its summed gradient. A
    rare token then learns from every token that is spelled like it. Group 0 stands for none.
    """

    beta2: float
    shards: Shards
    groups: Tensor | None = None
    group_lr: float = 0.0
    decay: float = 0.0  # the share of a table that a step at the peak learning rate takes away

    def __post_init__(self) -> None:
        self.state = {"variance": {}, "group_variance": {}}
        for name, weight in self.weights.items():
            self.state["variance"][name] = weight.new_zeros(self.shards.whole_shape(name, weight)[0])
            if self.groups is not None:
                self.state["group_variance"][name] = weight.new_zeros(int(self.groups.max()) + 1)
                self.groups = self.groups.to(weight.device)
                self._all_members = _members(self.groups, len(self.state["group_variance"][name]))

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        scale = -lr_scale * (1 - failed)
        for name, weight in self.weights.items():
            if self.decay:
                weight.mul_(1 + scale * self.decay)
            gradient = self.shards.whole(name, gradients[name])
            if self.shards.split_dims:
                update = torch.zeros_like(gradient)
                self._add_update(update, name, gradient, step, scale)
                weight.add_(self.shards.part(name, update))
            else:
                self._add_update(weight, name, gradient, step, scale)
            gradients[name].zero_()

    def _add_update(self, table: Tensor, name: str, gradient: Tensor, step: int, scale: Tensor) -> None:
        squares = _mean_squares(gradient)
        factors = self._factors(squares, self.state["variance"][name], step) * (scale * self.lr)
        # A row without a gradient doesn't move. On a GPU, finding such rows would make the host wait.
        rows = (squares > 0).nonzero()[:, 0] if table.is_cpu else None
        gradient = _finite_(gradient if rows is None else gradient.index_select(0, rows))
        if self.groups is not None:
            variance = self.state["group_variance"][name]
            members, starts = (
                self._all_members if rows is None else _members(self.groups[rows], len(variance))
            )
            sums = F.embedding_bag(members, gradient, starts, mode="sum")
            group_factors = self._factors(_mean_squares(sums), variance, step) * (scale * self.group_lr)
            group_updates = _finite_(sums.mul_(group_factors))
            # A CPU takes a few rows at a time, which stay in its cache.
            size = CACHED_ENTRIES // table.size(1) if table.is_cpu else len(table)
            for some_rows, their_groups in zip(table.split(size), self.groups.split(size), strict=True):
                some_rows.add_(F.embedding_bag(their_groups, group_updates, mode="sum"))
        if rows is None:
            table.addcmul_(gradient, factors)
        else:
            table.index_add_(0, rows, gradient.mul_(factors[rows]))

    def _factors(self, squares: Tensor, variance: Tensor, step: int) -> Tensor:
        """Adam's factor for each row."""
        variance.lerp_(squares, 1 - self.beta2)
        unbiased = variance / (1 - self.beta2 ** (step + 1))
        return _finite_((unbiased + 1e-24).rsqrt_())[:, None]


@dataclass
class Muon(Optimizer):
    """Nesterov momentum, orthogonalized. `dtype` is that of the matrix products."""

    momentum: float
    weight_decay: float
    dtype: torch.dtype
    shards: Shards

    def __post_init__(self) -> None:
        self.state = {"momentum": self._zeros()}
        alike = defaultdict(list)
        for name, weight in self.weights.items():
            alike[self.shards.whole_shape(name, weight), self.shards.split_dims.get(name)].append(name)
        self._stacks = []
        for (shape, _), names in alike.items():
            size = self.shards.ranks * max(1, LARGEST_STACK // shape.numel())
            self._stacks += [names[start : start + size] for start in range(0, len(names), size)]
        merges = self.shards.ranks == 1 and is_worth_merging(
            self._orthogonalized, list(self.weights.values())
        )
        self._map: Callable[..., Iterable[Tensor]] = merged if merges else map

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        lr = self.lr * lr_scale * (1 - failed)
        mine = [gradients[name] for name in self.weights]
        momenta = list(self.state["momentum"].values())
        each("lerp_", momenta, mine, 1 - self.momentum)
        each("lerp_", mine, momenta, self.momentum)
        each("mul_", list(self.weights.values()), 1 - lr * self.weight_decay)
        # Orthogonalizing a shard would be another algorithm, so the ranks share out whole matrices.
        stacks = (
            self.shards.whole_stack({name: gradients[name] for name in names}) for names in self._stacks
        )
        for names, updates in zip(self._stacks, self._map(self._orthogonalized, stacks), strict=True):
            updates *= lr * math.sqrt(max(1, updates.size(1) / updates.size(2)))
            each("sub_", [self.weights[name] for name in names], list(map(self.shards.part, names, updates)))
        each("zero_", mine)

    def _orthogonalized(self, stack: Tensor) -> Tensor:
        return _finite_(self.shards.shared_out(partial(orthogonalize, dtype=self.dtype), stack).float())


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


def _mean_squares(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient, dim=1).square_() / gradient.size(1)


def _members(groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows of each group in turn, and where each group's begin. Group 0 gets none."""
    # Sorted, not scattered: every rank must add in the same order, or their weights would drift apart.
    ascending, order = groups.flatten().sort(stable=True)
    is_member = ascending > 0
    starts = torch.searchsorted(ascending[is_member], torch.arange(count, device=groups.device))
    return order[is_member] // groups.size(1), starts


def _finite_(update: Tensor) -> Tensor:
    """A failed step has a learning rate of zero, but zero times NaN would still be NaN."""
    return update.nan_to_num_(0, 0, 0)
