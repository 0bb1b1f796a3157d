"""Each recipe's first weights. They are drawn whole, on the CPU, so every layout starts alike."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.model.transformer import EMBEDDING, HEAD, weight_shapes
from llama_small.tokenizer.pieces import SPACE, Tokenizer

LLAMA_DEVIATION = 0.02
EMBEDDING_DEVIATION, EMBEDDING_MEAN, SPELLING_SHARE = 0.5, 0.25, 0.6


def first_weights(plan: Plan, tokenizer: Tokenizer, piece_frequencies: np.ndarray) -> dict[str, Tensor]:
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
        vectors = _spelled_vectors(tokenizer, plan.architecture.dim, generator)
        log_frequencies = torch.from_numpy(
            np.log(piece_frequencies) - piece_frequencies @ np.log(piece_frequencies)
        )
        weights |= _untied_tables(vectors, log_frequencies.float())
    return weights


def _untied_tables(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """LLaMA has no bias, so all embeddings share a mean, from which the head reads off the frequencies."""
    normalized_mean = EMBEDDING_MEAN / math.hypot(EMBEDDING_MEAN, EMBEDDING_DEVIATION)
    dim = vectors.size(1)
    head = (log_frequencies / (dim * normalized_mean))[:, None].repeat(1, dim)
    return {EMBEDDING: vectors.mul_(EMBEDDING_DEVIATION).add_(EMBEDDING_MEAN), HEAD: head}


def _spelled_vectors(tokenizer: Tokenizer, dim: int, generator: torch.Generator) -> Tensor:
    """Random vectors of unit variance that are alike for pieces that are spelled alike.

    What the model learns about "walked" then already holds in part for a rare "sauntered".
    """
    numbers: dict[object, int] = {}
    traits = [
        [numbers.setdefault(trait, len(numbers)) for trait in enumerate(_traits(tokenizer.piece(piece)))]
        for piece in range(tokenizer.vocab_size)
    ]
    shared = F.embedding_bag(
        torch.tensor(traits), torch.randn(len(numbers), dim, generator=generator), mode="sum"
    )
    own = torch.randn(tokenizer.vocab_size, dim, generator=generator)
    return own.mul_(math.sqrt(1 - SPELLING_SHARE)).add_(
        shared, alpha=math.sqrt(SPELLING_SHARE / len(traits[0]))
    )


def _traits(piece: str) -> tuple[object, ...]:
    word = piece.strip(SPACE)
    form = (piece.startswith(SPACE), word[:1].isupper(), word.isalpha(), len(piece) > 4)
    return piece[-1:], piece[-2:], piece[-3:], word.lower()[:5], form
