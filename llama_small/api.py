"""llama_small for notebooks. Keywords are the commands' flags, with underscores, and get the same checks.

from llama_small.api import load, train

model = load(train(data="corpus/", max_tokens=1e6))
print(model.generate("Once upon a time", temperature=0), model.evaluate("test.txt"))
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch

from llama_small.config.data_settings import READING_SETTINGS, DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.fields import refuse_unknown
from llama_small.config.generation_settings import (
    ANSWER_TOKENS,
    GGUF_TYPES,
    LIKELIHOOD_TASKS,
    GenerationSettings,
    ScoringSettings,
)
from llama_small.config.own_code import OwnCode, is_own_code
from llama_small.config.saved import settings_from
from llama_small.config.settings import ModelSettings, names_in
from llama_small.console import each_message_once, say
from llama_small.errors import UserError, require
from llama_small.evaluation.model_lists import list_models
from llama_small.evaluation.scorer import Scorer, TextScore, with_contexts
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.file_names import DEFAULT_RUNS
from llama_small.generation.generator import Completion, Generator, Prompt
from llama_small.model_io.stored_model import StoredModel

if TYPE_CHECKING:
    from llama_small.comparison.report import Outcome
    from llama_small.evaluation.text_scores import Scores
    from llama_small.run.start import Result

__all__ = ["Completion", "Model", "TextScore", "UserError", "ablate", "evaluate", "load", "train"]

Location = str | PathLike[str]
EVALUATION_SETTINGS = (*READING_SETTINGS, "cache_dir", "compile")


class Model:
    def __init__(self, stored: StoredModel, execution: ExecutionSettings) -> None:
        self.stored = stored
        self._execution = execution

    def generate(self, prompt: Prompt = "", *, raw: bool = False, **settings: Any) -> str:
        """The text after a prompt, or the response to a conversation."""
        return "".join(self.stream(prompt, raw=raw, **settings))

    def stream(self, prompt: Prompt = "", *, raw: bool = False, **settings: Any) -> Iterator[str]:
        """The same, as it comes."""
        decoding = _decoding(settings)
        if decoding.num_samples > 1:
            raise UserError("several samples need `complete`, which keeps them apart.")
        return (update.text for update in self.generator.stream([prompt], decoding, raw) if update.text)

    def complete(self, prompts: Iterable[Prompt], *, raw: bool = False, **settings: Any) -> list[Completion]:
        """Many prompts, decoded in batches. Each one's `num_samples` completions come in turn."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        return list(self.generator.complete(listed, _decoding(settings), raw))

    def score(self, texts: Iterable[str], context: str | Iterable[str] = "") -> list[TextScore]:
        """After the start token and `context`, which is one for all or one for each. No end token follows."""
        continuations = with_contexts(texts, context)
        return [self._scorer.spelled(scored) for scored in self._scorer.score(continuations)]

    @overload
    def evaluate(self, *data: Location, task: None = None, **settings: Any) -> "Scores": ...

    @overload
    def evaluate(self, *data: Location, task: str, **settings: Any) -> dict[str, Any]: ...

    def evaluate(self, *data: Location, task: str | None = None, **settings: Any) -> Any:
        """The loss over all of the text, or over the responses of examples. With `task`, `check_answers`."""
        if task is not None:
            return self.check_answers(task, *data, **settings)
        from llama_small.evaluation.text_scores import score_files

        known = [*EVALUATION_SETTINGS, *names_in(ScoringSettings), "micro_batch_size"]
        refuse_unknown(settings, known, "the loss")
        execution = ExecutionSettings.among(vars(self._execution) | settings)
        return score_files(self.stored, _files(data, settings), execution, ScoringSettings.among(settings))

    def check_answers(self, task: str, *data: Location, **settings: Any) -> dict[str, Any]:
        """The accuracy on a task, whose answers are ranked by likelihood or else generated."""
        if task not in LIKELIHOOD_TASKS:
            return self._generate_answers(task, _files(data, settings), settings)
        from llama_small.evaluation.tasks.questions import read_questions
        from llama_small.evaluation.tasks.ranked_answers import score_questions

        refuse_unknown(settings, EVALUATION_SETTINGS, f"--task {task}")
        questions = read_questions(task, _files(data, settings))
        return score_questions(Scorer(self.stored, self._execution), questions)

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

    @cached_property
    def _scorer(self) -> Scorer:
        # An accuracy averages the rounding of bf16 away. A single token's surprisal would show it.
        precision = "fp32" if self._execution.precision == "auto" else self._execution.precision
        return Scorer(self.stored, replace(self._execution, precision=precision))

    def _generate_answers(self, task: str, data: DataSettings, settings: dict[str, Any]) -> dict[str, Any]:
        from llama_small.evaluation.tasks.answers import TASKS
        from llama_small.evaluation.tasks.checked_answers import read_problems, score_task

        if task not in TASKS:
            raise UserError(f"no task {task!r}: choose from {', '.join([*LIKELIHOOD_TASKS, *TASKS])}.")
        fields = ["prompt_field", "response_field", "ignore_fields"]
        known = [*EVALUATION_SETTINGS, *names_in(GenerationSettings), *fields, "predictions"]
        refuse_unknown(settings, known, f"--task {task}")
        decoding = GenerationSettings.among({"max_new_tokens": ANSWER_TOKENS} | settings)
        if decoding.num_samples == 1 and "temperature" not in settings:
            decoding = replace(decoding, temperature=0)
        predictions = _new_file(settings.get("predictions") or _unused_predictions_file(task))
        problems = read_problems(TASKS[task], data, ScoringSettings.among(settings).fields)
        return score_task(self.generator, TASKS[task], problems, decoding, predictions)


def load(model: Location, *, variant: Any = "none", device: str = "auto", precision: str = "auto") -> Model:
    """A run (its `best/`), a model folder, a checkpoint or a Hub name."""
    execution = ExecutionSettings(device=device, precision=precision)
    return Model(StoredModel(fspath(model), _own_code(variant)), execution)


def evaluate(
    models: Location | Iterable[Location],
    *data: Location,
    snapshots: bool = False,
    variant: Any = "none",
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> list[dict[str, Any]]:
    """A record of `Model.evaluate` for each model or, with `snapshots`, for each snapshot of each run."""
    execution = ExecutionSettings(device=device, precision=precision)
    names = [models] if isinstance(models, str | PathLike) else models
    listed = list_models([fspath(name) for name in names], snapshots, _own_code(variant))
    if len(listed) > 1 and settings.get("predictions"):
        raise UserError("--predictions holds one model's answers. Drop it, and each gets a file of its own.")
    records = []
    tokenizers = set()
    with each_message_once(set()):
        for stored, naming in listed:
            if len(listed) > 1:
                say(f"Scoring {stored.name}")
            scores = Model(stored, execution).evaluate(*data, **settings)
            records.append(naming | (scores if isinstance(scores, dict) else vars(scores)))
            tokenizers.add(stored.tokenizer.fingerprint)
    if len(tokenizers) > 1 and "loss" in records[0]:
        say("These models have different tokenizers, so only their bits per byte can be compared.")
    return records


def train(config: Location | None = None, *, dry_run: bool = False, **settings: Any) -> "Result":
    """Pretrain or, given `model`, fine-tune. `config` is a JSON file of settings, or a run to repeat.

    `texts` and `val_texts` take strings or records that are in memory, in place of `data` and `val_data`.
    """
    from llama_small.run import start

    checked = settings_from(Path(config) if config else None, _as_flags(config, settings))
    return start.dry_run(checked) if dry_run else start.train(checked)


def ablate(config: Location | None = None, **settings: Any) -> "Outcome":
    """Train a grid and judge it. It takes what `train` does, and a list of values makes an axis."""
    from llama_small.ablation import sweep

    return sweep.ablate(config, **_as_flags(config, settings))


def _as_flags(config: Location | None, settings: dict[str, Any]) -> dict[str, Any]:
    """With paths in place of texts in memory, and of runs such as in `model=run`."""
    from llama_small.data.texts_in_memory import with_texts_saved

    saved = with_texts_saved(config, settings)
    return {name: fspath(value) if isinstance(value, PathLike) else value for name, value in saved.items()}


def _own_code(variant: Any) -> OwnCode | None:
    reference = ModelSettings(variant=variant).variant
    return OwnCode(reference) if is_own_code(reference) else None


def _decoding(settings: dict[str, Any]) -> GenerationSettings:
    refuse_unknown(settings, names_in(GenerationSettings), "generation")
    return GenerationSettings(**settings)


def _files(data: Iterable[Location | Sequence[Location]], settings: dict[str, Any]) -> DataSettings:
    lists = [[one] if isinstance(one, str | PathLike) else one for one in data]
    return DataSettings.among(settings | {"data": [fspath(location) for one in lists for location in one]})


def _unused_predictions_file(task: str) -> Path:
    name = time.strftime(f"{task}-%Y%m%d-%H%M%S.jsonl")
    file = Path(DEFAULT_RUNS, name)
    number = 1
    while file.exists():  # Several small models may be scored within a second.
        number += 1
        file = Path(DEFAULT_RUNS, f"{number}-{name}")
    return file


def _new_file(path: Location) -> Path:
    file = Path(path).expanduser()
    if file.exists():
        raise UserError(f"{file} exists. Move it, or name another file.")
    return file
