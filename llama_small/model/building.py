"""Giving a model its values, and applying a researcher's variant to it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from llama_small.config.architecture import Architecture
from llama_small.errors import UserError
from llama_small.model.llama import Llama


class Variant(NamedTuple):
    change: Callable[[Llama], object]  # in place
    seed: int  # of the values that its new modules draw

    def apply(self, model: Llama) -> None:
        with seeded(self.seed):
            result = self.change(model)
            # Our own layers, such as another Block, come without values.
            fill(model, {name: _as_torch_draws(shape) for name, shape in unset_shapes(model).items()})
        if isinstance(result, nn.Module) and result is not model:
            raise UserError("a variant must change the model in place, and this one returns another model.")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torch's own draws on the CPU follow `seed` in the block, and go on as they were after it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def model_with(
    architecture: Architecture, weights: Mapping[str, Tensor], variant: Variant | None = None
) -> Llama:
    """A model that uses `weights` where they are, without a copy. They include the variant's."""
    device = next(iter(weights.values())).device
    with seeded(0):
        model = Llama(architecture)
    if variant:
        # A variant may read the weights that it replaces, so the plain model needs some values.
        fill(model, {name: torch.zeros(shape) for name, shape in unset_shapes(model).items()})
        variant.apply(model)
        model.to(device)
    _check_fit(model, weights)
    fill(model, weights)
    return model.to(device)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and lasting buffers. One that several modules share is listed once."""
    lasting = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in lasting}
    return dict(model.named_parameters()) | buffers


def unset_shapes(model: Llama) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters() if weight.is_meta}


def fill(model: Llama, weights: Mapping[str, Tensor]) -> None:
    own = weights_of(model)
    for name, weight in weights.items():
        # Either way the object stays, since other modules may share it.
        if own[name].device == weight.device:
            own[name].data = weight.detach()
        else:
            torch.utils.swap_tensors(own[name], _like(own[name], weight.detach()))


class MisfitError(UserError):
    """The weights are not those of the model. The caller says whose they are."""


def _check_fit(model: Llama, weights: Mapping[str, Tensor]) -> None:
    shapes = {name: weight.shape for name, weight in weights_of(model).items()}
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights:
            raise MisfitError(f"lacks the weight {name}")
        if weights[name].shape != shapes.get(name):
            shape = list(weights[name].shape)
            raise MisfitError(f"has a weight {name} of shape {shape}, which the model doesn't call for")


def _like(original: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, original.requires_grad) if isinstance(original, nn.Parameter) else value


def _as_torch_draws(shape: torch.Size) -> Tensor:
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound)
