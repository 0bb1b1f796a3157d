"""Sequences laid end to end with their common beginnings stored once, so that those are computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Attention costs the square of a tree's size. Only a long common beginning pays for a larger tree.
TREE_TOKENS = 128
LARGEST_TREE_TOKENS = 2048


class Window(NamedTuple):
    """What the model sees at once, and the tokens that should follow each of the last inputs."""

    inputs: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass
class Tree:
    """Tokens in depth-first order. A token's position in its sequence is its depth in the tree."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # For each window, the index of the token that comes before each of its targets.
    predictors: dict[Window, list[int]] = field(default_factory=dict)
    last_path: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def has_branches(self) -> bool:
        return len(self.last_path) < len(self)

    def add(self, window: Window, shared: int) -> None:
        """Its first `shared` inputs are those of the window that was added last."""
        new = window.inputs[shared:]
        self.last_path[shared:] = range(len(self), len(self) + len(new))
        self.tokens += new
        self.positions += range(shared, len(window.inputs))
        self.predictors[window] = self.last_path[-len(window.targets) :]


def prefix_trees(windows: Iterable[Window], may_share: bool) -> list[Tree]:
    """Unless they `may_share`, each distinct window is a tree of its own."""
    trees: list[Tree] = []
    previous: tuple[int, ...] = ()
    for window in sorted(set(windows)):
        shared = common_length(previous, window.inputs)
        room = min(max(TREE_TOKENS, 4 * shared), LARGEST_TREE_TOKENS)
        if not (may_share and trees and len(trees[-1]) + len(window.inputs) - shared <= room):
            trees.append(Tree())
            shared = 0
        trees[-1].add(window, shared)
        previous = window.inputs
    return trees


def batches_of(trees: list[Tree], tokens: int, may_pad: bool) -> Iterator[list[Tree]]:
    """Trees of like size together. The largest come first, so that a lack of memory shows at once."""
    batch: list[Tree] = []
    for tree in sorted(trees, key=len, reverse=True):
        if batch:
            is_full = (len(batch) + 1) * len(batch[0]) > tokens
            smallest = len(batch[0]) // 2 if may_pad else len(batch[0])
            if is_full or len(tree) < smallest:
                yield batch
                batch = []
        batch.append(tree)
    if batch:
        yield batch


def ancestor_mask(positions: Tensor) -> Tensor:
    """(batch, time) to (batch, 1, query, key): whether the key is the query, or before it in its sequence."""
    index = torch.arange(positions.size(1), device=positions.device)
    # A token's branch ends at the first later token that is no deeper than it.
    ends_branch = (index[:, None] > index) & (positions[:, :, None] <= positions[:, None, :])
    has_ended = ends_branch.cumsum(dim=1, dtype=torch.int32) > 0
    return ((index[:, None] >= index) & ~has_ended)[:, None]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))
