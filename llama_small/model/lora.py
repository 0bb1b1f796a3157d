"""LoRA: wrap a model's matrices to train them, then merge. Names are those of a PEFT adapter."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import PROJECTIONS, Lora
from llama_small.model.dropout import dropout
from llama_small.model.llama import EMBEDDING, HEAD, Llama

ADDED_ROWS = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds whole rows.


class LoraLinear(nn.Module):
    def __init__(self, weight: Tensor, lora: Lora, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        down = torch.empty(lora.rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.lora_A, self.lora_B = _holding(weight=down), _holding(weight=torch.zeros(outputs, lora.rank))
        self.scale, self.dropout_rate = lora.alpha / lora.rank, lora.dropout
        self.dropout_keys: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(dropout(x, self.dropout_keys, self.dropout_rate), self.lora_A.weight)
        return F.linear(x, self.weight) + F.linear(low_rank * self.scale, self.lora_B.weight)


class TableWithRows(nn.Module):
    """A frozen embedding or head, of which the rows of added tokens are trained."""

    ids: Tensor

    def __init__(self, table: Tensor, added: range) -> None:
        super().__init__()
        self.table = nn.Parameter(table, requires_grad=False)
        self.token_adapter = _holding(trainable_tokens_delta=table[added.start : added.stop].clone())
        self.register_buffer("ids", torch.tensor(added), persistent=False)

    @property
    def weight(self) -> Tensor:
        return self.table.index_copy(0, self.ids, self.token_adapter.trainable_tokens_delta)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


def add_adapters(model: Llama, lora: Lora, added: range, seed: int) -> None:
    """Freeze the model, and give it adapters that change nothing yet."""
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for block in model.layers:
        for path in map(PROJECTIONS.__getitem__, lora.targets):
            block.set_submodule(path, LoraLinear(block.get_parameter(f"{path}.weight").data, lora, generator))
    for name in _tables(model.architecture.tie_embeddings) if added else ():
        setattr(model, name, TableWithRows(model.get_parameter(f"{name}.weight").data, added))
    # The residual stream stays fp32, and the first block then compiles like the others.
    model.embed_tokens.register_forward_hook(
        lambda _, tokens, x: x.float().requires_grad_(x.requires_grad or torch.is_grad_enabled())
    )


def set_dropout_keys(layers: list[LoraLinear], keys: Tensor | None) -> None:
    for index, layer in enumerate(layers, 1):
        layer.dropout_keys = None if keys is None else keys ^ (index * 0x9E3779B1 & 0x7FFFFFFF)


def merged(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], config: dict[str, Any]
) -> dict[str, Tensor]:
    """In fp32, since bf16 would round most of a small update away."""
    weights = {name: weight.to(torch.float32, copy=True) for name, weight in base.items()}
    for name, tensor in adapter.items():
        if name.endswith(".lora_A.weight"):
            up = adapter[name.replace("lora_A", "lora_B")].cpu()
            weights[name.replace(".lora_A", "")].addmm_(
                up, tensor.cpu(), alpha=config["lora_alpha"] / config["r"]
            )
        elif name.endswith(ADDED_ROWS):
            table = name.removesuffix(f".{ADDED_ROWS}")
            weights[f"{table}.weight"][config["trainable_token_indices"][table]] = tensor.cpu()
    return weights


def adapter_config(lora: Lora, added: range, is_tied: bool, base: str) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": [f"{name}_proj" for name in lora.targets],
        "trainable_token_indices": {table: list(added) for table in _tables(is_tied)} if added else None,
    }


def _tables(is_tied: bool) -> list[str]:
    return [name.removesuffix(".weight") for name in ([EMBEDDING] if is_tied else [EMBEDDING, HEAD])]


def _holding(**weights: Tensor) -> Any:
    return nn.ParameterDict({name: nn.Parameter(weight) for name, weight in weights.items()})
