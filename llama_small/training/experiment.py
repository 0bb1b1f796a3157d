"""Settings made concrete: the data, the plan, and the weights that a run starts from."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.config.plan import (
    Plan,
    continued_architecture,
    make_architecture,
    make_plan,
    provisional_plan,
    token_budget,
)
from llama_small.config.settings import Settings
from llama_small.data.dataset import Dataset
from llama_small.data.opening import open_dataset
from llama_small.locations import from_anywhere, is_hub_name
from llama_small.model.llama import EMBEDDING, HEAD, Llama
from llama_small.model.lora import adapter_config, add_adapters, merged
from llama_small.model_io.stored_model import StoredModel, with_room
from llama_small.recipes.first_weights import first_weights
from llama_small.storage import fingerprint
from llama_small.tokenizer.bpe_training import DEFAULT_VOCAB_SIZE

# An added token starts this share of a typical row's distance away from the mean.
ADDED_ROW_SPREAD = 0.1


def plan_without_data(settings: Settings, base: StoredModel | None) -> Plan:
    """Making it checks the flags against each other before any long work."""
    if settings.tuning:  # The examples' lengths decide the number of steps.
        settings = settings.without_warmup()
    if base:
        return provisional_plan(settings, continued_architecture(settings.model, base.architecture))
    vocab_size = settings.data.vocab_size or DEFAULT_VOCAB_SIZE
    return provisional_plan(settings, make_architecture(settings.model, vocab_size))


def open_data(settings: Settings, base: StoredModel | None) -> Dataset:
    budget = token_budget(settings, plan_without_data(settings, base))
    return open_dataset(settings, base.tokenizer if base else None, budget)


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    base: StoredModel | None
    data: Dataset

    @cached_property
    def architecture(self) -> Architecture:
        model, vocab_size = self.settings.model, self.data.tokenizer.vocab_size
        if self.base:
            shape = continued_architecture(model, self.base.architecture, self.data.size.longest_example)
            return dataclasses.replace(shape, vocab_size=max(shape.vocab_size, vocab_size))
        return make_architecture(model, vocab_size)

    @cached_property
    def plan(self) -> Plan:
        self.data.check_sequence_length(self.architecture.seq_len)
        return make_plan(self.settings, self.architecture, self.data.size)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return self.data.fingerprints | ({"base": self.base.fingerprint} if self.base else {})

    @property
    def identity(self) -> str:
        return fingerprint(self.plan.identity(), self.fingerprints)[:8]

    def first_model(self, frozen_type: torch.dtype) -> Llama:
        """Matrices that LoRA leaves as they are need only the precision of the products."""
        plan = self.plan
        if not self.base:
            return Llama.from_weights(
                plan.architecture, first_weights(plan, self.data.vocabulary), plan.dropout
            )
        weights = {}
        for name, weight in self._base_weights().items() if not plan.lora else self._frozen_weights.items():
            is_frozen = plan.lora and weight.ndim == 2 and not (self._added and name in (EMBEDDING, HEAD))
            weights[name] = weight.to(frozen_type) if is_frozen else weight.to(torch.float32, copy=True)
        model = Llama.from_weights(plan.architecture, weights, plan.dropout)
        if plan.lora:
            add_adapters(model, plan.lora, self._added, plan.seed)
        return model

    def whole_model(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of a plain LLaMA."""
        return merged(self._frozen_weights, trained, self.adapter) if self.adapter else trained

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        if not (self.base and self.plan.lora):
            return None
        # A run's best model may be a checkpoint today, and best/ tomorrow.
        base = self.base.name if is_hub_name(self.base.name) else from_anywhere(str(self.base.folder))
        return adapter_config(self.plan.lora, self._added, self.architecture.tie_embeddings, base)

    @property
    def _added(self) -> range:
        return (
            range(self.base.tokenizer.vocab_size, self.data.tokenizer.vocab_size) if self.base else range(0)
        )

    @cached_property
    def _frozen_weights(self) -> dict[str, Tensor]:
        """Held for the whole run, so that a base which is replaced meanwhile can't reach a merge."""
        return self._base_weights()

    def _base_weights(self) -> dict[str, Tensor]:
        assert self.base
        weights, added = self.base.weights(), self._added
        if added:
            weights = with_room(weights, self.architecture.vocab_size)
            generator = torch.Generator().manual_seed(self.plan.seed)
            for table in (weights[name] for name in (EMBEDDING, HEAD) if name in weights):
                spread, mean = torch.std_mean(table[: added.start].float(), dim=0)
                noise = torch.randn(len(added), len(mean), generator=generator)
                table[added.start : added.stop] = mean + ADDED_ROW_SPREAD * spread * noise
        return weights
