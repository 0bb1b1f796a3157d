"""Scores beyond validation: each cell's on a task, and the winner's on text that didn't choose it."""

import hashlib
from dataclasses import replace
from typing import Any

from llama_small import storage
from llama_small.ablation.grid import Grid
from llama_small.ablation.study import Study
from llama_small.comparison.findings import Findings
from llama_small.comparison.labels import label, shareable
from llama_small.comparison.trials import Trial
from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import ScoringSettings
from llama_small.config.own_code import OwnCode
from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.evaluation.scorer import Scorer
from llama_small.evaluation.tasks.questions import read_questions
from llama_small.evaluation.tasks.ranked_answers import score_questions
from llama_small.evaluation.text_scores import score_files
from llama_small.file_names import BEST, TEST_FILE
from llama_small.model_io.stored_model import StoredModel
from llama_small.reading.conversations import holds_examples, read_conversations
from llama_small.reading.documents import Reader, Tally
from llama_small.reading.files import DataFile
from llama_small.reading.sources import choose_sources, joined, sources_to_score


class CellTask:
    def __init__(self, kind: str, locations: tuple[str, ...]) -> None:
        """Reads the questions now, so that a mistake comes out before the training."""
        self._data = DataSettings(data=locations)
        self._questions = read_questions(kind, self._data)
        self.description = {"kind": kind, "label": self._questions.label, "key": self._questions.key}

    def check_not_trained_on(self, data: DataSettings) -> None:
        trained = [file for source in choose_sources(data).training for file in source.files]
        for file in joined(sources_to_score(self._data)).files:
            if any(_is_copy(file, other) for other in trained):
                raise UserError(f"--task-data {file.name} is also trained on. Take it out of --data.")

    def score(self, study: Study, trials: list[Trial], grid: Grid) -> None:
        """The best/ of each finished cell, once."""
        execution = grid.settings[0].experiment.settings.execution
        for trial in trials:
            file = study.task_scores(trial.folder.name, self._questions.key)
            with study.locked():
                if trial.status == "finished" and not file.exists():
                    stored = StoredModel(str(trial.folder / BEST), grid.variant_of(trial.config))
                    scores = score_questions(Scorer(stored, execution), self._questions)
                    storage.write_json(file, scores)
                    say(f"{label(trial.points[0])}, seed {trial.seed}: accuracy {scores['accuracy']:.4f}")


class FinalTest:
    def __init__(self, locations: tuple[str, ...], settings: Settings) -> None:
        """Reads the files now, so that a mistake comes out before the training."""
        self._settings = settings
        self._data = replace(settings.data, data=locations, weights=(), val_weights=(), max_documents=None)
        self._source = joined(sources_to_score(self._data))
        sources = choose_sources(replace(settings.data, held_out=()))
        validated = [file for source in sources.validation for file in source.files]
        for file in self._source.files:
            if any(_is_copy(file, other) for other in validated):
                raise UserError(f"--test-data {file.name} is also validated on. Name other text.")
        trained = [file for source in sources.training for file in source.files]
        if all(any(_is_copy(file, test) for test in self._source.files) for file in trained):
            raise UserError(f"--test-data {self._source.name} is all of the training data. Name other text.")
        if not self._count_records():
            raise UserError(f"--test-data {self._source.name} has no text to score.")

    def _count_records(self) -> int:
        files = self._source.files
        fields = self._settings.tuning.fields if self._settings.tuning else None
        if holds_examples(files[0], self._data, fields):
            return sum(1 for _ in read_conversations(files, self._data, fields, Tally()))
        return sum(1 for _ in Reader(files, self._data))

    def score(self, study: Study, winner: Trial, variant: OwnCode | None) -> None:
        wanted = {"winner": winner.folder.name, "data": self._source.key}
        if wanted.items() <= _saved(study).items():
            return
        tuning = self._settings.tuning
        seq_len = winner.config["requested" if tuning else "settings"]["seq_len"]
        # As in validation, overlong examples are counted and left out, however many.
        limits = {"seq_len": seq_len, "max_dropped": 1.0}
        scoring = ScoringSettings.among((vars(tuning) if tuning else {}) | limits)
        stored = StoredModel(str(study.path / BEST), variant)
        scores = score_files(stored, self._data, self._settings.execution, scoring)
        storage.write_json(
            study.path / TEST_FILE, wanted | {"name": self._source.label, "scores": vars(scores)}
        )


def with_test_scores(findings: Findings, study: Study) -> Findings:
    if findings.winner and (saved := _saved(study)).get("winner") == findings.winner.folder.name:
        return replace(findings, test_name=shareable(saved["name"]), test_scores=saved["scores"])
    return findings


def _is_copy(first: DataFile, second: DataFile) -> bool:
    if first.identity == second.identity or first.size != second.size:
        return first.identity == second.identity
    with first.open() as one, second.open() as other:
        return hashlib.file_digest(one, "sha256").digest() == hashlib.file_digest(other, "sha256").digest()


def _saved(study: Study) -> dict[str, Any]:
    return storage.read_json(study.path / TEST_FILE) if (study.path / TEST_FILE).exists() else {}
