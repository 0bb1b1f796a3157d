"""Settings to and from a run's config.json."""

import os
from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.config.plan import Plan
from llama_small.config.settings import LENGTH_SETTINGS, ExecutionSettings, RunSettings, Settings
from llama_small.errors import UserError
from llama_small.locations import is_url, without_secrets

# Where a run took place is no part of repeating it.
PLACE = ("out", "device", "tensor_parallel", "fsdp")


def describe_settings(settings: Settings, plan: Plan) -> dict[str, Any]:
    """`settings` has every resolved value. `requested` has what was asked for, with null for derived."""
    requested = settings.flat()
    for name in ("data", "val_data"):
        requested[name] = [_from_anywhere(location) for location in requested[name]]
    for name in ("tokenizer", "cache_dir", "out"):
        requested[name] = requested[name] and _from_anywhere(requested[name])
    return {"settings": requested | plan.as_settings(), "requested": requested}


def settings_from_config(path: Path, flags: dict[str, Any]) -> Settings:
    """The settings in a run's config.json, or in a JSON object of settings, changed by `flags`."""
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"--config: no file at {file}.")
    values = storage.read_json(file)
    if "requested" in values:
        # Values that were derived from a changed one, such as a preset's width, must follow it.
        is_repeat = flags.keys() <= {*vars(ExecutionSettings()), *vars(RunSettings())}
        requested = values["requested"]
        length = {name: requested[name] for name in LENGTH_SETTINGS}
        # The way the length was given decides how much of a huge corpus is read.
        resolved = values["settings"] | (length if any(length.values()) else {})
        values = {
            name: value for name, value in (resolved if is_repeat else requested).items() if name not in PLACE
        }
    for rivals in (LENGTH_SETTINGS, ("tokenizer", "vocab_size")):
        if flags.keys() & rivals:
            values |= dict.fromkeys(rivals)
    return Settings.of(**values | flags)


def _from_anywhere(location: str) -> str:
    return without_secrets(location) if is_url(location) else os.path.abspath(os.path.expanduser(location))
