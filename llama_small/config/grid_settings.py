"""The settings of a grid, beyond those of its runs."""

from dataclasses import dataclass
from typing import Any

from llama_small.config import fields as parse
from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import Checked, OneOf, setting
from llama_small.config.generation_settings import LIKELIHOOD_TASKS
from llama_small.config.settings import LengthSettings, ModelSettings, OptimizationSettings, names_in
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError

DEFAULT_SEEDS = 3
MOST_CELLS = 2000
NEVER_AXES = (
    "data",
    "val_data",
    "held_out",
    "ignore_fields",
    "val_weights",
    "extend",
    "read_tokens",
    "add_tokens",
    "lora_targets",
    "chunk_size",
    "cache_dir",
)
# The single-valued settings of an experiment. Those that others follow from come first.
AXES = [
    name
    for name in names_in(TuningSettings, ModelSettings, DataSettings, LengthSettings, OptimizationSettings)
    if name not in NEVER_AXES
]


def _axis(value: Any) -> str:
    name = str(value).replace("-", "_")
    if name not in AXES or name == "seed":
        raise ValueError(f"expected the name of an axis, such as lr, got {value!r}")
    return name


@dataclass(frozen=True)
class GridSettings(Checked):
    seeds: int | None = setting(
        None, parse.count, f"runs of each setting, from --seed on (default: {DEFAULT_SEEDS})"
    )
    best_of: tuple[str, ...] = setting(
        (), _axis, "judge each setting at its own best value of this axis, such as lr", many=True
    )
    resolve: float | None = setting(
        None, parse.positive, "add seeds until each setting is beaten, or within this distance of the first"
    )
    max_seeds: int = setting(20, parse.count, "the most seeds that --resolve gives a setting")
    rank_by: str | None = setting(
        None, parse.text, "one validation source, or loss for all (default: --task's accuracy, or loss)"
    )
    task: str | None = setting(None, OneOf(LIKELIHOOD_TASKS), "score each cell on this task")
    task_data: tuple[str, ...] = setting((), parse.path, "the task's questions", many=True)
    jobs: int | None = setting(None, parse.count, "cells at once (default: what fills the GPUs or the cores)")
    nproc_per_node: int = setting(1, parse.count, "processes in each cell, through torchrun")
    test_data: tuple[str, ...] = setting((), parse.path, "score the winner on this, once", many=True)
    dry_run: bool = setting(False, parse.switch, "print the plan, and train nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.task) != bool(self.task_data):
            raise UserError("--task and --task-data go together: one is the kind, the other its questions.")
