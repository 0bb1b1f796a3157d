"""Opening a stored model: ours or anyone's, whole or an adapter. Nothing in it is ever run."""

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
from llama_small.config.model_config import architecture_of
from llama_small.errors import UserError
from llama_small.file_names import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG_FILE, WEIGHTS_FILE
from llama_small.hub import model_folder, weight_files
from llama_small.model.llama import EMBEDDING, HEAD, weight_shapes
from llama_small.model.lora import merged
from llama_small.model_io.writing import ADAPTER_PREFIX
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import load_tokenizer

PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class StoredModel:
    def __init__(self, name: str) -> None:
        """`name` is a run folder, a model folder, a checkpoint or a Hub name."""
        self.name, self.folder = name, model_folder(name)
        has_weights = (self.folder / WEIGHTS_FILE).exists()
        self._is_adapter = (self.folder / ADAPTER_FILE).is_file() and not has_weights
        self._files = [ADAPTER_FILE] if self._is_adapter else weight_files(self.folder)
        if self._is_adapter and not read_record(self.folder / ADAPTER_FILE):
            raise UserError(f"{name} is another program's adapter. Merge it with PEFT, and open the result.")
        for file in ["config.json", *self._files]:
            if not (self.folder / file).is_file():
                raise UserError(f"{name} lacks its {file}.")
        self.architecture = architecture_of(storage.read_json(self.folder / CONFIG_FILE), name)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        if tokenizer.vocab_size > self.architecture.vocab_size:
            raise UserError(
                f"the tokenizer of {self.name} has {tokenizer.vocab_size:,} pieces, "
                f"but the model only {self.architecture.vocab_size:,}."
            )
        return tokenizer

    @cached_property
    def fingerprint(self) -> str:
        hashed = hashlib.sha256(json.dumps(dataclasses.astuple(self.architecture)).encode())
        for name in self._files:
            with (self.folder / name).open("rb") as file:
                hashlib.file_digest(file, lambda: hashed)
        return hashed.hexdigest()[:24]

    def weights(self) -> dict[str, Tensor]:
        """In the types that they are stored in."""
        weights = {}
        for name in self._files:
            with _opened(self.folder / name) as file:
                for key in file.keys():  # noqa: SIM118
                    ours = key.removeprefix(ADAPTER_PREFIX).removeprefix("model.")
                    if not key.endswith("rotary_emb.inv_freq"):  # Old models store what the config implies.
                        weights[ours] = file.get_tensor(key)
        if self._is_adapter:
            weights = self._merged_into_base(weights)
        if self.architecture.tie_embeddings and HEAD in weights:
            head = weights.pop(HEAD)
            if not torch.equal(head, weights.setdefault(EMBEDDING, head)):
                raise UserError(f"{self.name} sets tie_word_embeddings, but its head is not its embedding.")
        self._check(weights)
        return weights

    def _merged_into_base(self, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
        config = storage.read_json(self.folder / ADAPTER_CONFIG)
        try:
            base = StoredModel(config["base_model_name_or_path"])
        except UserError as error:
            raise UserError(f"{self.name} is an adapter, and its base can't be opened: {error}") from None
        if base.fingerprint != read_record(self.folder / ADAPTER_FILE)["base"]:
            raise UserError(
                f"{base.name} has changed since {self.name} was trained on it. The run's best/ and final/ "
                "don't depend on it."
            )
        return merged(with_room(base.weights(), self.architecture.vocab_size), adapter, config)

    def _check(self, weights: dict[str, Tensor]) -> None:
        shapes = weight_shapes(self.architecture)
        for name in sorted(shapes.keys() | weights.keys()):
            if name not in weights:
                raise UserError(f"{self.name} lacks the weight {name}.")
            if weights[name].shape != shapes.get(name):
                found = f"{name} of shape {list(weights[name].shape)}"
                raise UserError(f"{self.name} has a weight {found}, which its config doesn't call for.")
            if weights[name].dtype not in PLAIN_TYPES:
                raise UserError(f"{self.name} is quantized ({weights[name].dtype}). Use the original model.")


def with_room(weights: dict[str, Tensor], vocab_size: int) -> dict[str, Tensor]:
    """Its tables extended with zeros to `vocab_size` rows."""
    tables = {name: weights[name] for name in (EMBEDDING, HEAD) if name in weights}
    return weights | {
        n: torch.nn.functional.pad(t, (0, 0, 0, vocab_size - len(t))) for n, t in tables.items()
    }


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
