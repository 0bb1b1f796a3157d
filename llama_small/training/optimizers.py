"""AdamW, Muon and a row-wise Adam, over plain tensors that may be this rank's part of a weight.

A step leaves the gradients at zero. When `failed` is 1, it leaves the weights as they were; that
is decided on the device, so that the host never waits for a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from llama_small.parallel.shards import Shards

Tensors = Mapping[str, Tensor]
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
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
    """Adam for the embedding and the head, with one variance for each row and no momentum.

    A row without a gradient then doesn't move, so a CPU touches only the pieces that a step used.
    """

    beta2: float
    shards: Shards

    def __post_init__(self) -> None:
        self.state = {
            "variance": {name: weight.new_zeros(len(weight)) for name, weight in self.weights.items()}
        }

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        for name, weight in self.weights.items():
            gradient, variance = gradients[name], self.state["variance"][name]
            squares = self.shards.row_mean_squares(name, gradient)
            variance.lerp_(squares, 1 - self.beta2)
            deviation = (variance / (1 - self.beta2 ** (step + 1))).sqrt_().add_(1e-12)[:, None]
            rate = -self.lr * lr_scale * (1 - failed)
            if weight.is_cpu and 2 * len(rows := squares.nonzero()[:, 0]) < len(weight):
                update = gradient.index_select(0, rows).div_(deviation[rows])
                weight.index_add_(0, rows, _finite_(update).mul_(rate))
                gradient.index_fill_(0, rows, 0)
            else:
                weight.addcmul_(_finite_(gradient.div_(deviation)), rate)
                gradient.zero_()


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


def _finite_(update: Tensor) -> Tensor:
    """A failed step has a rate of zero, but zero times NaN would still be NaN."""
    return update.nan_to_num_(0, 0, 0)
