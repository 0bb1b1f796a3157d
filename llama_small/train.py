"""Pretrain a LLaMA model. Running the same command again resumes it."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from llama_small.commands.flags import Parser
from llama_small.commands.running import importing, leave, run_command
from llama_small.config.saved import settings_from_config
from llama_small.config.settings import GROUPS, Settings
from llama_small.console import speaks


def make_parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.add_argument("--config", metavar="FILE", help="take the settings from a run's config.json")
    parser.add_json()
    for title, group in GROUPS.items():
        parser.add_settings(title, group)
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = make_parser().given(arguments)
    as_json, config = flags.pop("json"), flags.pop("config", None)
    settings = settings_from_config(Path(config), flags) if config else Settings.of(**flags)
    with importing():
        from llama_small.training.assemble import train

        if settings.execution.compile:
            import torch._inductor.compile_fx  # noqa: F401

    result = train(settings)
    if speaks():
        print(json.dumps({"folder": str(result.folder), **result.summary}) if as_json else result.description)


if __name__ == "__main__":
    leave(run_command(main, sys.argv[1:]))
