"""Score a model: its loss on text or on examples' responses, or with --task its accuracy on questions."""

import json
from collections.abc import Sequence
from typing import Any

from llama_small.commands.flags import Parser
from llama_small.config.data_settings import READING_SETTINGS, DataSettings
from llama_small.config.generation_settings import GenerationSettings, ScoringSettings
from llama_small.config.settings import ExecutionSettings, ModelSettings
from llama_small.evaluation.tasks.answers import TASKS
from llama_small.process import importing


def main(arguments: Sequence[str]) -> None:
    parser = Parser("evaluate MODEL", __doc__)
    parser.add_model()
    parser.add_argument(
        "--data", nargs="+", required=True, metavar="PATH", help="files, folders, globs or URLs"
    )
    parser.add_argument("--task", choices=TASKS, default=None, help="generate answers, and check them")
    parser.add_argument("--predictions", metavar="PATH", help="with --task: a new file for the answers")
    parser.add_json()
    parser.add_settings("model", ModelSettings, only=["variant"])
    parser.add_settings("scoring", ScoringSettings)
    parser.add_settings("data", DataSettings, only=[*READING_SETTINGS, "cache_dir"])
    parser.add_settings(
        "execution", ExecutionSettings, only=["device", "precision", "compile", "micro_batch_size"]
    )
    parser.add_settings(
        "decoding, with --task (where the default is greedy, and 400 tokens)", GenerationSettings
    )
    flags = parser.given(arguments)
    name, data, task, as_json = (flags.pop(key) for key in ("model", "data", "task", "json"))
    with importing():
        from llama_small.api import load

    model = load(name, **{key: flags.pop(key) for key in ("variant", "device", "precision") if key in flags})
    scores = model.check_answers(task, *data, **flags) if task else vars(model.evaluate(*data, **flags))
    if as_json:
        print(json.dumps(scores))
        return
    # Without a task, it is the share of tokens that were the model's first guess, not of right answers.
    labels = {} if task else {"accuracy": "token accuracy"}
    if by_path := scores.pop("paths", None):
        for path, path_scores in by_path.items():
            print(f"{path}\n{_table(path_scores, labels)}\n")
        print("all paths")
    print(_table(scores, labels))


def _table(scores: dict[str, Any], labels: dict[str, str]) -> str:
    return "\n".join(
        f"{labels.get(name, name.replace('_', ' ')):<16}{_formatted(name, value)}"
        for name, value in scores.items()
    )


def _formatted(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if name in ("loss", "perplexity", "bits_per_byte") else f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else str(value)
