"""A checkpoint is a model's or an adapter's folder, the optimizer's tensors and `state.json`."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from llama_small import storage
from llama_small.errors import UserError
from llama_small.file_names import ADAPTER_FILE, OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE
from llama_small.model_io.writing import stored_name, write_tensors
from llama_small.training.step import Trainer


def whole_weights(trainer: Trainer) -> dict[str, Tensor]:
    """Those that are trained. All ranks must call this together, and only the first gets the tensors."""
    return _gathered(trainer, ((name, name, part) for name, part in trainer.weights.items()))


def whole_optimizer_state(trainer: Trainer) -> dict[str, Tensor]:
    return _gathered(trainer, _optimizer_parts(trainer))


def complete_checkpoint(folder: Path, optimizer_state: dict[str, Tensor], state: dict[str, Any]) -> None:
    """Turn a model folder into a checkpoint."""
    write_tensors(folder / OPTIMIZER_FILE, optimizer_state)
    checksums = {path.name: _checksum(path) for path in sorted(folder.glob("*.safetensors"))}
    storage.write_json(folder / STATE_FILE, {**state, "crc32": checksums})


def read_state(folder: Path) -> dict[str, Any] | None:
    """The checkpoint's counters, or None if it is damaged."""
    try:
        state = storage.read_json(folder / STATE_FILE)
        is_whole = all(_checksum(folder / name) == crc for name, crc in state.pop("crc32").items())
    except storage.NewerFormatError:
        raise
    except (UserError, FileNotFoundError, KeyError):
        return None
    return state if is_whole else None


@torch.no_grad()
def restore(trainer: Trainer, folder: Path, step: int) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder} is not visible from this machine. All nodes must share the run folder.")
    weights_file = ADAPTER_FILE if trainer.plan.lora else WEIGHTS_FILE
    weights = ((stored_name(name, weights_file), name, part) for name, part in trainer.weights.items())
    for file_name, parts in [(weights_file, weights), (OPTIMIZER_FILE, _optimizer_parts(trainer))]:
        with safe_open(folder / file_name, "pt") as file:
            for key, name, part in parts:
                part.copy_(trainer.layout.shards.part(name, file.get_tensor(key)))
    trainer.step = step


def _optimizer_parts(trainer: Trainer) -> Iterator[tuple[str, str, Tensor]]:
    """The key in the file, the weight's name, and this rank's part."""
    for optimizer in trainer.optimizers:
        for kind, tensors in optimizer.state.items():
            yield from ((f"{name}.{kind}", name, part) for name, part in tensors.items())


def _gathered(trainer: Trainer, parts: Iterator[tuple[str, str, Tensor]]) -> dict[str, Tensor]:
    shards, gathered = trainer.layout.shards, {}
    for key, name, part in parts:
        whole = shards.whole(name, part)
        if trainer.layout.world.is_main:
            # A model that was split to fit on its GPUs is put together in the host's memory.
            gathered[key] = whole.cpu().contiguous() if shards.split_dims else whole
    return gathered


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
