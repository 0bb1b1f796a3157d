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
    def defaults(self, architecture: Architecture, tokens: int, corpus_tokens: int) -> dict[str, Any]:
        """For a run that trains on `tokens`."""

    def batch_tokens_for(self, steps: int, seq_len: int) -> float:
        """The batch that it would choose for a run that then has this many steps."""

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
