"""The layers of a LLaMA block. Attribute names are those of a Hugging Face checkpoint."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import Architecture

# Queries, keys and values to attention's output, all (batch, heads, time, head_dim).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Up to this length, compiled matrix products beat the library's CPU attention kernel.
LONGEST_PLAIN_ATTENTION, QUERY_BLOCK = 512, 128


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


def rope_frequencies(architecture: Architecture) -> Tensor:
    exponents = torch.arange(0, architecture.head_dim, 2, device="cpu") / architecture.head_dim
    frequencies: Tensor = 1 / architecture.rope_theta**exponents
    if scaling := architecture.rope_scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies


def rope_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    """(batch or 1, time) to cosines and sines for `rotate`: (2, batch or 1, 1, time, head_dim / 2)."""
    angles = positions[:, None, :, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on (batch, heads, time, head_dim). Channel i pairs with channel i + head_dim / 2."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """A query or key matrix whose paired channels are neighbours."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with grouped queries."""
    length, group = q.size(2), q.size(1) // k.size(1)
    is_plain = torch.compiler.is_compiling() and q.is_cpu and length <= LONGEST_PLAIN_ATTENTION
    # Of CUDA's kernels that never hold all the scores, the one for fp32 can't group queries.
    if is_plain or (q.is_cuda and q.dtype == torch.float32):
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    if is_plain:
        # Blocks of queries skip most of the masked half.
        ends = range(QUERY_BLOCK, length + QUERY_BLOCK, QUERY_BLOCK)
        blocks = [
            _attend_plainly(q[:, :, end - QUERY_BLOCK : end], k[:, :, :end], v[:, :, :end]) for end in ends
        ]
        return torch.cat(blocks, dim=2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=group > 1)


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are the last positions of the keys."""
    future = torch.full((q.size(2), k.size(2)), -torch.inf).triu(k.size(2) - q.size(2) + 1)
    scores = (q @ k.mT).float() * q.size(-1) ** -0.5 + future
    return scores.softmax(-1).to(v.dtype) @ v


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        dim, self.head_dim = architecture.dim, architecture.head_dim
        self.q_proj = nn.Linear(dim, dim, bias=False)
        self.k_proj = nn.Linear(dim, architecture.kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(dim, architecture.kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(dim, dim, bias=False)

    def heads(self, x: Tensor, rope: Tensor) -> list[Tensor]:
        """(batch, time, dim) to queries, keys and values, each (batch, heads, time, head_dim)."""
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        return [rotate(q, rope), rotate(k, rope), v]

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        return self.o_proj(attend(*self.heads(x, rope)).transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.up_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)

    def project(self, x: Tensor) -> list[Tensor]:
        return [self.gate_proj(x), self.up_proj(x)]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        return self.down_proj(F.silu(gate) * up)
