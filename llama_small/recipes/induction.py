"""First weights for attention: heads that look at the last few tokens, and a circuit that copies.

An induction circuit continues "A B ... A" with "B". Gradients find one late, since none of its three parts
helps without the others. So it is built in, and training is free to change it:

1. A head of the first layer copies a sketch of each token to the position after it.
2. A head of the second layer attends to the positions whose predecessor has the present token's sketch.
3. It passes on the sketch of the token there, and the LM head raises the tokens with that sketch.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.model.llama import EMBEDDING, HEAD, rope_frequencies

# The logits of a perfect match.
NEARBY_LOGIT = 8.0
PREDECESSOR_LOGIT = 30.0
INDUCTION_LOGIT = 12.0
COPY_LOGIT = 3.0
# A head that is given a part keeps this share of its random weights.
KEPT_SHARE = 0.3
WRITTEN_DEVIATION = 0.5  # of what the circuit adds to the residual stream, as of an embedding
SMALLEST_DIM = 64
SMALLEST_HEAD_DIM = 16


def suits_a_circuit(architecture: Architecture, shapes: dict[str, torch.Size]) -> bool:
    """It takes two layers with the usual matrices, which an edited model may lack, and room in them."""
    rows = {"q": architecture.heads, "k": architecture.kv_heads, "v": architecture.kv_heads}
    usual = {name: (heads * architecture.head_dim, architecture.dim) for name, heads in rows.items()}
    usual["o"] = usual["q"][::-1]
    has_matrices = all(
        shapes.get(_name(layer, name)) == shape
        for layer in range(max(2, architecture.layers))
        for name, shape in usual.items()
    )
    return has_matrices and architecture.dim >= SMALLEST_DIM and architecture.head_dim >= SMALLEST_HEAD_DIM


def look_nearby(weights: dict[str, Tensor], architecture: Architecture, bias: Tensor) -> None:
    """Head i attends to the token i + 1 places back. `bias` reads 1 off any normalized embedding."""
    for layer in range(architecture.layers):
        queries, keys, _ = _heads(weights, architecture, layer)
        for key in keys:
            key.addr_(_rotated(architecture, 0, NEARBY_LOGIT), bias)
        for head, query in enumerate(queries):
            if (layer, head) == (1, 0):  # It goes by content.
                continue
            sharpness = PREDECESSOR_LOGIT / NEARBY_LOGIT if (layer, head) == (0, 0) else 1
            query.addr_(_rotated(architecture, -1 - head, NEARBY_LOGIT), bias, alpha=sharpness)


class InductionCircuit:
    def __init__(self, architecture: Architecture, generator: torch.Generator) -> None:
        """Each of its three subspaces is (rank, dim), and at right angles to the embeddings' shared mean."""
        self._architecture = architecture
        self._rank = 2 * min(architecture.head_dim // 4, architecture.dim // 12)
        directions = torch.randn(architecture.dim, 1 + 3 * self._rank, generator=generator)
        directions[:, 0] = 1
        basis = torch.linalg.qr(directions).Q.T[1:]
        self._sketch, self._predecessor, self._copied = basis.view(3, self._rank, architecture.dim)

    def with_room(self, vectors: Tensor) -> Tensor:
        """Token vectors of unit variance, with nothing where the circuit writes or where the mean is read."""
        written = torch.cat([self._predecessor, self._copied])
        vectors = vectors - vectors @ written.T @ written
        return F.layer_norm(vectors, vectors.shape[1:])

    def build(self, weights: dict[str, Tensor]) -> None:
        rank = self._rank
        for layer, target in enumerate([self._predecessor, self._copied]):
            _, _, values = _heads(weights, self._architecture, layer)
            values[0, :rank] = self._sketch
            weights[_name(layer, "o")][:, :rank] = WRITTEN_DEVIATION * target.T

        # RoPE hardly turns the last channels of each half of a head, so they can compare contents.
        queries, keys, _ = _heads(weights, self._architecture, layer=1)
        scale = math.sqrt(INDUCTION_LOGIT * math.sqrt(self._architecture.head_dim) / rank)
        for matrix, source in [(queries[0], self._sketch), (keys[0], self._predecessor)]:
            matrix *= KEPT_SHARE
            matrix.unflatten(0, (2, -1))[:, -rank // 2 :] = scale * source.unflatten(0, (2, -1))

        sketches = F.rms_norm(weights[EMBEDDING] @ self._sketch.T, (rank,))
        weights[HEAD].addmm_(sketches, self._copied, alpha=COPY_LOGIT / rank)


def _name(layer: int, projection: str) -> str:
    return f"layers.{layer}.self_attn.{projection}_proj.weight"


def _heads(weights: dict[str, Tensor], architecture: Architecture, layer: int) -> list[Tensor]:
    """Views of a layer's queries, keys and values, each (heads, head_dim, dim)."""
    matrices = [weights[_name(layer, name)] for name in "qkv"]
    return [matrix.unflatten(0, (-1, architecture.head_dim)) for matrix in matrices]


def _rotated(architecture: Architecture, positions: int, logit: float) -> Tensor:
    """A vector in RoPE's faster channels, turned by some positions. Two that end up alike give `logit`."""
    frequencies = rope_frequencies(architecture)
    is_fast = torch.arange(len(frequencies)) < len(frequencies) / 2
    angles = positions * frequencies
    length = math.sqrt(logit * math.sqrt(architecture.head_dim) / int(is_fast.sum()))
    return length * torch.cat([angles.cos() * is_fast, angles.sin() * is_fast])
