"""The folder of one experiment. Only the first rank touches it, and only while it holds the lock."""

import math
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from llama_small import storage
from llama_small.config.fields import flag_name
from llama_small.config.saved import describe_settings
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import (
    BEST,
    CHECKPOINTS,
    CONFIG_FILE,
    DIVERGENCE_FILE,
    FINAL,
    LOCK_FILE,
    MODEL_CARD,
    SUMMARY_FILE,
    WEIGHTS_FILE,
    checkpoints_of,
)
from llama_small.model_io.stored_model import read_record
from llama_small.model_io.writing import write_model, write_weights
from llama_small.run.checkpoints import complete_checkpoint, read_state
from llama_small.run.model_card import model_card
from llama_small.training.experiment import Experiment

CONTENT_NAMES = {
    "data": "the training tokens",
    "tokenizer": "the tokenizer",
    "validation": "the validation text",
    "base": "the model to start from",
}


def default_folder(experiment: Experiment) -> Path:
    plan, settings = experiment.plan, experiment.settings
    kind = "lora" if plan.lora else "finetune" if settings.tuning else "continued"
    name = kind if settings.base else f"{settings.model.preset}-{plan.recipe}"
    return Path("runs", f"{name}-{plan.scheduler}-{experiment.identity}")


def check_usable(path: Path) -> None:
    """Refuse a path that holds anything but a run."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file. Name a folder.")
    config = path / CONFIG_FILE
    is_run = config.is_file() and "fingerprints" in storage.read_json(config)
    if not is_run and any(p.name != LOCK_FILE and p.name[0] != "." for p in path.glob("*")):
        raise UserError(f"--out {path} holds files that are not a run's. Name a new or empty folder.")


class RunFolder:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path, self._experiment, self._plan = path, experiment, experiment.plan
        self._lock = filelock.FileLock(path / LOCK_FILE)

    def claim(self, execution: dict[str, Any]) -> dict[str, Any] | None:
        """Take the folder for this experiment. Returns its summary if it is already finished."""
        check_usable(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another process is training in {self.path}. Stop it, or pass another --out."
            ) from None
        config = describe_settings(self._experiment.settings, self._plan) | {
            "fingerprints": self._experiment.fingerprints,
            "execution": execution,
            "versions": {name: version(name) for name in ("llama_small", "torch", "sentencepiece", "numpy")},
        }
        if (self.path / CONFIG_FILE).exists():
            self._refuse_another_experiment(storage.read_json(self.path / CONFIG_FILE))
        else:
            storage.write_json(self.path / CONFIG_FILE, config)
        for folder in (self.path, self.path / BEST, self.path / CHECKPOINTS):
            storage.remove_partial_writes(folder)
        (self.path / DIVERGENCE_FILE).unlink(missing_ok=True)
        summary = self.path / SUMMARY_FILE
        return storage.read_json(summary) if summary.exists() else None

    def release(self) -> None:
        self._lock.release()

    def note_divergence(self, step: int, message: str) -> None:
        storage.write_json(self.path / DIVERGENCE_FILE, {"step": step, "message": message})

    def latest_checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        for folder in checkpoints_of(self.path):
            if state := read_state(folder):
                return folder, state
            aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder.parent))
            folder.rename(aside / folder.name)
            say(f"{folder} is damaged: moved it into {aside.name}/, and going back to before it")
        return None

    def best(self) -> dict[str, Any]:
        """The step and validation loss of `best/`."""
        has_best = (self.path / BEST).exists()
        return read_record(self.path / BEST / WEIGHTS_FILE) if has_best else {"step": 0, "val_loss": math.inf}

    def keep_if_best(self, weights: dict[str, Tensor], step: int, scores: dict[str, float]) -> None:
        # The same step comes again after a kill, which may have come before the card was written.
        if (scores["loss"], step) > (self.best()["val_loss"], self.best()["step"]):
            return
        best, record = self.path / BEST, {"step": step, "val_loss": scores["loss"]}
        if best.exists():  # A folder can't be renamed over another, and the model's other files never change.
            with storage.atomically(best / WEIGHTS_FILE) as aside:
                write_weights(aside, weights, record)
        else:
            with storage.atomically(best) as aside:
                self._write_model(aside, weights, record)
        with storage.atomically(best / MODEL_CARD) as aside:
            aside.write_text(model_card(self._experiment, step, scores), encoding="utf-8")

    def save_checkpoint(
        self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        with storage.atomically(self.path / CHECKPOINTS / f"step-{state['step']}") as aside:
            base = {"base": self._experiment.fingerprints["base"]} if self._plan.lora else {}
            self._write_model(aside, weights, {"step": state["step"], **base}, self._experiment.adapter)
            complete_checkpoint(aside, optimizer_state, state)
        for old in checkpoints_of(self.path)[self._experiment.settings.run.keep :]:
            storage.remove(old)

    def finish(self, weights: dict[str, Tensor], summary: dict[str, Any]) -> None:
        if (self.path / FINAL).exists():  # Left by a kill just before the summary.
            storage.remove(self.path / FINAL)
        with storage.atomically(self.path / FINAL) as aside:
            self._write_model(
                aside, weights, {"step": summary["steps"], "val_loss": summary["final_val_loss"]}
            )
        storage.write_json(self.path / SUMMARY_FILE, summary)

    def _write_model(
        self, folder: Path, weights: dict[str, Tensor], record: dict[str, Any], adapter: Any = None
    ) -> None:
        write_model(
            folder, self._plan.architecture, self._experiment.data.tokenizer, weights, record, adapter
        )

    def _refuse_another_experiment(self, saved: dict[str, Any]) -> None:
        mine, values = self._experiment.fingerprints, {"lora": None} | self._plan.as_settings()
        differences = [
            label for n, label in CONTENT_NAMES.items() if saved["fingerprints"].get(n) != mine.get(n)
        ]
        for name, value in values.items():
            if ((before := saved["settings"].get(name)) or None) != (value or None):
                label = {"max_steps": "steps", "warmup": "warmup steps"}.get(name, flag_name(name))
                differences.append(f"{label} ({before} there, {value} here)")
        if differences:
            raise UserError(
                f"{self.path} holds another experiment. What differs: {', '.join(differences)}. "
                "Pass another --out."
            )
