"""The default recipe: Muon, first weights that know the corpus, and settings that follow the run's size.

It trains a plain LLaMA too. Only the route differs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.config.plan import Plan
from llama_small.recipes.fast_weights import first_weights as first_weights
from llama_small.recipes.fast_weights import tied_gain
from llama_small.recipes.optimizers import AdamW, Muon, Optimizer, RowAdam, Trained

# The run at which the recipe was tuned. The exponents that scale it lead to published runs of 1e10 tokens.
TUNED_DIM = 256
TUNED_TOKENS = 3_000_000
TUNED_BATCH_TOKENS = 2048
TUNED_LR = 3e-3
TUNED_TABLE_LR = 0.045  # the embedding's, which needn't fall on longer runs
BATCH_SIZE = 16

# Learning rates as multiples of --lr, at the tuned width. The tables' are scaled by --table-lr-ratio too.
MUON_LR = 12.0
EMBEDDING_LR = 10.0
GAIN_LR = 5.0
HEAD_LR = 0.65
TIED_LR = 4.0
GROUP_SHARE = 0.5  # of a table's

# A shorter run wouldn't earn back the time to compile a second length.
FEWEST_STEPS_TO_START_SHORT = 500
SHORTEST_TO_START_SHORT = 128
SMALLEST_EXTENDING_FACTOR = 1 / 3


def defaults(
    architecture: Architecture, tokens: int, corpus_tokens: int, batch_size: int | None = None
) -> dict[str, Any]:
    growth = max(1.0, tokens / TUNED_TOKENS)
    sequences = TUNED_BATCH_TOKENS * growth**0.57 / architecture.seq_len
    batch_size = batch_size or 2 ** max(0, round(math.log2(sequences)))
    steps = max(1.0, tokens / (batch_size * architecture.seq_len))
    lr = _rounded(TUNED_LR * (TUNED_DIM / architecture.dim) ** 0.7 * growth**-0.24)
    scaled_lr = lr * _wider(architecture)
    momentum = 1 - _rounded(0.15 * max(1.0, steps / 350) ** -0.4)

    # Decay makes the weights forget within a share of the run, or within 1.5 epochs if they could memorize.
    epochs = tokens / corpus_tokens
    capacity = min(1.2, math.sqrt(architecture.parameters / corpus_tokens / 2.5))
    overfitting = capacity * min(2.0, math.log(max(1.0, epochs / 2), 6))
    decay_per_run = MUON_LR * scaled_lr * steps
    weight_decay = min(0.15, growth**0.2 / 0.6 / decay_per_run)
    if overfitting:
        weight_decay = max(weight_decay, min(1.5, capacity * epochs / 1.5 / decay_per_run))

    is_long = steps >= FEWEST_STEPS_TO_START_SHORT and architecture.seq_len >= SHORTEST_TO_START_SHORT
    return {
        "optimizer": "muon",
        "scheduler": "wsd",
        "warmup": "3%",
        "lr": lr,
        "table_lr_ratio": _rounded(TUNED_TABLE_LR / (EMBEDDING_LR * scaled_lr)),
        "decay_fraction": 0.7,
        "weight_decay": _rounded(weight_decay),
        "head_decay": 1.0 if overfitting else 0.0,
        "dropout": round(0.1 * overfitting, 2),
        "input_noise": round(0.12 * overfitting, 2),
        "short_start": 0.4 if is_long and not overfitting else 0.0,
        "beta1": round(momentum, 4),
        "beta2": round(max(0.95, momentum), 4),
        "clip": 0.0,
        "loss": "sampled",
        "batch_size": batch_size,
    }


def extending_rates(usual: dict[str, Any], new_share: float) -> dict[str, float]:
    """For --extend, with `new_share` of the steps still to come.

    At their usual rate, the blocks would lose what the first run's decay gave them. The tables keep theirs.
    """
    factor = max(SMALLEST_EXTENDING_FACTOR, new_share)
    return {
        "lr": _rounded(usual["lr"] * factor),
        "table_lr_ratio": _rounded(usual["table_lr_ratio"] / factor),
    }


def optimizers(trained: Trained, plan: Plan) -> list[Optimizer]:
    architecture = plan.architecture
    lr = plan.lr * _wider(architecture)
    table_lr = lr * plan.table_lr_ratio
    head_decay = plan.head_decay * MUON_LR * lr * plan.weight_decay
    groups = torch.from_numpy(trained.vocabulary.ending_groups)
    rest = dict(trained.weights)

    def take(prefix: str, shape: tuple[int, ...] | None = None) -> dict[str, Tensor]:
        """The weights of a module, which a variant may have wrapped: those of this shape, or matrices."""
        names = [name for name in rest if name.startswith(prefix)]
        fitting = [
            name for name in names if trained.shape(name) == shape or (not shape and rest[name].ndim == 2)
        ]
        return {name: rest.pop(name) for name in fitting}

    def row_adam(table: dict[str, Tensor], lr: float, decay: float) -> Optimizer:
        return RowAdam(table, lr, plan.beta2, trained.shards, groups, GROUP_SHARE * lr, decay)

    table_shape = (architecture.vocab_size, architecture.dim)
    embedding = take("embed_tokens.", table_shape)
    chosen: list[Optimizer] = [
        Muon(take("layers."), MUON_LR * lr, plan.beta1, plan.weight_decay, trained.dtype, trained.shards)
    ]
    if architecture.tie_embeddings:
        # The last gain stands between the table's two uses, and moves in proportion to its size.
        last_gain_lr = GAIN_LR * lr * tied_gain(architecture.dim)
        chosen.append(AdamW(take("norm.", (architecture.dim,)), last_gain_lr, plan.beta1, plan.beta2, 0.0))
        chosen.append(row_adam(embedding, TIED_LR * table_lr, head_decay))
    else:
        chosen.append(row_adam(embedding, EMBEDDING_LR * table_lr, decay=0.0))
        head_lr = HEAD_LR * table_lr * TUNED_DIM / architecture.dim  # as its fan-in asks
        chosen.append(row_adam(take("lm_head.", table_shape), head_lr, head_decay))
    return [*chosen, AdamW(rest, GAIN_LR * lr, plan.beta1, plan.beta2, weight_decay=0.0)]


def _wider(architecture: Architecture) -> float:
    """--lr is on AdamW's scale, which falls with the root of the width. This undoes that."""
    return math.sqrt(architecture.dim / TUNED_DIM)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
