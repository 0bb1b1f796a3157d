"""LLaMA: an embedding, pre-norm blocks of attention and SwiGLU, a last norm and a head.

This file is the definition, and the rest of the package follows an edit to it. Attribute names are those
of a Hugging Face checkpoint.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import Architecture
from llama_small.model.attention import Attend, attend_causally
from llama_small.model.dropout import Dropout

EMBEDDING = "embed_tokens.weight"
LAST_GAIN = "norm.weight"
HEAD = "lm_head.weight"


def matrix(inputs: int, outputs: int) -> nn.Linear:
    """A layer with no values yet: a recipe or a file gives them. Any other module keeps its own."""
    return nn.Linear(inputs, outputs, bias=False, device="meta")


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        dim = architecture.dim
        self.head_dim = architecture.head_dim
        self.q_proj = matrix(dim, architecture.heads * self.head_dim)
        self.k_proj = matrix(dim, architecture.kv_heads * self.head_dim)
        self.v_proj = matrix(dim, architecture.kv_heads * self.head_dim)
        self.o_proj = matrix(architecture.heads * self.head_dim, dim)

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        q = self.split_heads(self.q_proj(x))
        k = self.split_heads(self.k_proj(x))
        v = self.split_heads(self.v_proj(x))
        attended = attend(rotate(q, rope), rotate(k, rope), v)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def split_heads(self, x: Tensor) -> Tensor:
        """(batch, time, heads * head_dim) to (batch, heads, time, head_dim)."""
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate_proj = matrix(dim, hidden_dim)
        self.up_proj = matrix(dim, hidden_dim)
        self.down_proj = matrix(hidden_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(architecture.dim, architecture.norm_eps)
        self.self_attn = Attention(architecture)
        self.attention_dropout = Dropout()
        self.post_attention_layernorm = RMSNorm(architecture.dim, architecture.norm_eps)
        self.mlp = SwiGLU(architecture.dim, architecture.hidden_dim)
        self.mlp_dropout = Dropout()

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention_dropout(self.self_attn(self.input_layernorm(x), rope, attend))
        return x + self.mlp_dropout(self.mlp(self.post_attention_layernorm(x)))


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self, architecture: Architecture) -> None:
        """Its matrices have no values yet: see `building.py`."""
        super().__init__()
        self.architecture = architecture
        table = torch.empty(architecture.vocab_size, architecture.dim, device="meta")
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(Block(architecture) for _ in range(architecture.layers))
        self.norm = RMSNorm(architecture.dim, architecture.norm_eps)
        self.lm_head = None
        if not architecture.tie_embeddings:
            self.lm_head = matrix(architecture.dim, architecture.vocab_size)
        self.register_buffer("frequencies", rope_frequencies(architecture), persistent=False)

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, attends: Sequence[Attend] | None = None
    ) -> Tensor:
        """(batch, time) ids to the head's input, (batch, time, dim).

        Each sequence is one text from its start, unless `positions` and each layer's `attends` say
        otherwise, as a KV cache and packed examples do.
        """
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        if attends is None:
            attends = [attend_causally] * len(self.layers)
        rope = rope_at(positions, self.frequencies)
        x = self.embed_tokens(tokens)
        for block, attend in zip(self.layers, attends, strict=True):
            x = block(x, rope, attend)
        return self.norm(x)

    @property
    def head_layer(self) -> nn.Linear | nn.Embedding:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def logits(self, hidden: Tensor) -> Tensor:
        if self.lm_head is None:
            return F.linear(hidden, self.embed_tokens.weight)
        return self.lm_head(hidden)


def rope_frequencies(architecture: Architecture) -> Tensor:
    exponents = torch.arange(0, architecture.head_dim, 2) / architecture.head_dim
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
