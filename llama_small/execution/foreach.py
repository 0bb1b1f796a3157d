"""One in-place operation on many tensors, which a GPU does in a few launches."""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor


def each(method: str, tensors: list[Tensor], *arguments: Any) -> None:
    """Call `tensor.method(*arguments)` on each. An argument that is a list has a value for each tensor."""
    if all_at_once := getattr(torch, f"_foreach_{method}", None):
        all_at_once(tensors, *arguments)
        return
    columns = [argument if isinstance(argument, list) else repeat(argument) for argument in arguments]
    for tensor, *values in zip(tensors, *columns, strict=False):
        getattr(tensor, method)(*values)
