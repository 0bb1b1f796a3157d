"""Score a model: its loss on text or on examples' responses, or with --task its accuracy on questions."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llama_small.commands.flags import Parser
from llama_small.config.fields import flag_name
from llama_small.config.generation import GenerationSettings
from llama_small.config.settings import (
    READING_SETTINGS,
    DataSettings,
    ExecutionSettings,
    ModelSettings,
    TuningSettings,
    names_in,
)
from llama_small.errors import UserError
from llama_small.evaluation.answers import TASKS
from llama_small.startup import importing

ANSWER_TOKENS = 400


def main(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate MODEL", __doc__)
    parser.add_model()
    parser.add_argument(
        "--data", nargs="+", required=True, metavar="PATH", help="files, folders, globs or URLs"
    )
    parser.add_argument("--task", choices=TASKS, default=None, help="generate answers, and check them")
    parser.add_argument("--predictions", metavar="PATH", help="with --task: a new file for the answers")
    parser.add_argument(
        "--seq-len", metavar="VALUE", help="tokens in a row (default: the context, up to 2048)"
    )
    parser.add_json()
    parser.add_settings("data", DataSettings, only=READING_SETTINGS)
    parser.add_settings("examples", TuningSettings, only=["prompt_field", "response_field"])
    parser.add_settings(
        "execution", ExecutionSettings, only=["device", "precision", "compile", "micro_batch_size"]
    )
    parser.add_settings(
        f"decoding, with --task (greedy for one sample, and {ANSWER_TOKENS} tokens)", GenerationSettings
    )
    flags = parser.given(arguments)
    scores = _accuracy(flags) if flags["task"] else _likelihood(flags)
    lines = (f"{name.replace('_', ' '):<15}{_formatted(name, value)}" for name, value in scores.items())
    print(json.dumps(scores) if flags["json"] else "\n".join(lines))


def _likelihood(flags: dict[str, Any]) -> dict[str, Any]:
    if unused := [name for name in ["predictions", *names_in(GenerationSettings)] if name in flags]:
        raise UserError(f"{flag_name(unused[0])} has no effect without --task.")
    data, execution, fields = (
        DataSettings.among(flags),
        ExecutionSettings.among(flags),
        TuningSettings.among(flags).fields,
    )
    seq_len = ModelSettings.among(flags).seq_len
    with importing():
        from llama_small.evaluation.text_scores import score_files
        from llama_small.model.stored import StoredModel

    likelihood, tokens = score_files(StoredModel(flags["model"]), data, execution, seq_len, fields)
    return vars(likelihood) | {"tokens": tokens}


def _accuracy(flags: dict[str, Any]) -> dict[str, Any]:
    is_greedy = flags.get("num_samples", "1") == "1"
    settings = GenerationSettings.among(
        {"max_new_tokens": ANSWER_TOKENS} | ({"temperature": 0} if is_greedy else {}) | flags
    )
    predictions = Path(
        flags.get("predictions") or time.strftime(f"runs/{flags['task']}-%Y%m%d-%H%M%S.jsonl")
    ).expanduser()
    if predictions.exists():
        raise UserError(f"--predictions {predictions} exists. Move it, or name another file.")
    with importing():
        from llama_small.api import Model
        from llama_small.evaluation.tasks import read_problems, score_task
        from llama_small.model.stored import StoredModel

    task = TASKS[flags["task"]]
    problems = read_problems(task, DataSettings.among(flags), TuningSettings.among(flags).fields)
    writer = Model(StoredModel(flags["model"]), ExecutionSettings.among(flags)).writer
    return score_task(writer, task, problems, settings, predictions)


def _formatted(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if name in ("loss", "perplexity", "bits_per_byte") else f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else str(value)
