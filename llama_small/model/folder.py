"""A model folder, which is a Hugging Face LLaMA folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from llama_small import storage
from llama_small.config.architecture import CONFIG_NAMES, Architecture
from llama_small.errors import UserError
from llama_small.model.transformer import HEAD, Llama
from llama_small.tokenizer.pieces import Tokenizer

WEIGHTS_FILE = "model.safetensors"


def write_model(
    folder: Path,
    architecture: Architecture,
    tokenizer: Tokenizer,
    weights: Mapping[str, Tensor],
    record: dict[str, Any],
) -> None:
    """Fill a new folder. `record` is kept in the weights file, so that the two change together."""
    from llama_small.tokenizer.export import tokenizer_files  # Slow to import, and only saving needs it.

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(architecture, ours) for ours, theirs in CONFIG_NAMES.items()},
        "hidden_act": "silu",
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "dtype": "float32",
    }
    folder.mkdir()
    storage.write_json(folder / "config.json", config)
    for name, content in tokenizer_files(tokenizer, architecture.seq_len).items():
        (folder / name).write_bytes(content)
    write_weights(folder / WEIGHTS_FILE, weights, record)


def stored_name(name: str) -> str:
    return name if name == HEAD else f"model.{name}"


def write_weights(path: Path, weights: Mapping[str, Tensor], record: dict[str, Any]) -> None:
    named = {stored_name(name): weight for name, weight in weights.items()}
    # One entry only: safetensors writes several in a random order, and equal runs must give equal bytes.
    write_tensors(path, named, {"llama_small": json.dumps(record)})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # safetensors makes a private file. Ours follows the umask, like the others that colleagues share.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"can't write {path}: {error}") from None
    path.chmod(mode)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            return dict(json.loads(file.metadata()["llama_small"]))
    except SafetensorError as error:
        raise _damaged(folder, error) from None


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return {
            name.removeprefix("model."): tensor for name, tensor in load_file(folder / WEIGHTS_FILE).items()
        }
    except SafetensorError as error:
        raise _damaged(folder, error) from None


def checkpoints_of(run_folder: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in run_folder.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=lambda path: -int(path.name[5:]))


def load_model(path: Path) -> tuple[Llama, Tokenizer]:
    """Open a model folder, a checkpoint, or a run folder's best model."""
    folder = next(
        (f for f in [path, path / "best", *checkpoints_of(path)] if (f / WEIGHTS_FILE).is_file()), None
    )
    if folder is None:
        raise UserError(f"no model in {path}. Give a run folder that has saved one, or a model folder.")
    config = storage.read_json(folder / "config.json")
    if (
        config.get("model_type") != "llama"
        or config.get("rope_scaling")
        or {*CONFIG_NAMES.values()} - {*config}
    ):
        raise UserError(f"{folder} is not a model that llama_small wrote.")
    architecture = Architecture(**{ours: config[theirs] for ours, theirs in CONFIG_NAMES.items()})
    return Llama.from_weights(architecture, read_weights(folder)), Tokenizer.load(folder)


def _damaged(folder: Path, error: Exception) -> UserError:
    return UserError(f"{folder / WEIGHTS_FILE} is cut short or damaged ({error}).")
