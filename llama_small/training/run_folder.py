"""The folder of one experiment. Only the first rank touches it, and only while it holds the lock."""

import dataclasses
import math
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from llama_small import storage
from llama_small.config.fields import flag_name
from llama_small.config.plan import Plan
from llama_small.config.saved import describe_settings
from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.data.cache import fingerprint
from llama_small.data.corpus import Corpus
from llama_small.data.selection import RUN_FOLDER_MARK
from llama_small.errors import UserError
from llama_small.model.folder import WEIGHTS_FILE, checkpoints_of, read_record, write_model, write_weights
from llama_small.training.checkpoints import complete_checkpoint, read_state

CONTENT_NAMES = {
    "data": "the training tokens",
    "tokenizer": "the tokenizer",
    "validation": "the validation text",
}


def default_folder(settings: Settings, plan: Plan, corpus: Corpus) -> Path:
    identity = fingerprint(dataclasses.asdict(plan), corpus.fingerprints)
    return Path("runs", f"{settings.model.preset}-{plan.recipe}-{plan.scheduler}-{identity[:8]}")


def check_usable(path: Path) -> None:
    """Refuse a path that holds anything but a run."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file. Name a folder.")
    config = path / "config.json"
    is_run = config.is_file() and "fingerprints" in storage.read_json(config)
    if not is_run and any(p.name != RUN_FOLDER_MARK and p.name[0] != "." for p in path.glob("*")):
        raise UserError(f"--out {path} holds files that are not a run's. Name a new or empty folder.")


class RunFolder:
    def __init__(self, path: Path, plan: Plan, corpus: Corpus, keep: int) -> None:
        self.path, self._plan, self._corpus, self._keep = path, plan, corpus, keep
        self._lock = filelock.FileLock(path / RUN_FOLDER_MARK)

    def claim(self, settings: Settings, execution: dict[str, Any]) -> dict[str, Any] | None:
        """Take the folder for this experiment. Returns its summary if it is already finished."""
        check_usable(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another process is training in {self.path}. Stop it, or pass another --out."
            ) from None
        config = describe_settings(settings, self._plan) | {
            "fingerprints": self._corpus.fingerprints,
            "execution": execution,
            "versions": {name: version(name) for name in ("llama_small", "torch", "sentencepiece", "numpy")},
        }
        if (self.path / "config.json").exists():
            self._refuse_another_experiment(storage.read_json(self.path / "config.json"))
        else:
            storage.write_json(self.path / "config.json", config)
        for folder in (self.path, self.path / "best", self.path / "checkpoints"):
            storage.remove_partial_writes(folder)
        summary = self.path / "summary.json"
        return storage.read_json(summary) if summary.exists() else None

    def release(self) -> None:
        self._lock.release()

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
        has_best = (self.path / "best").exists()
        return read_record(self.path / "best") if has_best else {"step": 0, "val_loss": math.inf}

    def keep_if_best(self, weights: dict[str, Tensor], step: int, val_loss: float) -> None:
        if val_loss >= self.best()["val_loss"]:
            return
        best, record = self.path / "best", {"step": step, "val_loss": val_loss}
        if best.exists():  # A folder can't be renamed over another, and its other files never change.
            with storage.atomically(best / WEIGHTS_FILE) as aside:
                write_weights(aside, weights, record)
        else:
            with storage.atomically(best) as aside:
                self._write_model(aside, weights, record)

    def save_checkpoint(
        self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        with storage.atomically(self.path / "checkpoints" / f"step-{state['step']}") as aside:
            self._write_model(aside, weights, {"step": state["step"]})
            complete_checkpoint(aside, optimizer_state, state)
        for old in checkpoints_of(self.path)[self._keep :]:
            storage.remove(old)

    def finish(self, weights: dict[str, Tensor], summary: dict[str, Any]) -> None:
        if (self.path / "final").exists():  # Left by a kill just before the summary.
            storage.remove(self.path / "final")
        with storage.atomically(self.path / "final") as aside:
            self._write_model(
                aside, weights, {"step": summary["steps"], "val_loss": summary["final_val_loss"]}
            )
        storage.write_json(self.path / "summary.json", summary)

    def _write_model(self, folder: Path, weights: dict[str, Tensor], record: dict[str, Any]) -> None:
        write_model(folder, self._plan.architecture, self._corpus.tokenizer, weights, record)

    def _refuse_another_experiment(self, saved: dict[str, Any]) -> None:
        differences = [
            CONTENT_NAMES[name]
            for name, value in self._corpus.fingerprints.items()
            if saved["fingerprints"][name] != value
        ]
        for name, value in self._plan.as_settings().items():
            if (before := saved["settings"][name]) != value:
                label = {"max_steps": "steps", "warmup": "warmup steps"}.get(name, flag_name(name))
                differences.append(f"{label} ({before} there, {value} here)")
        if differences:
            raise UserError(
                f"{self.path} holds another experiment. What differs: {', '.join(differences)}. "
                "Pass another --out."
            )
