"""The recipe of the LLaMA paper: AdamW on small random weights. Trained weights go on with it too."""

from typing import Any

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.config.plan import Plan
from llama_small.data.vocabulary import Vocabulary
from llama_small.recipes.optimizers import AdamW, Optimizer, Trained

DEVIATION = 0.02
BATCH_SIZE = 128
DEFAULTS: dict[str, Any] = {
    "optimizer": "adamw",
    "scheduler": "cosine",
    "warmup": "5%",
    "lr": 1e-3,
    "table_lr_ratio": 1.0,
    "decay_fraction": 0.2,
    "weight_decay": 0.1,
    "head_decay": 0.0,
    "dropout": 0.0,
    "input_noise": 0.0,
    "short_start": 0.0,
    "beta1": 0.9,
    "beta2": 0.95,
    "clip": 1.0,
    "loss": "exact",
    "batch_size": BATCH_SIZE,
}


def defaults(
    architecture: Architecture, tokens: int, corpus_tokens: int, batch_size: int | None = None
) -> dict[str, Any]:
    return DEFAULTS


def continuing_defaults(architecture: Architecture, has_examples: bool, has_lora: bool) -> dict[str, Any]:
    """For trained weights. A step of AdamW changes a layer's output in proportion to its width."""
    lr = (0.3 if has_lora else 0.06) / architecture.dim
    return DEFAULTS | {
        "scheduler": "linear",
        "warmup": "3%",
        "lr": float(f"{lr:.1g}"),
        "weight_decay": 0.0,
        "beta2": 0.99,
        "batch_size": 16 if has_examples else max(1, 4096 // architecture.seq_len),
    }


def first_weights(shapes: dict[str, torch.Size], plan: Plan, vocabulary: Vocabulary) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(plan.seed)
    return {
        name: torch.empty(shape).normal_(0, DEVIATION, generator=generator) for name, shape in shapes.items()
    }


def optimizers(trained: Trained, plan: Plan) -> list[Optimizer]:
    matrices = {name: weight for name, weight in trained.weights.items() if weight.ndim >= 2}
    gains = {name: weight for name, weight in trained.weights.items() if weight.ndim < 2}
    return [
        AdamW(matrices, plan.lr, plan.beta1, plan.beta2, plan.weight_decay),
        AdamW(gains, plan.lr, plan.beta1, plan.beta2, weight_decay=0.0),
    ]
