"""A request made concrete: the data, the plan, and the weights that a run starts from."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.config.identity import identity_hash
from llama_small.config.plan import Plan, continued_architecture, make_architecture
from llama_small.config.saved import describe_settings
from llama_small.config.schedules import Schedule
from llama_small.config.settings import Settings
from llama_small.config.source_hashes import SOURCE_HASHES
from llama_small.data.dataset import Dataset
from llama_small.errors import UserError
from llama_small.locations import from_anywhere, is_hub_name
from llama_small.model.building import Variant, fill, seeded, unset_shapes, weights_of
from llama_small.model.dropout import Dropout
from llama_small.model.llama import EMBEDDING, HEAD, Llama
from llama_small.model.lora import adapter_config, add_adapters, merged
from llama_small.model.loss import TokenLoss, token_loss
from llama_small.model_io.stored_model import StoredModel, changes_to_record, with_room
from llama_small.recipes import RECIPES
from llama_small.training.planning import make_plan
from llama_small.training.request import Request

# An added token starts this share of a typical row's distance away from the mean.
ADDED_ROW_SPREAD = 0.1


@dataclass(frozen=True)
class Experiment:
    request: Request
    data: Dataset

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def base(self) -> StoredModel | None:
        return self.request.base

    def with_settings(self, settings: Settings) -> "Experiment":
        """They must name the same data, base and own code."""
        return Experiment(dataclasses.replace(self.request, settings=settings), self.data)

    @cached_property
    def architecture(self) -> Architecture:
        vocab_size = self.data.tokenizer.vocab_size
        if not self.base:
            return make_architecture(self.settings.model, vocab_size)
        longest_example = self.data.size.longest_example
        shape = continued_architecture(self.settings.model, self.base.architecture, longest_example)
        return dataclasses.replace(shape, vocab_size=max(shape.vocab_size, vocab_size))

    @cached_property
    def plan(self) -> Plan:
        if self.settings.length.time:
            raise UserError("--time plans a single run. In a grid, give --max-tokens or --epochs.")
        self.data.check_sequence_length(self.architecture.seq_len)
        extended = self.request.extended
        return make_plan(self.settings, self.architecture, self.data.size, extended.steps if extended else 0)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the contents that the settings only name."""
        fingerprints = dict(self.data.fingerprints)
        if self.base:
            fingerprints["base"] = self.base.fingerprint
        if self.request.extended:
            fingerprints["extended"] = self.request.extended.fingerprint
        return fingerprints | {name: code.fingerprint for name, code in self.request.own_code.items()}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The experiment as a run's config.json records it."""
        contents = {"fingerprints": self.fingerprints, "source": SOURCE_HASHES}
        return describe_settings(self.settings, self.plan) | contents

    @property
    def identity(self) -> str:
        return identity_hash(self.config)

    @cached_property
    def schedule(self) -> Schedule:
        plan = self.plan
        own = self.request.own_code.get("scheduler")
        return Schedule(
            plan.scheduler,
            plan.steps - plan.first_step,
            plan.warmup_steps,
            plan.min_lr_ratio,
            plan.decay_fraction,
            plan.first_step,
            own_shape=own.function if own else None,
        )

    @property
    def loss(self) -> TokenLoss:
        own = self.request.own_code.get("loss")
        return own.function if own else token_loss

    @property
    def variant(self) -> Variant | None:
        own = self.request.own_code.get("variant")
        return Variant(own.function, self._variant_seed) if own else None

    @cached_property
    def changes(self) -> dict[str, Any]:
        """How its model differs from a plain LLaMA. Empty if it is one."""
        return changes_to_record(self.architecture, self.request.own_code.get("variant"), self._variant_seed)

    def first_model(self, frozen_type: torch.dtype) -> Llama:
        """Matrices that LoRA leaves as they are need only the precision of the products."""
        plan = self.plan
        model = self._base_model() if self.base else self._new_model()
        for module in model.modules():
            if isinstance(module, Dropout):
                module.rate = module.rate or plan.dropout
        if self.base:
            for name, weight in model.named_parameters():
                has_added_rows = self._added and name in (EMBEDDING, HEAD)
                if plan.lora and weight.ndim == 2 and not (weight.requires_grad or has_added_rows):
                    fill(model, {name: weight.detach().to(frozen_type)})
                else:
                    fill(model, {name: weight.detach().to(torch.float32, copy=True)})
        if plan.lora:
            add_adapters(model, plan.lora, self._added, plan.seed)
        return model

    def whole_model(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of the model without adapters."""
        return merged(self._frozen_weights, trained, self.adapter) if self.adapter else trained

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        if not (self.base and self.plan.lora):
            return None
        # A run's best model may be a checkpoint today, and best/ tomorrow.
        base, revision = from_anywhere(str(self.base.folder)), ""
        if is_hub_name(self.base.name):
            base, _, revision = self.base.name.partition("@")
        is_tied = self.architecture.tie_embeddings
        return adapter_config(self.plan.lora, self._added, is_tied, base, revision or None)

    def _new_model(self) -> Llama:
        with seeded(self.plan.seed):
            model = Llama(self.architecture)
        recipe = RECIPES[self.plan.recipe]
        biases = {name: shape for name, shape in unset_shapes(model).items() if len(shape) == 1}
        fill(model, {name: torch.zeros(shape) for name, shape in biases.items()})
        fill(model, recipe.first_weights(unset_shapes(model), self.plan, self.data.vocabulary))
        if self.variant:
            self.variant.apply(model)
        return model

    def _base_model(self) -> Llama:
        assert self.base
        weights = self._base_weights if self.plan.lora else self._read_base()
        return self.base.model(weights, self.architecture, self.plan.seed, bool(self.plan.lora)).train()

    @property
    def _variant_seed(self) -> int:
        return self.base.variant_seed(self.plan.seed) if self.base else self.plan.seed

    @property
    def _added(self) -> range:
        if not self.base:
            return range(0)
        return range(self.base.tokenizer.vocab_size, self.data.tokenizer.vocab_size)

    @cached_property
    def _frozen_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in weights_of(self._base_model()).items()}

    @cached_property
    def _base_weights(self) -> dict[str, Tensor]:
        """Held for the whole run, so that a base which is replaced meanwhile can't reach a merge."""
        return self._read_base()

    def _read_base(self) -> dict[str, Tensor]:
        assert self.base
        weights = with_room(self.base.weights(), self.architecture.vocab_size)
        added = self._added
        generator = torch.Generator().manual_seed(self.plan.seed)
        for name in (EMBEDDING, HEAD):
            if added and name in weights:
                spread, mean = torch.std_mean(weights[name][: added.start].float(), dim=0)
                noise = torch.randn(len(added), len(mean), generator=generator)
                weights[name][added.start : added.stop] = mean + ADDED_ROW_SPREAD * spread * noise
        return weights
