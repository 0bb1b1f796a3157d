"""The folder of one experiment. Only the first rank touches it, and only while it holds the lock."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from llama_small import __version__, storage
from llama_small.config.identity import Config, differences, edited_files, release_of
from llama_small.config.model_config import config_of
from llama_small.config.own_code import is_own_code
from llama_small.config.saved import read_run_config
from llama_small.console import say
from llama_small.errors import DivergedError, UserError
from llama_small.file_names import (
    BEST,
    CHECKPOINTS,
    CONFIG_FILE,
    DEFAULT_RUNS,
    DIVERGENCE_FILE,
    FINAL,
    LOCK_FILE,
    MODEL_CARD,
    OWN_CODE,
    SNAPSHOTS,
    SUMMARY_FILE,
    WEIGHTS_FILE,
    checkpoint_folder,
    checkpoints_of,
    is_run_folder,
    snapshot_folder,
)
from llama_small.model_io.stored_model import read_record
from llama_small.model_io.writing import write_model, write_weights
from llama_small.run.checkpoints import RunState, complete_checkpoint, read_state
from llama_small.run.model_card import model_card
from llama_small.training.experiment import Experiment


def default_folder(experiment: Experiment) -> Path:
    plan = experiment.plan
    settings = experiment.settings
    if plan.lora:
        kind = "lora"
    elif settings.base:
        kind = "finetune" if settings.tuning else "continued"
    else:
        size = (settings.repeats or settings).length.time or settings.model.preset
        kind = f"{size}-{plan.recipe}"
    scheduler = "own" if is_own_code(plan.scheduler) else plan.scheduler
    path = Path(DEFAULT_RUNS, f"{kind}-{scheduler}-{experiment.identity}")
    if not path.exists():
        for other, config in candidate_runs(out=None):
            if not differences(config, experiment.config):
                say(f"This is a new run: {other} has its settings, but {_other_code(config, experiment)}.")
    return path


def candidate_runs(out: Path | None) -> Iterator[tuple[Path, Config]]:
    """The runs that a command could mean."""
    if out:
        if is_run_folder(out):
            yield out, read_run_config(out)
        return
    for folder in sorted(Path(DEFAULT_RUNS).glob("*-*-*")):
        try:
            if is_run_folder(folder):
                yield folder, read_run_config(folder)
        except (UserError, OSError):  # Another run's fault must not stop this one.
            continue


def check_usable(path: Path) -> None:
    """Refuse a path that holds anything but a run."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file. Name a folder.")
    has_files = any(entry.name != LOCK_FILE and entry.name[0] != "." for entry in path.glob("*"))
    if has_files and not is_run_folder(path):
        raise UserError(f"--out {path} holds files that are not a run's. Name a new or empty folder.")


def check_same_experiment(path: Path, experiment: Experiment) -> None:
    if not is_run_folder(path):
        return
    saved = read_run_config(path)
    if found := differences(saved, experiment.config):
        raise UserError(
            f"{path} holds another experiment. What differs: {', '.join(found)}. Pass another --out."
        )
    if edited_files(saved, experiment.config):
        raise UserError(
            f"{path} holds another experiment: {_other_code(saved, experiment)}. "
            "Pass another --out, or go back to that code."
        )


def _other_code(saved: Config, experiment: Experiment) -> str:
    if (release := release_of(saved)) != __version__:
        return f"release {release} trained it"
    return f"{', '.join(edited_files(saved, experiment.config))} changed after it began"


class RunFolder:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path = path
        self._experiment = experiment
        self._lock = filelock.FileLock(path / LOCK_FILE)

    def summary(self) -> dict[str, Any] | None:
        """If the run is finished. Nothing changes after that, so it takes no lock."""
        file = self.path / SUMMARY_FILE
        return storage.read_json(file) if file.exists() else None

    def lock(self) -> None:
        check_usable(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"another process is training in {self.path}. Stop it, or pass another --out."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def begin(self, execution: dict[str, Any]) -> None:
        """Record the experiment, and clear away what an earlier attempt left half done."""
        if not (self.path / CONFIG_FILE).exists():
            versions = {name: version(name) for name in ("torch", "sentencepiece", "numpy")}
            place = {"execution": execution, "versions": {"llama_small": __version__, **versions}}
            storage.write_json(self.path / CONFIG_FILE, self._experiment.config | place)
        for folder in (self.path, self.path / BEST, self.path / CHECKPOINTS, self.path / SNAPSHOTS):
            storage.remove_partial_writes(folder)
        (self.path / DIVERGENCE_FILE).unlink(missing_ok=True)
        if self._experiment.request.own_code and not (self.path / OWN_CODE).exists():
            with storage.atomically(self.path / OWN_CODE) as aside:
                self._copy_own_code(aside)

    def note_divergence(self, step: int, error: DivergedError) -> None:
        storage.write_json(self.path / DIVERGENCE_FILE, {"step": step, "message": error.reason})

    def latest_checkpoint(self) -> tuple[Path, RunState] | None:
        for folder in checkpoints_of(self.path):
            if state := read_state(folder):
                return folder, state
            aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder.parent))
            storage.rename(folder, aside / folder.name)
            say(f"{folder} is damaged: moved it into {aside.name}/, and going back to before it")
        return None

    def best(self) -> dict[str, Any]:
        """The step and validation loss of `best/`, if there is one."""
        weights_file = self.path / BEST / WEIGHTS_FILE
        return read_record(weights_file) if weights_file.exists() else {}

    def keep_if_best(self, weights: dict[str, Tensor], step: int, scores: dict[str, float]) -> None:
        best = self.best()
        # The same step comes again after a kill, which may have come before the card was written.
        if not best or (scores["loss"], step) <= (best["val_loss"], best["step"]):
            self.write_best(weights, step, scores)

    def write_best(self, weights: dict[str, Tensor], step: int, scores: dict[str, float]) -> None:
        folder = self.path / BEST
        record = {"step": step, "val_loss": scores["loss"]}
        if (
            folder.exists()
        ):  # A folder can't be renamed over another, and the model's other files never change.
            with storage.atomically(folder / WEIGHTS_FILE) as aside:
                write_weights(aside, weights, record)
        else:
            with storage.atomically(folder) as aside:
                self._write_model(aside, weights, record)
        with storage.atomically(folder / MODEL_CARD) as aside:
            aside.write_text(model_card(self._experiment, step, scores), encoding="utf-8")

    def save_checkpoint(
        self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], state: RunState
    ) -> None:
        record: dict[str, Any] = {"step": state.step}
        if self._experiment.adapter:
            record["base"] = self._experiment.fingerprints["base"]
        with storage.atomically(checkpoint_folder(self.path, state.step)) as aside:
            self._write_model(aside, weights, record, self._experiment.adapter)
            complete_checkpoint(aside, optimizer_state, state)
        for old in checkpoints_of(self.path)[self._experiment.settings.run.keep :]:
            with suppress(PermissionError):  # Windows keeps a checkpoint that someone has open.
                storage.remove(old)

    def save_snapshot(self, trained: dict[str, Tensor], step: int) -> None:
        folder = snapshot_folder(self.path, step)
        if folder.exists():  # The step came before, in work that a kill undid.
            storage.remove(folder)
        with storage.atomically(folder) as aside:
            self._write_model(aside, self._experiment.whole_model(trained), {"step": step})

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
        experiment = self._experiment
        config = config_of(experiment.architecture, experiment.changes)
        write_model(folder, config, experiment.data.tokenizer, weights, record, adapter)

    def _copy_own_code(self, folder: Path) -> None:
        folder.mkdir()
        for setting, code in self._experiment.request.own_code.items():
            for name, source in code.sources.items():
                (folder / setting / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / setting / name).write_bytes(source)
