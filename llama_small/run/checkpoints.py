"""A checkpoint is a model's or an adapter's folder, the optimizer's tensors and `state.json`."""

import dataclasses
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from llama_small import storage
from llama_small.errors import UserError
from llama_small.file_names import ADAPTER_FILE, OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE
from llama_small.model_io.writing import stored_name, write_tensors
from llama_small.training.step import Trainer


@dataclass
class RunState:
    """What a run knows besides its tensors."""

    step: int = 0
    tokens: int = 0
    validated_step: int | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of that step
    first: dict[str, float] = field(default_factory=dict)  # the loss of trained first weights
    sample: str = ""
    speed: dict[str, float] = field(default_factory=dict)


def whole_weights(trainer: Trainer) -> dict[str, Tensor]:
    """All ranks of a split model must call this together, and only the first gets the tensors."""
    return _gathered(trainer, {name: (name, part) for name, part in trainer.weights.items()})


def whole_optimizer_state(trainer: Trainer) -> dict[str, Tensor]:
    saved = {key: part for optimizer in trainer.optimizers for key, part in optimizer.saved().items()}
    saved |= trainer.guard.state
    return _gathered(trainer, {key: (_weight_of(key), part) for key, part in saved.items()})


def complete_checkpoint(folder: Path, optimizer_state: dict[str, Tensor], state: RunState) -> None:
    """Turn a model folder into a checkpoint."""
    write_tensors(folder / OPTIMIZER_FILE, optimizer_state)
    checksums = {path.name: _checksum(path) for path in sorted(folder.glob("*.safetensors"))}
    storage.write_json(folder / STATE_FILE, dataclasses.asdict(state) | {"crc32": checksums})


def read_state(folder: Path) -> RunState | None:
    """None if the checkpoint is damaged."""
    try:
        saved = storage.read_json(folder / STATE_FILE)
        is_whole = all(_checksum(folder / name) == crc for name, crc in saved.pop("crc32").items())
        return RunState(**saved) if is_whole else None
    except storage.NewerFormatError:
        raise
    except (UserError, FileNotFoundError, KeyError, TypeError):
        return None


@torch.no_grad()
def restore(trainer: Trainer, folder: Path, step: int) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder} is not visible from this machine. All nodes must share the run folder.")
    shards = trainer.layout.shards
    weights_file = ADAPTER_FILE if trainer.plan.lora else WEIGHTS_FILE
    weights = load_file(folder / weights_file)
    for name, part in trainer.weights.items():
        part.copy_(shards.part(name, weights[stored_name(name, weights_file)]))
    saved = load_file(folder / OPTIMIZER_FILE)
    mine = {key: shards.part(_weight_of(key), whole) for key, whole in saved.items()}
    for optimizer in trainer.optimizers:
        optimizer.restore(mine)
    trainer.guard.restore(saved)
    trainer.step = step


def _weight_of(state_key: str) -> str:
    return state_key.rpartition(".")[0]


def _gathered(trainer: Trainer, parts: Mapping[str, tuple[str, Tensor]]) -> dict[str, Tensor]:
    """`parts` has, for each key, its weight's name and this rank's part."""
    shards = trainer.layout.shards
    gathered = {}
    for key, (name, part) in parts.items():
        whole = shards.whole(name, part)
        if trainer.layout.world.is_main:
            # A model that was split to fit on its GPUs is put together in the host's memory.
            gathered[key] = (whole.cpu() if shards.split_dims else whole).contiguous()
    return gathered


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
