"""A model arranged for use, not training."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.model.transformer import Llama


def for_inference(
    architecture: Architecture, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
) -> Llama:
    model = Llama.from_weights(architecture, {name: w.to(device, dtype) for name, w in weights.items()})
    return model.requires_grad_(False)
