"""A model arranged for decoding, where reading the weights and calling each operation are all the cost.

Products that share an input become one, and take in the gain of the norm before them. Products
run in the chosen precision, and everything between them in fp32.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llama_small.config.architecture import Architecture
from llama_small.generation.matmuls import Product, product_with
from llama_small.model.llama import Llama, interleaved


def for_inference(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    dtype: torch.dtype,
    device: torch.device,
    may_round: bool,
) -> Llama:
    model = Llama.from_weights(architecture, {name: weight.to(device) for name, weight in weights.items()})
    model.requires_grad_(False)
    floor = torch.tensor(architecture.dim * architecture.norm_eps, device=device).sqrt()

    def product(norm: nn.Module | None, *matrices: Tensor) -> Product:
        gain = norm.get_parameter("weight").float() * architecture.dim**0.5 if norm else 1
        return product_with((torch.cat(matrices) * gain).to(dtype), may_round)

    block: Any  # Its modules give way to plain functions.
    for block in model.layers:
        attention, mlp = block.self_attn, block.mlp
        q, k, v, o = (_take(attention, f"{name}_proj") for name in "qkvo")
        gate, up, down = (_take(mlp, f"{name}_proj") for name in ("gate", "up", "down"))
        q, k = (interleaved(weight, architecture.head_dim) for weight in (q, k))
        attention.heads = partial(_heads, product(block.input_layernorm, q, k, v), architecture)
        mlp.project = partial(_halves, product(block.post_attention_layernorm, gate, up))
        attention.o_proj, mlp.down_proj = product(None, o), product(None, down)
        del block.input_layernorm, block.post_attention_layernorm
        block.input_layernorm = block.post_attention_layernorm = partial(_to_unit_length, floor)
    model.logits = product(model.norm, model.head)  # type: ignore[method-assign, assignment]
    del model.norm, model.lm_head
    model.norm = partial(_to_unit_length, floor)  # type: ignore[assignment]
    model.embed_tokens.register_forward_hook(lambda _, tokens, x: x.float())
    return model


def _take(module: nn.Module, name: str) -> Tensor:
    weight = module.get_parameter(f"{name}.weight")
    delattr(module, name)
    return weight


def _to_unit_length(floor: Tensor, x: Tensor) -> Tensor:
    """What is left of RMSNorm."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)


def _heads(product: Product, shape: Architecture, x: Tensor, rope: Tensor) -> tuple[Tensor, ...]:
    """With each pair of channels side by side, RoPE is one complex product for queries and keys alike."""
    heads = product(x).float().view(*x.shape[:2], -1, shape.head_dim).transpose(1, 2)
    heads[:, : -shape.kv_heads].view(torch.complex64).mul_(torch.complex(*rope.unbind()))
    return heads.split_with_sizes([shape.heads, shape.kv_heads, shape.kv_heads], 1)


def _halves(product: Product, x: Tensor) -> tuple[Tensor, ...]:
    return product(x).chunk(2, -1)
