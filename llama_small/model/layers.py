"""The layers of a LLaMA block. Attribute names are those of a Hugging Face checkpoint."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import Architecture
from llama_small.model.attention import Attend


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
