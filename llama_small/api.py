"""llama_small for notebooks. Keywords are the commands' flags, with underscores, and get the same checks.

from llama_small.api import load, train

model = load(train(data="corpus/", max_tokens=1e6))
print(model.generate("Once upon a time", temperature=0), model.evaluate("test.txt"))
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from llama_small.config.data_settings import READING_SETTINGS, DataSettings
from llama_small.config.fields import refuse_unknown
from llama_small.config.generation_settings import GGUF_TYPES, GenerationSettings, ScoringSettings
from llama_small.config.own_code import OwnCode, is_own_code
from llama_small.config.saved import settings_from_config
from llama_small.config.settings import ExecutionSettings, ModelSettings, Settings, names_in
from llama_small.errors import UserError, require
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.generation.generator import Completion, Generator, Prompt
from llama_small.model_io.stored_model import StoredModel

if TYPE_CHECKING:
    from llama_small.evaluation.text_scores import Scores
    from llama_small.run.start import Result

__all__ = ["Completion", "Model", "UserError", "load", "train"]

Location = str | PathLike[str]
ANSWER_TOKENS = 400


class Model:
    def __init__(self, stored: StoredModel, execution: ExecutionSettings) -> None:
        self.stored = stored
        self._execution = execution

    def generate(self, prompt: Prompt = "", *, raw: bool = False, **settings: Any) -> str:
        """The text after a prompt, or the response to a conversation."""
        return "".join(self.stream(prompt, raw=raw, **settings))

    def stream(self, prompt: Prompt = "", *, raw: bool = False, **settings: Any) -> Iterator[str]:
        """The same, as it comes."""
        if (checked := _decoding(settings)).num_samples > 1:
            raise UserError("several samples need `complete`, which keeps them apart.")
        return (update.text for update in self.generator.stream([prompt], checked, raw) if update.text)

    def complete(self, prompts: Iterable[Prompt], *, raw: bool = False, **settings: Any) -> list[Completion]:
        """Many prompts, decoded in batches. Each one's `num_samples` completions come in turn."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        return list(self.generator.complete(listed, _decoding(settings), raw))

    def evaluate(self, *data: Location, **settings: Any) -> "Scores":
        """Over all of the text, or over the responses of examples."""
        from llama_small.evaluation.text_scores import score_files

        refuse_unknown(
            settings,
            [*READING_SETTINGS, *names_in(ScoringSettings), "compile", "micro_batch_size", "cache_dir"],
            "the loss",
        )
        execution = ExecutionSettings.among(vars(self._execution) | settings)
        return score_files(self.stored, _files(data, settings), execution, ScoringSettings.among(settings))

    def check_answers(
        self, task: str, *data: Location, predictions: Location | None = None, **settings: Any
    ) -> dict[str, Any]:
        """Accuracy on gsm8k or game24. One sample is greedy."""
        from llama_small.evaluation.tasks.answers import TASKS
        from llama_small.evaluation.tasks.checked_answers import read_problems, score_task

        known = [*READING_SETTINGS, *names_in(GenerationSettings), "prompt_field", "response_field"]
        known += ["ignore_fields", "cache_dir"]
        refuse_unknown(settings, known, "a task")
        if task not in TASKS:
            raise UserError(f"no task {task!r}: choose from {', '.join(TASKS)}.")
        decoding = GenerationSettings.among({"max_new_tokens": ANSWER_TOKENS} | settings)
        if decoding.num_samples == 1 and "temperature" not in settings:
            decoding = replace(decoding, temperature=0)
        file = _new_file(predictions or time.strftime(f"runs/{task}-%Y%m%d-%H%M%S.jsonl"))
        problems = read_problems(TASKS[task], _files(data, settings), ScoringSettings.among(settings).fields)
        return score_task(self.generator, TASKS[task], problems, decoding, file)

    def export_gguf(self, path: Location, type: str = "f16") -> None:
        require("gguf", "exporting")
        from llama_small.model_io.gguf_file import write_gguf

        if type not in GGUF_TYPES:
            raise UserError(f"no type {type!r}: choose from {', '.join(GGUF_TYPES)}.")
        write_gguf(self.stored, _new_file(path), type)

    @cached_property
    def generator(self) -> Generator:
        device = torch.device(choose_device(self._execution.device))
        return Generator(self.stored, prepare_hardware(replace(self._execution, compile=False), device))


def load(model: Location, *, variant: Any = "none", device: str = "auto", precision: str = "auto") -> Model:
    """A run (its `best/`), a model folder, a checkpoint or a Hub name."""
    reference = ModelSettings(variant=variant).variant
    execution = ExecutionSettings(device=device, precision=precision)
    return Model(
        StoredModel(fspath(model), OwnCode(reference) if is_own_code(reference) else None), execution
    )


def train(config: Location | None = None, **settings: Any) -> "Result":
    """Pretrain or, given `model`, fine-tune. `config` is a JSON file of settings, or a run to repeat."""
    from llama_small.run import start

    return start.train(settings_from_config(Path(config), settings) if config else Settings.of(**settings))


def _decoding(settings: dict[str, Any]) -> GenerationSettings:
    refuse_unknown(settings, names_in(GenerationSettings), "generation")
    return GenerationSettings(**settings)


def _files(data: Iterable[Location], settings: dict[str, Any]) -> DataSettings:
    return DataSettings.among(settings | {"data": [fspath(location) for location in data]})


def _new_file(path: Location) -> Path:
    if (file := Path(path).expanduser()).exists():
        raise UserError(f"{file} exists. Move it, or name another file.")
    return file
