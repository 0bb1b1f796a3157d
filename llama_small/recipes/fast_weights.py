"""The first weights of the `fast` recipe. They know the corpus's commonest tokens and pairs."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.data.vocabulary import Vocabulary
from llama_small.model.llama import EMBEDDING, HEAD, LAST_GAIN
from llama_small.recipes.bigrams import Bigrams
from llama_small.recipes.induction import InductionCircuit, look_nearby, suits_a_circuit

EMBEDDING_DEVIATION = 0.5
EMBEDDING_MEAN = 0.25
NORMALIZED_MEAN = EMBEDDING_MEAN / math.hypot(EMBEDDING_MEAN, EMBEDDING_DEVIATION)  # after an RMSNorm
TIED_DEVIATION = 0.2
TIED_MEAN = 0.4
# Shares of an embedding's variance: what its token's successors decide, and of the rest, its spelling.
SUCCESSORS_SHARE = 0.85
SPELLING_SHARE = 0.6


def first_weights(shapes: dict[str, torch.Size], plan: Plan, vocabulary: Vocabulary) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(plan.seed)
    weights = {}
    for name, shape in shapes.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = torch.zeros(shape)  # Each block starts as the identity.
        elif name not in (EMBEDDING, HEAD):
            weights[name] = torch.empty(shape).normal_(0, (3 * shape[1]) ** -0.5, generator=generator)

    dim = plan.architecture.dim
    bigrams = Bigrams(vocabulary.pairs, vocabulary.frequencies)
    share = SUCCESSORS_SHARE * bigrams.confidence
    vectors = _spelled_vectors(torch.from_numpy(vocabulary.spelling_groups), dim, generator)
    vectors.mul_((1 - share).sqrt()).addcmul_(bigrams.vectors(dim, generator), share.sqrt())

    log_frequencies = np.log(vocabulary.frequencies)
    centred = torch.from_numpy(log_frequencies - vocabulary.frequencies @ log_frequencies).float()
    if plan.architecture.tie_embeddings:
        return weights | _tied_table(vectors, centred)
    if not suits_a_circuit(plan.architecture, shapes):
        return weights | _untied_tables(vectors, centred, bigrams)

    circuit = InductionCircuit(plan.architecture, generator)
    weights |= _untied_tables(circuit.with_room(vectors), centred, bigrams)
    circuit.build(weights)
    look_nearby(weights, plan.architecture, bias=torch.ones(dim) / (dim * NORMALIZED_MEAN))
    return weights


def _untied_tables(vectors: Tensor, log_frequencies: Tensor, bigrams: Bigrams) -> dict[str, Tensor]:
    """LLaMA has no bias, so all embeddings share a mean, from which the head reads off the frequencies."""
    embedding = vectors.mul_(EMBEDDING_DEVIATION).add_(EMBEDDING_MEAN)
    bias = log_frequencies / (embedding.size(1) * NORMALIZED_MEAN)
    return {EMBEDDING: embedding, HEAD: bigrams.head(embedding).add_(bias[:, None])}


def tied_gain(dim: int) -> float:
    """A table large enough to be an embedding needs a small last gain to serve as the head."""
    return 38 / dim


def _tied_table(vectors: Tensor, log_frequencies: Tensor) -> dict[str, Tensor]:
    """The last gain alternates in sign, or each token would predict itself.

    The channels of positive sign carry the shared mean and the frequencies.
    """
    dim = vectors.size(1)
    typical_channel = 1.25  # of those with the mean, after the last norm
    gain = torch.tensor([1.0, -1.0]).repeat(dim // 2) * tied_gain(dim)
    table = vectors.mul_(TIED_DEVIATION)
    table[:, ::2] += TIED_MEAN + log_frequencies[:, None] / (dim / 2 * typical_channel * tied_gain(dim))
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
