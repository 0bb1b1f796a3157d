"""Train a grid, and say which differences are real. Several values of a flag make an axis.

`llama-small ablate finetune ...` does the same with finetune's flags.
"""

import json
from collections.abc import Sequence

from llama_small.commands.flags import Parser
from llama_small.commands.training import add_training_settings
from llama_small.config.grid_settings import AXES, GridSettings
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
    as_json = flags.pop("json")
    if tunes and "config" not in flags:
        flags.setdefault("model", None)
    with importing():
        from llama_small.ablation.sweep import ablate

    outcome = ablate(**flags)
    print(json.dumps(outcome.results) if as_json else outcome)
    if failed := sum(cell.get("status") == "failed" for cell in outcome.cells):
        raise CellsFailedError(f"{failed} of the cells failed. The same command tries them again.")


class CellsFailedError(UserError):
    exit_code = 1
