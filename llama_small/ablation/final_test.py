"""Scoring a study's winner, once, on text that played no part in choosing it."""

from dataclasses import replace
from typing import Any

from llama_small import storage
from llama_small.ablation.study import Study
from llama_small.ablation.trials import Trial
from llama_small.config.settings import Settings
from llama_small.data.sources import find_sources, source_to_score
from llama_small.errors import UserError
from llama_small.evaluation.text_scores import score_files
from llama_small.model.stored import StoredModel

TEST_FILE = "test.json"


class FinalTest:
    def __init__(self, locations: tuple[str, ...], settings: Settings) -> None:
        """Finds the files now, so that a mistake comes out before the training."""
        self._settings = settings
        self._data = replace(settings.data, data=locations, weights=(), max_documents=None)
        self._source, (training, validation) = source_to_score(self._data), find_sources(settings.data)
        used = {file.identity for source in filter(None, [*training, validation]) for file in source.files}
        for file in self._source.files:
            if file.identity in used:
                raise UserError(f"--test-data {file.name} is also trained or validated on. Name other text.")

    def score(self, study: Study, winner: Trial) -> None:
        wanted, tuning = {"winner": winner.folder.name, "data": self._source.key}, self._settings.tuning
        if not wanted.items() <= _saved(study).items():
            seq_len = winner.config["requested" if tuning else "settings"]["seq_len"]
            model, fields = StoredModel(str(study.path / "best")), tuning.fields if tuning else None
            scores, _ = score_files(model, self._data, self._settings.execution, seq_len, fields)
            storage.write_json(study.path / TEST_FILE, wanted | {"scores": vars(scores)})


def saved_scores(study: Study, winner: Trial) -> dict[str, float] | None:
    saved = _saved(study)
    return saved["scores"] if saved.get("winner") == winner.folder.name else None


def _saved(study: Study) -> dict[str, Any]:
    return storage.read_json(study.path / TEST_FILE) if (study.path / TEST_FILE).exists() else {}
