"""LLaMA: an embedding, pre-norm blocks of attention and SwiGLU, a last norm and a head."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import Architecture
from llama_small.model.attention import Attend, attend_causally
from llama_small.model.dropout import dropout

EMBEDDING, LAST_GAIN, HEAD = "embed_tokens.weight", "norm.weight", "lm_head.weight"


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


class Block(nn.Module):
    def __init__(self, architecture: Architecture, dropout_rate: float) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(architecture.dim, architecture.norm_eps)
        self.self_attn = Attention(architecture)
        self.post_attention_layernorm = RMSNorm(architecture.dim, architecture.norm_eps)
        self.mlp = SwiGLU(architecture.dim, architecture.hidden_dim)
        self.dropout_rate = dropout_rate

    def forward(self, x: Tensor, rope: Tensor, attend: Attend, dropout_keys: Tensor | None = None) -> Tensor:
        attention_keys, mlp_keys = (None, None) if dropout_keys is None else dropout_keys.unbind(-1)
        attended = self.self_attn(self.input_layernorm(x), rope, attend)
        x = x + dropout(attended, attention_keys, self.dropout_rate)
        return x + dropout(self.mlp(self.post_attention_layernorm(x)), mlp_keys, self.dropout_rate)


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self, architecture: Architecture, dropout_rate: float = 0.0) -> None:
        """The weights have shapes but no values: see `from_weights`."""
        super().__init__()
        self.architecture = architecture
        vocab_size, dim = architecture.vocab_size, architecture.dim
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding(vocab_size, dim, _weight=torch.empty(vocab_size, dim))
            self.layers = nn.ModuleList(Block(architecture, dropout_rate) for _ in range(architecture.layers))
            self.norm = RMSNorm(dim, architecture.norm_eps)
            self.lm_head = None if architecture.tie_embeddings else nn.Linear(dim, vocab_size, bias=False)
        self.register_buffer("frequencies", rope_frequencies(architecture), persistent=False)

    @classmethod
    def from_weights(
        cls, architecture: Architecture, weights: Mapping[str, Tensor], dropout_rate: float = 0.0
    ) -> Self:
        """A model that uses `weights` where they are, without a copy."""
        model = cls(architecture, dropout_rate)
        model.load_state_dict(weights, assign=True)
        return model.to(weights[EMBEDDING].device)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        attends: Sequence[Attend] | None = None,
        dropout_keys: Tensor | None = None,
    ) -> Tensor:
        """(batch, time) ids to the head's input (batch, time, dim).

        Each row is one text from its start, unless `positions` and each layer's `attends` say otherwise,
        as a KV cache and packed examples do. Dropout's keys are (..., layers, 2).
        """
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        rope = rope_at(positions, self.frequencies)
        x: Tensor = self.embed_tokens(tokens)
        for index, block in enumerate(self.layers):
            keys = None if dropout_keys is None else dropout_keys[..., index, :]
            x = block(x, rope, attends[index] if attends else attend_causally, keys)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head)


def weight_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in Llama(architecture).named_parameters()}
