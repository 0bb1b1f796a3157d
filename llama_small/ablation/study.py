"""A study's folder: a run folder and a log for each cell, the grid, and the winner."""

import dataclasses
import filecmp
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from llama_small import storage
from llama_small.ablation.grid import Cell, Earlier, Grid, Reference
from llama_small.comparison.findings import Findings, analyse
from llama_small.comparison.labels import folder_name
from llama_small.comparison.measures import Question
from llama_small.comparison.trials import Trial, read_trial
from llama_small.config.identity import source_of
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import BEST, CELLS, LOCK_FILE, LOGS, STUDY_FILE, WEIGHTS_FILE


class Study:
    def __init__(self, path: Path) -> None:
        self.path = path
        others = [p for p in path.glob("*") if p.name != LOCK_FILE and not p.name.startswith(".")]
        if path.is_file() or (others and not (path / STUDY_FILE).exists()):
            raise UserError(f"--out {path} holds files that are not a study's. Name a new or empty folder.")

    @property
    def saved(self) -> dict[str, Any]:
        saved = storage.read_json(self.path / STUDY_FILE) if (self.path / STUDY_FILE).exists() else {}
        if saved and not {"references", "cells"} <= saved.keys():
            raise UserError(f"{self.path / STUDY_FILE} is not from a study of llama_small's.")
        return saved

    @property
    def earlier(self) -> Earlier:
        return Earlier(
            [Reference(**values) for values in self.saved.get("references", [])], self._folder_names()
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For everything outside the cells. The lock's name also keeps the folder from being read as data."""
        self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / LOCK_FILE):
            yield

    @contextmanager
    def measured_lengths(self) -> Iterator[dict[str, dict[str, Any]]]:
        """For --time. One command measures, and those that share the study take its word."""
        with self.locked():
            saved: dict[str, Any] = {"references": [], "cells": {}, "lengths": {}} | self.saved
            yield saved["lengths"]
            storage.write_json(self.path / STUDY_FILE, saved)

    def check(self, grid: Grid) -> None:
        """Other code may hold out other text, and its cells are all trained again in any case."""
        experiment = grid.settings[0].experiment
        if self.saved.get("validation") in (None, experiment.fingerprints["validation"]):
            return
        if source_of(experiment.config) in {source_of(t.config) for t in self.trials(self.saved) if t.config}:
            raise UserError(
                f"{self.path} holds a study that was validated on other text. Pass another --out."
            )

    def record(self, grid: Grid, cells: list[Cell], question: Question) -> dict[str, Any]:
        """As study.json has it."""
        references = dict.fromkeys([grid.reference, *self.earlier.references])
        return {
            "validation": grid.settings[0].experiment.fingerprints["validation"],
            "references": [reference._asdict() for reference in references],
            "axes": grid.axes,
            "question": dataclasses.asdict(question),
            "skipped": grid.skipped,
            "lengths": self.saved.get("lengths", {}),
            "cells": {
                name: {"points": cell.points, "seed": cell.seed, "chooses": cell.chooses}
                for name, cell in self.named(cells).items()
            },
        }

    def adopt(self, record: dict[str, Any]) -> None:
        """Make this the study's grid."""
        with self.locked():
            storage.write_json(self.path / STUDY_FILE, record)
            for name in record["cells"]:
                self.folder(name).mkdir(parents=True, exist_ok=True)
            (self.path / LOGS).mkdir(exist_ok=True)

    def named(self, cells: list[Cell]) -> dict[str, Cell]:
        """By their folders' names. A cell keeps the folder that it had when the grid had other axes."""
        earlier = self._folder_names()
        named = {}
        for cell in cells:
            identity = cell.experiment.identity
            named[earlier.get(identity) or folder_name(cell.points[0], cell.seed, identity)] = cell
        return named

    def folder(self, name: str) -> Path:
        return self.path / CELLS / name

    def log(self, name: str) -> Path:
        return self.path / LOGS / f"{name}.log"

    def failure(self, name: str) -> Path:
        return self.path / LOGS / f"{name}.failed"

    def claim(self, name: str) -> filelock.BaseFileLock | None:
        """The cell's lock, unless someone is training it. A lock ends with its process."""
        claim = filelock.FileLock(self.path / LOGS / f".{name}.lock", timeout=0)
        try:
            claim.acquire()
            with filelock.FileLock(self.folder(name) / LOCK_FILE, timeout=0):
                return claim
        except filelock.Timeout:
            claim.release()
            return None

    def task_scores(self, name: str, key: str) -> Path:
        return self.path / LOGS / f"{name}.{key[:8]}.json"

    def trials(self, record: dict[str, Any]) -> list[Trial]:
        task = record.get("question", {}).get("task")
        trials = []
        for name, cell in record.get("cells", {}).items():
            trial = dataclasses.replace(read_trial(self.folder(name)), **cell)
            if trial.status in ("unfinished", "not started") and self.failure(name).exists():
                trial.status = "failed"
                trial.message = self.failure(name).read_text("utf-8")
            if task and self.task_scores(name, task["key"]).exists():
                trial.task_scores = storage.read_json(self.task_scores(name, task["key"]))
            trials.append(trial)
        return trials

    def findings(self, record: dict[str, Any]) -> Findings:
        return analyse(self.trials(record), record["skipped"], Question(**record.get("question", {})))

    def keep_best(self, winner: Trial | None) -> None:
        best = self.path / BEST
        source = winner.folder / BEST if winner else None
        if source and (not source.exists() or _has_same_weights(best, source)):
            return
        if best.exists():
            if any(_is_copy(best, cell) for cell in self.path.glob(f"{CELLS}/*/{BEST}")):
                storage.remove(best)
            else:
                kept = best.rename(Path(tempfile.mkdtemp(prefix="earlier-", dir=self.path), BEST))
                say(f"The earlier best/ holds what no cell does, so it is now {kept}")
        if source:
            with storage.atomically(best) as aside:
                shutil.copytree(source, aside)

    def _folder_names(self) -> dict[str, str]:
        """By their experiments' identities."""
        return {folder.name.rpartition("_")[2]: folder.name for folder in self.path.glob(f"{CELLS}/*")}


def _is_copy(folder: Path, original: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return filecmp.cmpfiles(folder, original, names, shallow=False)[0] == names


def _has_same_weights(first: Path, second: Path) -> bool:
    files = first / WEIGHTS_FILE, second / WEIGHTS_FILE
    return all(file.is_file() for file in files) and filecmp.cmp(*files, shallow=False)
