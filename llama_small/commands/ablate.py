"""Train a grid, and say which differences are real. Several values of a flag make an axis.

`llama-small ablate finetune ...` does the same with finetune's flags.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from llama_small.commands.flags import Parser
from llama_small.commands.training import add_training_settings
from llama_small.config.grid_settings import AXES, GridSettings
from llama_small.config.saved import values_from_config
from llama_small.config.settings import RunSettings, names_in
from llama_small.errors import UserError
from llama_small.process import importing


def grid_parser(tunes: bool) -> Parser:
    parser = Parser("ablate finetune" if tunes else "ablate", __doc__)
    parser.add_argument("--config", metavar="FILE", help="start from the settings in a run's config.json")
    parser.add_json()
    parser.add_settings("grid", GridSettings)
    add_training_settings(parser, tunes, AXES)
    return parser


def main(arguments: Sequence[str]) -> None:
    tunes = list(arguments[:1]) == ["finetune"]
    flags = grid_parser(tunes).given(arguments[tunes:])
    settings, as_json = GridSettings.among(flags), flags.pop("json")
    out = Path(RunSettings.among(flags).out or "runs/study").expanduser()
    flags = {name: value for name, value in flags.items() if name not in ("out", *names_in(GridSettings))}
    if config := flags.pop("config", None):
        saved = values_from_config(Path(config), flags)
        flags = {name: [value] if name in AXES else value for name, value in saved.items()} | flags
    with importing():
        from llama_small.ablation.sweep import ablate

    text, results = ablate(({"model": [None]} if tunes else {}) | flags, settings, out)
    print(json.dumps(results) if as_json else text)
    if failed := sum(cell.get("status") == "failed" for cell in results["cells"]):
        raise CellsFailedError(f"{failed} of the cells failed. The same command tries them again.")


class CellsFailedError(UserError):
    exit_code = 1
