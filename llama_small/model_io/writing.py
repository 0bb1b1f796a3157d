"""Writing a model folder, which is a Hugging Face LLaMA folder, or a PEFT adapter's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from llama_small import storage
from llama_small.file_names import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG_FILE, WEIGHTS_FILE
from llama_small.tokenizer.interface import Tokenizer

ADAPTER_PREFIX = "base_model.model."


def write_model(
    folder: Path,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    weights: Mapping[str, Tensor],
    record: dict[str, Any],
    adapter_config: dict[str, Any] | None = None,
) -> None:
    """Fill a new folder. `record` is kept in the weights file, so that the two change together."""
    stops = sorted(tokenizer.stop_ids)
    ends = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    folder.mkdir()
    storage.write_json(folder / CONFIG_FILE, config | ends | {"dtype": "float32"})
    for name, content in tokenizer.files(config["max_position_embeddings"]).items():
        (folder / name).write_bytes(content)
    if adapter_config:
        (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter_config, indent=2), encoding="utf-8")
    write_weights(folder / (ADAPTER_FILE if adapter_config else WEIGHTS_FILE), weights, record)


def stored_name(name: str, file: str = WEIGHTS_FILE) -> str:
    theirs = name if name.startswith("lm_head.") else f"model.{name}"
    return ADAPTER_PREFIX + theirs if file == ADAPTER_FILE else theirs


def interleaved(weight: Tensor, head_dim: int) -> Tensor:
    """A query or key matrix in which the channels that RoPE pairs are neighbours."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def write_weights(path: Path, weights: Mapping[str, Tensor], record: dict[str, Any]) -> None:
    named = {stored_name(name, path.name): weight for name, weight in weights.items()}
    # transformers 4 refuses metadata without a format.
    write_tensors(path, named, {"format": "pt", "llama_small": json.dumps(record)})
    _sort_metadata(path)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # safetensors makes a private file. Ours follows the umask, like the others that colleagues share.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"can't write {path}: {error}") from None
    path.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """safetensors writes its entries in a random order, and equal runs must give equal bytes."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))
