"""The settings of a grid, beyond those of its runs."""

from dataclasses import dataclass

from llama_small.config import fields as parse
from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import Checked, setting
from llama_small.config.settings import LengthSettings, ModelSettings, OptimizationSettings, names_in
from llama_small.config.tuning_settings import TuningSettings

DEFAULT_SEEDS, MOST_CELLS = 3, 2000
NEVER_AXES = (
    "data",
    "val_data",
    "held_out",
    "ignore_fields",
    "val_weights",
    "extend",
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


@dataclass(frozen=True)
class GridSettings(Checked):
    seeds: int | None = setting(
        None, parse.count, f"runs of each setting, from --seed on (default: {DEFAULT_SEEDS})"
    )
    jobs: int | None = setting(None, parse.count, "cells at once (default: one for each GPU, or each core)")
    nproc_per_node: int = setting(1, parse.count, "processes in each cell, through torchrun")
    test_data: tuple[str, ...] = setting((), parse.path, "score the winner on this, once", many=True)
    dry_run: bool = setting(False, parse.switch, "print the plan, and train nothing")
