"""Opening a stored model: ours or anyone's, whole or an adapter. Nothing in its folder is ever run."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llama_small import storage
from llama_small.config.architecture import Architecture
from llama_small.config.model_config import CHANGES, CONFIG_NAMES, architecture_of
from llama_small.config.own_code import OwnCode, short_reference
from llama_small.config.source_hashes import MODEL_SOURCE
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG_FILE, OWN_CODE, WEIGHTS_FILE
from llama_small.hub import model_folder, weight_files
from llama_small.model.building import MisfitError, Variant, model_with, weights_of
from llama_small.model.llama import EMBEDDING, HEAD, Llama
from llama_small.model.lora import merged
from llama_small.model.probes import is_plain_llama
from llama_small.model_io.writing import ADAPTER_PREFIX
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import load_tokenizer

PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


# Adapters store their base's fingerprint, so these keep their places. Later fields count if they are set.
FIRST_FIELDS = (*CONFIG_NAMES, "rope_scaling", "earlier_context")


class StoredModel:
    def __init__(self, name: str, variant: OwnCode | None = None) -> None:
        """`name` is a run folder, a model folder, a checkpoint or a Hub name."""
        self.name = name
        self.folder = model_folder(name)
        has_weights = (self.folder / WEIGHTS_FILE).exists()
        self._is_adapter = (self.folder / ADAPTER_FILE).is_file() and not has_weights
        self._files = [ADAPTER_FILE] if self._is_adapter else weight_files(self.folder)
        if self._is_adapter and not read_record(self.folder / ADAPTER_FILE):
            raise UserError(f"{name} is another program's adapter. Merge it with PEFT, and open the result.")
        for file in [CONFIG_FILE, *self._files]:
            if not (self.folder / file).is_file():
                raise UserError(f"{name} lacks its {file}.")
        config = storage.read_json(self.folder / CONFIG_FILE)
        self.architecture = architecture_of(config, name)
        self._changes: dict[str, Any] = config.get(CHANGES, {})
        self._variant = variant
        is_unedited = is_plain_llama(self.architecture)
        self.is_plain = is_unedited and not variant
        self._check_variant()
        self._check_source(is_unedited)

    @property
    def has_variant(self) -> bool:
        """Whether it was trained with one."""
        return "variant" in self._changes

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        if tokenizer.vocab_size > self.architecture.vocab_size:
            raise UserError(
                f"the tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens, "
                f"but the model only {self.architecture.vocab_size:,}."
            )
        return tokenizer

    @cached_property
    def fingerprint(self) -> str:
        shape = dataclasses.asdict(self.architecture)
        shape["rope_scaling"] = shape["rope_scaling"] and list(shape["rope_scaling"].values())
        first = [shape.pop(name) for name in FIRST_FIELDS]
        fields = dataclasses.fields(self.architecture)
        later = [[f.name, shape[f.name]] for f in fields if shape.get(f.name, f.default) != f.default]
        hashed = hashlib.sha256(json.dumps(first + later).encode())
        for name in self._files:
            with (self.folder / name).open("rb") as file:
                hashlib.file_digest(file, lambda: hashed)
        return hashed.hexdigest()[:24]

    def model(
        self,
        weights: dict[str, Tensor] | None = None,
        architecture: Architecture | None = None,
        seed: int = 0,
        is_frozen: bool = False,
    ) -> Llama:
        """With the variant, and with its weights in the types that they are stored in.

        Training passes its own `weights` and `architecture`, which may have more tokens or a longer context.
        A variant that the model wasn't trained with follows `seed`, and its parameters are never frozen.
        """
        weights = weights or self.weights()
        variant = Variant(self._variant.function, self.variant_seed(seed)) if self._variant else None
        if variant and not self.has_variant:
            weights = {name: weight.to(torch.float32, copy=True) for name, weight in weights.items()}
        try:
            model = model_with(
                architecture or self.architecture, weights, variant if self.has_variant else None
            )
        except MisfitError as misfit:
            raise UserError(f"{self.name} {misfit}.") from None
        if is_frozen:
            model.requires_grad_(False)
        if variant and not self.has_variant:
            variant.apply(model)
        return model.eval()

    def variant_seed(self, otherwise: int) -> int:
        """A variant keeps the seed that it was first applied with, since not all that it draws is saved."""
        return int(self._changes.get("seed", otherwise))

    def weights(self) -> dict[str, Tensor]:
        """In the types that they are stored in."""
        weights = {}
        for name in self._files:
            with _opened(self.folder / name) as file:
                for key in file.keys():  # noqa: SIM118
                    ours = key.removeprefix(ADAPTER_PREFIX).removeprefix("model.")
                    if not key.endswith("rotary_emb.inv_freq"):  # Old models store what the config implies.
                        tensor = file.get_tensor(key)
                        # Windows can't replace a file that is mapped, as training does with best/.
                        weights[ours] = tensor.clone() if storage.LOCKS_OPEN_FILES else tensor
        if self._is_adapter:
            weights = self._merged_into_base(weights)
        if self._changes:
            return weights
        if self.architecture.tie_embeddings and HEAD in weights:
            head = weights.pop(HEAD)
            if not torch.equal(head, weights.setdefault(EMBEDDING, head)):
                raise UserError(f"{self.name} sets tie_word_embeddings, but its head is not its embedding.")
        for weight in weights.values():
            if weight.dtype not in PLAIN_TYPES:
                raise UserError(f"{self.name} is quantized ({weight.dtype}). Use the original model.")
        return weights

    def _merged_into_base(self, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
        config = storage.read_json(self.folder / ADAPTER_CONFIG)
        name = "@".join(filter(None, [config["base_model_name_or_path"], config.get("revision")]))
        try:
            base = StoredModel(name, self._variant)
        except UserError as error:
            raise UserError(f"{self.name} is an adapter, and its base can't be opened: {error}") from None
        if base.fingerprint != read_record(self.folder / ADAPTER_FILE)["base"]:
            raise UserError(
                f"{base.name} has changed since {self.name} was trained on it. The run's best/ and final/ "
                "don't depend on it."
            )
        weights = with_room(base.weights(), self.architecture.vocab_size)
        model = base.model(weights, self.architecture, self.variant_seed(0))
        return merged({name: weight.detach() for name, weight in weights_of(model).items()}, adapter, config)

    def _check_variant(self) -> None:
        if not self.has_variant:
            return
        recorded = str(self._changes["variant"])
        copy = f"The run's folder has a copy of its source, in {OWN_CODE}/variant/."
        if not self._variant or self._variant.name != recorded.rpartition(":")[2]:
            raise UserError(
                f"{self.name} was trained with a variant, and opening a model runs no code by itself. "
                f"If you trust it, pass --variant {recorded}. {copy}"
            )
        if self._variant.fingerprint != self._changes["variant_fingerprint"]:
            say(f"{self._variant.reference} has been edited since {self.name} was trained. {copy}")

    def _check_source(self, is_unedited: bool) -> None:
        trained_by = self._changes.get("model_source")
        if trained_by and is_unedited:
            raise UserError(f"{self.name} was trained with an edited model/llama.py. Open it with that edit.")
        if not is_unedited and trained_by != MODEL_SOURCE:
            say(f"model/ has been edited since {self.name} was trained. Its weights run in today's model.")


def changes_to_record(architecture: Architecture, variant: OwnCode | None, seed: int) -> dict[str, Any]:
    """How a model that is being trained differs from a plain LLaMA."""
    changes: dict[str, Any] = {}
    if variant:
        reference = short_reference(variant.reference)
        changes |= {"variant": reference, "variant_fingerprint": variant.fingerprint, "seed": seed}
    if not is_plain_llama(architecture):
        changes["model_source"] = MODEL_SOURCE
    return changes


def with_room(weights: dict[str, Tensor], vocab_size: int) -> dict[str, Tensor]:
    """Its tables extended with zeros to `vocab_size` rows."""
    extended = dict(weights)
    for name in weights.keys() & {EMBEDDING, HEAD}:
        if missing := vocab_size - len(weights[name]):
            extended[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, missing))
    return extended


def read_record(weights_file: Path) -> dict[str, Any]:
    """What we noted in the file when we wrote it."""
    with _opened(weights_file) as file:
        return dict(json.loads((file.metadata() or {}).get("llama_small", "{}")))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is cut short or damaged ({error}).") from None
