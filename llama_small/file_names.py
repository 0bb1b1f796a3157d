"""Every name that we write, and what tells a run folder."""

import re
from pathlib import Path

# A model folder.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_JSON = "tokenizer.json"
SENTENCE_PIECE_FILE = "tokenizer.model"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
MODEL_CARD = "README.md"

# A checkpoint is a model folder with these.
OPTIMIZER_FILE = "optimizer.safetensors"
STATE_FILE = "state.json"

# A run folder, which has a CONFIG_FILE too.
LOCK_FILE = "run.lock"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
DIVERGENCE_FILE = "diverged.json"
BEST = "best"
FINAL = "final"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
TENSORBOARD = "tensorboard"
OWN_CODE = "source"
DEFAULT_RUNS = "runs"

# A study, and a report.
STUDY_FILE = "study.json"
TEST_FILE = "test.json"
CELLS = "cells"
LOGS = "logs"
RESULTS_JSON = "results.json"
RESULTS_CSV = "results.csv"
REPORT_PAGE = "report.html"
HPARAMS = "hparams"

# The token cache.
MANIFEST = "manifest.json"
CACHE_ENTRY = re.compile(r"(validation|tokenizer|tokens|texts)-[0-9a-f]{24}")


def is_run_folder(folder: Path) -> bool:
    """A model folder has a config.json too, but no fingerprints in it."""
    config = folder / CONFIG_FILE
    return config.is_file() and b'"fingerprints"' in config.read_bytes()


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / CHECKPOINTS / f"step-{step}"


def snapshot_folder(run_folder: Path, step: int) -> Path:
    return run_folder / SNAPSHOTS / f"step-{step}"


def checkpoints_of(run_folder: Path) -> list[Path]:
    """The newest first."""
    return _by_step(run_folder / CHECKPOINTS)[::-1]


def snapshots_of(run_folder: Path) -> list[Path]:
    """The oldest first."""
    return _by_step(run_folder / SNAPSHOTS)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _by_step(parent: Path) -> list[Path]:
    return sorted(
        (path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=step_of
    )
