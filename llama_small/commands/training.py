"""What `train` and `finetune` share: parse, assemble, fit."""

import json
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from llama_small.commands import finetune_help
from llama_small.commands.flags import Parser
from llama_small.config.saved import settings_from
from llama_small.config.settings import FIXED_BY_BASE, GROUPS
from llama_small.config.tuning_settings import TuningSettings
from llama_small.console import speaks
from llama_small.errors import UserError
from llama_small.process import importing


def add_training_settings(parser: Parser, tunes: bool, axes: Collection[str] = ()) -> None:
    if tunes:
        for title, group in ({"fine-tuning": TuningSettings} | GROUPS).items():
            parser.add_settings(title, group, FIXED_BY_BASE, axes, help_texts=finetune_help.HELP)
    else:
        for title, group in GROUPS.items():
            parser.add_settings(title, group, axes=axes)


def training_parser(description: str | None, tunes: bool) -> Parser:
    parser = Parser("finetune" if tunes else "train", description)
    parser.add_argument("--config", metavar="FILE", help="take the settings from a run's config.json")
    parser.add_switch("--dry-run", "print the plan with its time and memory, and train nothing")
    parser.add_json()
    add_training_settings(parser, tunes)
    return parser


def run_training(arguments: Sequence[str], description: str | None, tunes: bool) -> None:
    began = time.monotonic()
    flags = training_parser(description, tunes).given(arguments)
    as_json = flags.pop("json")
    is_dry_run = flags.pop("dry_run")
    config = Path(flags.pop("config")) if "config" in flags else None
    named_run = config or flags.get("extend")
    if tunes and not named_run:
        flags.setdefault("model", None)
    settings = settings_from(config, flags)
    if bool(settings.tuning) != tunes:
        raise UserError(f"{named_run} belongs to the other command: use {settings.entry_point}.")
    with importing():
        from llama_small.run.start import dry_run, train

    result = dry_run(settings, began) if is_dry_run else train(settings, began)
    if speaks():
        print(json.dumps({"folder": str(result.folder), **result.summary}) if as_json else result.description)
