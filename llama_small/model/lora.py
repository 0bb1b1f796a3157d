"""LoRA: wrap a model's matrices to train them, then merge. Names are those of a PEFT adapter."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.config.architecture import PROJECTIONS, Lora
from llama_small.errors import UserError
from llama_small.model.dropout import Dropout
from llama_small.model.llama import EMBEDDING, HEAD, Llama

ADDED_ROWS = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds whole rows.


class LoraLinear(nn.Linear):
    def add_adapter(self, lora: Lora, generator: torch.Generator) -> None:
        bound = self.in_features**-0.5
        down = torch.empty(lora.rank, self.in_features).uniform_(-bound, bound, generator=generator)
        self.lora_A = _holding(weight=down)
        self.lora_B = _holding(weight=torch.zeros(self.out_features, lora.rank))
        self.lora_dropout = Dropout(lora.dropout)
        self.scale = lora.alpha / lora.rank

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(self.lora_dropout(x), self.lora_A.weight)
        return super().forward(x) + F.linear(low_rank * self.scale, self.lora_B.weight)


class TableWithRows(nn.Module):
    """A frozen embedding or head, of which the rows of added tokens are trained."""

    ids: Tensor

    def add_adapter(self, added: range) -> None:
        self.table: Tensor = self._parameters.pop("weight")  # type: ignore[assignment]
        self.token_adapter = _holding(
            trainable_tokens_delta=self.table[added.start : added.stop].detach().clone()
        )
        self.register_buffer("ids", torch.tensor(added), persistent=False)

    @property
    def weight(self) -> Tensor:
        return self.table.index_copy(0, self.ids, self.token_adapter.trainable_tokens_delta)

    def forward(self, x: Tensor) -> Tensor:
        """As the head it gets hidden states, and as the embedding ids."""
        return F.linear(x, self.weight) if x.is_floating_point() else F.embedding(x, self.weight)


def add_adapters(model: Llama, lora: Lora, added: range, seed: int) -> None:
    """Give a frozen model adapters that change nothing yet."""
    generator = torch.Generator().manual_seed(seed)
    for target in lora.targets:
        # A variant may have wrapped a projection in modules of its own.
        layers: list[Any] = [
            layer
            for name, layer in model.named_modules()
            if f".{PROJECTIONS[target]}." in f"{name}." and type(layer) is nn.Linear
        ]
        if not layers:
            raise UserError(f"--lora-targets {target}: the model has no linear layer {PROJECTIONS[target]}.")
        if len({id(layer.weight) for layer in layers}) < len(layers):
            raise UserError(
                f"--lora-targets {target}: layers share that weight, so adapters couldn't be merged."
            )
        for layer in layers:
            layer.__class__ = LoraLinear  # In place, so that a variant's hooks stay on it.
            layer.add_adapter(lora, generator)
    if added:
        for name in _tables(model.architecture.tie_embeddings):
            table = getattr(model, name)
            if type(table) not in (nn.Embedding, nn.Linear):
                raise UserError(
                    f"--lora with --add-tokens needs the plain {name}, and a variant replaced it."
                )
            table.__class__ = TableWithRows
            table.add_adapter(added)
    # The residual stream stays fp32, and the first block then compiles like the others.
    model.embed_tokens.register_forward_hook(
        lambda _, tokens, x: x.float().requires_grad_(x.requires_grad or torch.is_grad_enabled())
    )


def merged(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], config: dict[str, Any]
) -> dict[str, Tensor]:
    """In fp32, since bf16 would round most of a small update away."""
    weights = {name: weight.to(torch.float32, copy=True) for name, weight in base.items()}
    # A variant's own weights are trained whole.
    weights |= {name: tensor.cpu().clone() for name, tensor in adapter.items() if name in base}
    for name, tensor in adapter.items():
        if name.endswith(".lora_A.weight"):
            up = adapter[name.replace("lora_A", "lora_B")].cpu()
            scale = config["lora_alpha"] / config["r"]
            weights[name.replace(".lora_A", "")].addmm_(up, tensor.cpu(), alpha=scale)
        elif name.endswith(ADDED_ROWS):
            table = name.removesuffix(f".{ADDED_ROWS}")
            weights[f"{table}.weight"][config["trainable_token_indices"][table]] = tensor.cpu()
    return weights


def adapter_config(
    lora: Lora, added: range, is_tied: bool, base: str, revision: str | None
) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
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
