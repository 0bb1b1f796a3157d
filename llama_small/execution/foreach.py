"""The same work on many tensors, in few launches: for a small model they are all that a GPU waits for."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.model.probes import agree

OnStack = Callable[[Tensor], Tensor]  # from (matrices, rows, columns) to the same shape
MOST_MERGED_ENTRIES = 1 << 23


def each(method: str, tensors: list[Tensor], *arguments: Any) -> None:
    """Call `tensor.method(*arguments)` on each. An argument that is a list has a value for each tensor."""
    if all_at_once := getattr(torch, f"_foreach_{method}", None):
        all_at_once(tensors, *arguments)
        return
    columns = [argument if isinstance(argument, list) else repeat(argument) for argument in arguments]
    for tensor, *values in zip(tensors, *columns, strict=False):
        getattr(tensor, method)(*values)


def is_worth_merging(function: OnStack, matrices: Sequence[Tensor]) -> bool:
    """Whether `merged` is quicker than `map` for these, and gives what `function`, as written, does."""
    if not matrices or matrices[0].is_cpu:
        return False
    rows, columns = _common_shape(matrices)
    if len(matrices) * rows * columns > MOST_MERGED_ENTRIES:
        return False
    generator = torch.Generator().manual_seed(0)
    probes = [torch.randn(1, *shape, generator=generator) for shape in [(24, 6), (4, 16), (8, 32)]]
    probes = [probe.to(matrices[0].device) for probe in probes]
    return all(
        agree(together.float().flatten(), alone.float().flatten(), tolerance=0.1)
        for together, alone in zip(merged(function, probes), map(function, probes), strict=True)
    )


def merged(function: OnStack, stacks: Iterable[Tensor]) -> list[Tensor]:
    """`function` of each stack, in one call. Matrices are laid on their long side and padded with zeros."""
    stacks = list(stacks)
    rows, columns = _common_shape(stacks)
    wide = [stack.mT if stack.size(1) > stack.size(2) else stack for stack in stacks]
    padded = [F.pad(stack, (0, columns - stack.size(2), 0, rows - stack.size(1))) for stack in wide]
    outputs = function(torch.cat(padded)).split([len(stack) for stack in stacks])
    results = []
    for stack, output in zip(stacks, outputs, strict=True):
        upright = output.mT if stack.size(1) > stack.size(2) else output
        results.append(upright[:, : stack.size(1), : stack.size(2)].contiguous())
    return results


def _common_shape(matrices: Sequence[Tensor]) -> tuple[int, int]:
    return max(min(one.shape[-2:]) for one in matrices), max(max(one.shape[-2:]) for one in matrices)
