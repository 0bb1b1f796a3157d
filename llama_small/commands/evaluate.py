"""Score models: their loss on text or on examples' responses, or with --task their accuracy on questions."""

import json
from collections.abc import Sequence
from typing import Any

from llama_small.commands.flags import Parser
from llama_small.config.data_settings import READING_SETTINGS, DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.generation_settings import (
    ANSWER_TOKENS,
    LIKELIHOOD_TASKS,
    GenerationSettings,
    ScoringSettings,
)
from llama_small.config.settings import ModelSettings
from llama_small.console import aligned, printable
from llama_small.evaluation.tasks.answers import TASKS
from llama_small.process import importing

Record = dict[str, Any]

NAMING = ("model", "step")
PARTS = ("paths", "files")
LEFT_ALIGNED = ("model", "path", "file", "predictions")
ANSWERING_HELP = {
    "max_new_tokens": f"stop after this many tokens (default: {ANSWER_TOKENS})",
    "temperature": "0 always takes the likeliest token "
    f"(default: 0, or {GenerationSettings.temperature} with several samples)",
}


def main(arguments: Sequence[str]) -> None:
    flags = _parser().given(arguments)
    models = flags.pop("models")
    data = flags.pop("data")
    as_json = flags.pop("json")
    with importing():
        from llama_small.api import evaluate

    records = evaluate(models, *data, **flags)
    is_one_model = len(records) == 1 and "step" not in records[0]
    if is_one_model:
        del records[0]["model"]
    if as_json:
        print(json.dumps(records[0] if is_one_model else records))
    elif is_one_model and flags["task"] not in LIKELIHOOD_TASKS:
        print(printable(_lists(records[0])))
    else:
        print(_table(_rows(records)))


def _parser() -> Parser:
    parser = Parser("evaluate", __doc__, "MODEL...")
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="runs (their best/), model folders, checkpoints or Hub names",
    )
    parser.add_argument(
        "--data", nargs="+", required=True, metavar="PATH", help="files, folders, globs or URLs"
    )
    parser.add_switch("--snapshots", "score each run's snapshots, the oldest first")
    parser.add_argument(
        "--task",
        choices=[*LIKELIHOOD_TASKS, *TASKS],
        default=None,
        help="rank answers by likelihood (as for BLiMP; ARC and PIQA; LAMBADA), or generate and check them",
    )
    parser.add_argument("--predictions", metavar="PATH", help="a new file for generated answers")
    parser.add_json()
    parser.add_settings("model", ModelSettings, only=["variant"])
    parser.add_settings("scoring", ScoringSettings)
    parser.add_settings("data", DataSettings, only=[*READING_SETTINGS, "cache_dir"])
    parser.add_settings(
        "execution", ExecutionSettings, only=["device", "precision", "compile", "micro_batch_size"]
    )
    parser.add_settings("generating answers", GenerationSettings, help_texts=ANSWERING_HELP)
    return parser


def _lists(record: Record) -> str:
    """One model's scores, one on each line."""

    def listed(scores: Record) -> str:
        return "\n".join(f"{label:<16}{cell}" for label, cell in _cells(scores).items())

    paths = [f"{path}\n{listed(scores)}\n\n" for path, scores in record.get("paths", {}).items()]
    return "".join([*paths, "all paths\n", listed(record)]) if paths else listed(record)


def _rows(records: list[Record]) -> list[Record]:
    """For each file or path, every model's scores; and last, those of the whole."""
    kind = next((kind for kind in PARTS if kind in records[0]), None)
    if not kind:
        return records
    column = kind.removesuffix("s")
    parts = list(records[0][kind])
    rows = [{column: part} | _naming(record) | record[kind][part] for part in parts for record in records]
    if len(parts) > 1:
        rows += [{column: f"all {kind}"} | record for record in records]
    return rows


def _table(rows: list[Record]) -> str:
    # Only snapshots have a step, and it belongs beside the model.
    widest = max(rows, key=len)
    cells = [_cells(row) for row in rows]
    labels = list(dict.fromkeys(label for row in [_cells(widest), *cells] for label in row))
    text_columns = [column for column, label in enumerate(labels) if label in LEFT_ALIGNED]
    body = [[row.get(label, "") for label in labels] for row in cells]
    return aligned([labels, *body], text_columns)


def _naming(record: Record) -> Record:
    return {name: record[name] for name in NAMING if name in record}


def _cells(scores: Record) -> dict[str, str]:
    labels = {"interval": "95% interval"}
    if "loss" in scores:  # There it is the share of tokens that were the first guess, not of right answers.
        labels["accuracy"] = "token accuracy"
    return {
        labels.get(name, name.replace("_", " ")): _formatted(name, value)
        for name, value in scores.items()
        if name not in PARTS
    }


def _formatted(name: str, value: Any) -> str:
    if name == "interval":
        return f"{value[0]:.1%} to {value[1]:.1%}"
    if isinstance(value, float):
        return f"{value:.4f}" if name in ("loss", "perplexity", "bits_per_byte") else f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else str(value)
