"""Each recipe's first weights. They are drawn whole, on the CPU, so every layout starts alike."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.data.vocabulary import Vocabulary
from llama_small.model.llama import EMBEDDING, HEAD, LAST_GAIN, weight_shapes

LLAMA_DEVIATION = 0.02
EMBEDDING_DEVIATION, EMBEDDING_MEAN, SPELLING_SHARE = 0.5, 0.25, 0.6
TIED_DEVIATION, TIED_MEAN = 0.2, 0.4


def first_weights(plan: Plan, pieces: Vocabulary) -> dict[str, Tensor]:
    generator, shapes = torch.Generator().manual_seed(plan.seed), weight_shapes(plan.architecture)
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            weights[name] = torch.ones(shape)
        elif plan.recipe == "llama":
            weights[name] = torch.empty(shape).normal_(0, LLAMA_DEVIATION, generator=generator)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = torch.zeros(shape)  # Each block starts as the identity.
        elif name not in (EMBEDDING, HEAD):
            weights[name] = torch.empty(shape).normal_(0, (3 * shape[1]) ** -0.5, generator=generator)
    if plan.recipe == "fast":
        vectors = _spelled_vectors(torch.from_numpy(pieces.spelling_groups), plan.architecture.dim, generator)
        log_frequencies = torch.from_numpy(
            np.log(pieces.frequencies) - pieces.frequencies @ np.log(pieces.frequencies)
        )
        tables = _tied_table if plan.architecture.tie_embeddings else _untied_tables
        weights |= tables(vectors, log_frequencies.float())
    return weights


def _untied_tables(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """LLaMA has no bias, so all embeddings share a mean, from which the head reads off the frequencies."""
    normalized_mean = EMBEDDING_MEAN / math.hypot(EMBEDDING_MEAN, EMBEDDING_DEVIATION)
    dim = vectors.size(1)
    head = (log_frequencies / (dim * normalized_mean))[:, None].repeat(1, dim)
    return {EMBEDDING: vectors.mul_(EMBEDDING_DEVIATION).add_(EMBEDDING_MEAN), HEAD: head}


def tied_gain(dim: int) -> float:
    """A table large enough to be an embedding needs a small last gain to serve as the head."""
    return 38 / dim


def _tied_table(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """The last gain alternates in sign, or each piece would predict itself.

    The channels of positive sign carry the shared mean and the frequencies.
    """
    dim, typical_channel = vectors.size(1), 1.25  # of those with the mean, after the last norm
    gain = torch.tensor([1.0, -1.0]).repeat(dim // 2) * tied_gain(dim)
    table = vectors.mul_(TIED_DEVIATION)
    table[:, ::2] += TIED_MEAN + log_frequencies[:, None] / (dim / 2 * typical_channel * tied_gain(dim))
    return {EMBEDDING: table, LAST_GAIN: gain}


def _spelled_vectors(groups: Tensor, dim: int, generator: torch.Generator) -> Tensor:
    """Random vectors of unit variance that are alike for pieces that are spelled alike.

    What the model learns about "walked" then already holds in part for a rare "sauntered".
    """
    pieces, traits = groups.shape
    shared = F.embedding_bag(groups, torch.randn(int(groups.max()) + 1, dim, generator=generator), mode="sum")
    own = torch.randn(pieces, dim, generator=generator)
    return own.mul_(math.sqrt(1 - SPELLING_SHARE)).add_(shared, alpha=math.sqrt(SPELLING_SHARE / traits))
