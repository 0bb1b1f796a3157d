"""A recipe is one module: its defaults for the flags, its first weights, and its optimizers."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from llama_small.config.architecture import Architecture
from llama_small.config.plan import Plan
from llama_small.data.vocabulary import Vocabulary
from llama_small.recipes import fast, llama
from llama_small.recipes.optimizers import Optimizer, Trained


class Recipe(Protocol):
    BATCH_SIZE: int  # where the length is given in steps, and so can't decide the batch

    def defaults(
        self, architecture: Architecture, tokens: int, corpus_tokens: int, batch_size: int | None = None
    ) -> dict[str, Any]:
        """For a run that trains on `tokens`, at `batch_size` if that is decided already."""

    def first_weights(
        self, shapes: dict[str, torch.Size], plan: Plan, vocabulary: Vocabulary
    ) -> dict[str, torch.Tensor]:
        """At least those of `shapes`. They are drawn whole, on the CPU, so every layout starts alike."""


# The flags' choices are listed in config/settings.py, which must not import torch.
RECIPES: dict[str, Recipe] = {"fast": fast, "llama": llama}
OPTIMIZERS: dict[str, Callable[[Trained, Plan], list[Optimizer]]] = {
    "muon": fast.optimizers,
    "adamw": llama.optimizers,
}
