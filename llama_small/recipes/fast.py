"""The default recipe: Muon, first weights that know the corpus, and settings that follow the run's size.

It trains a plain LLaMA too. Only the route differs.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.config.plan import Plan
from llama_small.data.vocabulary import Vocabulary
from llama_small.model.llama import EMBEDDING, HEAD, LAST_GAIN
from llama_small.recipes.optimizers import AdamW, Muon, Optimizer, RowAdam, Trained

# The run at which the recipe was tuned. Others are scaled from it.
TUNED_DIM = 256
TUNED_TOKENS = 700_000
TUNED_BATCH_TOKENS = 2048
TUNED_LR = 3e-3
SMALL_CORPUS_TOKENS = 300_000

# Learning rates as multiples of --lr, at the tuned width.
MUON_LR = 12.0
EMBEDDING_LR = 10.0
GAIN_LR = 8.0
HEAD_LR = 0.65
TIED_LR = 4.0
GROUP_SHARE = 0.5  # of the head's

EMBEDDING_DEVIATION = 0.5
EMBEDDING_MEAN = 0.25
SPELLING_SHARE = 0.6  # of an embedding's variance
TIED_DEVIATION = 0.2
TIED_MEAN = 0.4


def defaults(architecture: Architecture, tokens: int, corpus_tokens: int) -> dict[str, Any]:
    growth = max(1.0, tokens / TUNED_TOKENS)
    sequences = TUNED_BATCH_TOKENS * math.sqrt(growth) / architecture.seq_len
    lr = TUNED_LR * math.sqrt(TUNED_DIM / architecture.dim) * growth**-0.15
    # Muon memorizes a small corpus within a few epochs, unless decay makes it forget within one.
    repeats = max(0.0, tokens / corpus_tokens - 1) * min(1.0, math.sqrt(SMALL_CORPUS_TOKENS / corpus_tokens))
    return {
        "optimizer": "muon",
        "scheduler": "wsd",
        "warmup": "3%",
        "lr": float(f"{lr:.2g}"),
        "decay_fraction": 0.7,
        "weight_decay": round(min(0.15 + 0.2 * repeats, 1.5), 2),
        "beta1": 0.85,
        "beta2": 0.95,
        "clip": 0.0,
        "loss": "sampled",
        "batch_size": 2 ** max(0, round(math.log2(sequences))),
    }


def batch_tokens_for(steps: int, seq_len: int) -> float:
    return TUNED_BATCH_TOKENS * max(1.0, steps * TUNED_BATCH_TOKENS / TUNED_TOKENS)


def first_weights(shapes: dict[str, torch.Size], plan: Plan, vocabulary: Vocabulary) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(plan.seed)
    weights = {}
    for name, shape in shapes.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = torch.zeros(shape)  # Each block starts as the identity.
        elif name not in (EMBEDDING, HEAD):
            weights[name] = torch.empty(shape).normal_(0, (3 * shape[1]) ** -0.5, generator=generator)

    vectors = _spelled_vectors(torch.from_numpy(vocabulary.spelling_groups), plan.architecture.dim, generator)
    log_frequencies = np.log(vocabulary.frequencies)
    centred = torch.from_numpy(log_frequencies - vocabulary.frequencies @ log_frequencies).float()
    tables = _tied_table if plan.architecture.tie_embeddings else _untied_tables
    return weights | tables(vectors, centred)


def optimizers(trained: Trained, plan: Plan) -> list[Optimizer]:
    architecture = plan.architecture
    # The default --lr falls with the root of the width. So the head's rate falls with the width, as
    # its fan-in asks, and the others stay as they are.
    wider = math.sqrt(architecture.dim / TUNED_DIM)
    lr = plan.lr * wider
    rest = dict(trained.weights)

    def take(prefix: str, shape: tuple[int, ...] | None = None) -> dict[str, Tensor]:
        """The weights of a module, which a variant may have wrapped: those of this shape, or matrices."""
        names = [name for name in rest if name.startswith(prefix)]
        fitting = [
            name for name in names if trained.shape(name) == shape or (not shape and rest[name].ndim == 2)
        ]
        return {name: rest.pop(name) for name in fitting}

    def head_optimizer(table: dict[str, Tensor], head_lr: float) -> Optimizer:
        groups = torch.from_numpy(trained.vocabulary.ending_groups)
        return RowAdam(table, head_lr, plan.beta2, trained.shards, groups, GROUP_SHARE * head_lr)

    table_shape = (architecture.vocab_size, architecture.dim)
    embedding = take("embed_tokens.", table_shape)
    chosen: list[Optimizer] = [
        Muon(take("layers."), MUON_LR * lr, plan.beta1, plan.weight_decay, trained.dtype, trained.shards)
    ]
    if architecture.tie_embeddings:
        # The last gain stands between the table's two uses, and moves in proportion to its size.
        last_gain_lr = GAIN_LR * lr * _tied_gain(architecture.dim)
        chosen.append(AdamW(take("norm.", (architecture.dim,)), last_gain_lr, plan.beta1, plan.beta2, 0.0))
        chosen.append(head_optimizer(embedding, TIED_LR * lr))
    else:
        chosen.append(RowAdam(embedding, EMBEDDING_LR * lr, plan.beta2, trained.shards))
        chosen.append(head_optimizer(take("lm_head.", table_shape), HEAD_LR * plan.lr / wider))
    return [*chosen, AdamW(rest, GAIN_LR * lr, plan.beta1, plan.beta2, weight_decay=0.0)]


def _untied_tables(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """LLaMA has no bias, so all embeddings share a mean, from which the head reads off the frequencies."""
    dim = vectors.size(1)
    normalized_mean = EMBEDDING_MEAN / math.hypot(EMBEDDING_MEAN, EMBEDDING_DEVIATION)
    head = (log_frequencies / (dim * normalized_mean))[:, None].repeat(1, dim)
    return {EMBEDDING: vectors.mul_(EMBEDDING_DEVIATION).add_(EMBEDDING_MEAN), HEAD: head}


def _tied_gain(dim: int) -> float:
    """A table large enough to be an embedding needs a small last gain to serve as the head."""
    return 38 / dim


def _tied_table(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """The last gain alternates in sign, or each token would predict itself.

    The channels of positive sign carry the shared mean and the frequencies.
    """
    dim = vectors.size(1)
    typical_channel = 1.25  # of those with the mean, after the last norm
    gain = torch.tensor([1.0, -1.0]).repeat(dim // 2) * _tied_gain(dim)
    table = vectors.mul_(TIED_DEVIATION)
    table[:, ::2] += TIED_MEAN + log_frequencies[:, None] / (dim / 2 * typical_channel * _tied_gain(dim))
    return {EMBEDDING: table, LAST_GAIN: gain}


def _spelled_vectors(groups: Tensor, dim: int, generator: torch.Generator) -> Tensor:
    """Random vectors of unit variance that are alike for tokens that are spelled alike.

    What the model learns about "walked" then already holds in part for a rare "sauntered".
    """
    tokens, traits = groups.shape
    of_each_group = torch.randn(int(groups.max()) + 1, dim, generator=generator)
    shared = F.embedding_bag(groups, of_each_group, mode="sum")
    own = torch.randn(tokens, dim, generator=generator)
    return own.mul_(math.sqrt(1 - SPELLING_SHARE)).add_(shared, alpha=math.sqrt(SPELLING_SHARE / traits))
