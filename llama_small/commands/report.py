"""Compare runs, finished or not, as `ablate` compares its cells."""

import json
from collections.abc import Sequence
from pathlib import Path

from llama_small.commands.flags import Parser
from llama_small.process import importing


def main(arguments: Sequence[str]) -> None:
    parser = Parser("report", __doc__, "RUN...")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="runs, folders of runs, or one study; NAME=RUN names one"
    )
    parser.add_argument(
        "--out", type=Path, default=None, metavar="PATH", help="default: the study, or runs/report"
    )
    parser.add_argument(
        "--rank-by", default=None, metavar="NAME", help="one validation source, or loss for all of them"
    )
    parser.add_json()
    flags = parser.given(arguments)
    with importing():
        from llama_small.ablation.sweep import report

    outcome = report(flags["runs"], flags["out"], flags["rank_by"])
    print(json.dumps(outcome.results) if flags["json"] else outcome)
