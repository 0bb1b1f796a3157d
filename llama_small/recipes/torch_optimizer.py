"""Any `torch.optim.Optimizer` in the place of a recipe's, with its state saved as tensors and JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from llama_small.errors import UserError
from llama_small.recipes.optimizers import Optimizer, Tensors

OUTLINE = "outline"  # the state with a number in place of each tensor, as the bytes of its JSON


@dataclass
class TorchOptimizer(Optimizer):
    make: Callable[[list[nn.Parameter], float], torch.optim.Optimizer]

    def __post_init__(self) -> None:
        self._parameters = {name: nn.Parameter(weight) for name, weight in self.weights.items()}
        self._optimizer = self.make(list(self._parameters.values()), self.lr)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise UserError("--optimizer NAME(parameters, lr) must return a torch.optim.Optimizer.")
        groups = self._optimizer.param_groups
        self._peak_lrs = [group["lr"] for group in groups]
        owned = {id(parameter) for group in groups for parameter in group["params"]}
        self.weights = {
            name: self.weights[name] for name in self.weights if id(self._parameters[name]) in owned
        }

    def step(self, gradients: Tensors, step: int, lr_scale: float, failed: Tensor) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = gradients[name]
        for group, peak_lr in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_scale
        if not failed:
            self._optimizer.step()
        for name, weight in self.weights.items():
            parameter = self._parameters[name]
            if parameter.data_ptr() != weight.data_ptr():  # It was given new memory, by `p.data = ...`.
                parameter.data = weight.copy_(parameter.data)
        for gradient in gradients.values():
            gradient.zero_()

    def saved(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        outline = json.dumps(_outlined(self._optimizer.state_dict(), tensors))
        return tensors | {OUTLINE: torch.tensor(list(outline.encode()), dtype=torch.uint8)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        outline = json.loads(bytes(saved[OUTLINE].tolist()))
        self._optimizer.load_state_dict(_rebuilt(outline, saved))


def _outlined(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON has no tuples and no keys but text, so each container is tagged with its kind."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().clone(memory_format=torch.contiguous_format)  # Some share memory.
        return {"tensor": key}
    if isinstance(value, dict):
        return {"dict": [[_outlined(key, tensors), _outlined(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_outlined(item, tensors) for item in value]}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise UserError(
        f"--optimizer: its state holds a {type(value).__name__}, which can't be saved without pickle. "
        "Keep the state to tensors, numbers, text, lists and dicts."
    )


def _rebuilt(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    match outline:
        case {"tensor": key}:
            return tensors[key].clone()
        case {"dict": pairs}:
            return {_rebuilt(key, tensors): _rebuilt(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_rebuilt(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_rebuilt(item, tensors) for item in items)
    return outline
