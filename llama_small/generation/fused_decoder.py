"""The plain LLaMA arranged for decoding, where reading weights and calling operations are all the cost.

Products that share an input become one, and take in the gain of the norm before them. Products run in
the chosen precision, and everything between them in fp32. An edited model never comes here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.generation.matmuls import Product, product_with
from llama_small.model.attention import Attend
from llama_small.model.llama import Llama, RMSNorm, rope_at
from llama_small.model_io.writing import interleaved


class _Block(NamedTuple):
    qkv: Product
    output: Product
    gate_and_up: Product
    down: Product


class FusedLlama:
    def __init__(self, model: Llama, hardware: Hardware) -> None:
        self.architecture = shape = model.architecture
        self.frequencies = model.frequencies.to(hardware.device)
        self._hardware = hardware
        self._embedding = model.embed_tokens.weight.detach().to(hardware.device)
        self._smallest_length = torch.tensor(shape.dim * shape.norm_eps, device=hardware.device).sqrt()
        self._blocks = [self._fused(block) for block in model.layers]
        self._head = self._product(model.head_layer.weight, after=model.norm)
        # And of the KV cache, which is what fills a GPU. A CPU attends faster in fp32.
        self.attention_dtype = torch.float32 if hardware.device.type == "cpu" else hardware.dtype

    def __call__(self, tokens: Tensor, positions: Tensor | None, attends: Sequence[Attend]) -> Tensor:
        shape = self.architecture
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        # With each pair of channels side by side, RoPE is one complex product for queries and keys alike.
        rotations = torch.complex(*rope_at(positions, self.frequencies).unbind())
        x = F.embedding(tokens, self._embedding).float()
        for block, attend in zip(self._blocks, attends, strict=True):
            heads = block.qkv(self._unit(x)).float().view(*tokens.shape, -1, shape.head_dim).transpose(1, 2)
            heads[:, : -shape.kv_heads].view(torch.complex64).mul_(rotations)
            heads = heads.to(self.attention_dtype)
            q, k, v = heads.split_with_sizes([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            x = x + block.output(attend(q, k, v).transpose(1, 2).flatten(2))
            gate, up = block.gate_and_up(self._unit(x)).chunk(2, -1)
            x = x + block.down(F.silu(gate) * up)
        return self._unit(x)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if logits.dtype == torch.float16 and not logits.isfinite().all():
            raise UserError("this model's values are too large for fp16. Pass --precision fp32.")
        return logits

    def _unit(self, x: Tensor) -> Tensor:
        """What is left of RMSNorm."""
        return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._smallest_length)

    def _fused(self, block: Any) -> _Block:
        attention = block.self_attn
        mlp = block.mlp
        q = interleaved(attention.q_proj.weight, self.architecture.head_dim)
        k = interleaved(attention.k_proj.weight, self.architecture.head_dim)
        return _Block(
            self._product(q, k, attention.v_proj.weight, after=block.input_layernorm),
            self._product(attention.o_proj.weight),
            self._product(mlp.gate_proj.weight, mlp.up_proj.weight, after=block.post_attention_layernorm),
            self._product(mlp.down_proj.weight),
        )

    @torch.no_grad()
    def _product(self, *matrices: Tensor, after: RMSNorm | None = None) -> Product:
        hardware = self._hardware
        weight = torch.cat(matrices).to(hardware.device)
        if after:
            weight = weight * (after.weight.to(hardware.device).float() * self.architecture.dim**0.5)
        return product_with(weight.to(hardware.dtype), hardware.may_round)
