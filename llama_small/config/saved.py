"""Settings to and from a run's config.json."""

import dataclasses
from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import as_arguments
from llama_small.config.plan import Plan
from llama_small.config.settings import GROUPS, LENGTH_SETTINGS, ExecutionSettings, RunSettings, Settings
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE
from llama_small.locations import from_anywhere, is_hub_name

# Where a run took place is no part of repeating it, and a shared config must not upload a run anywhere.
PLACE = ("out", "wandb", "device", "tensor_parallel", "fsdp")


def describe_settings(settings: Settings, plan: Plan) -> dict[str, Any]:
    """`settings` has every resolved value. `requested` has what was asked for, with null for derived."""
    requested = (settings.repeats or settings).flat()
    for name in ("data", "val_data"):
        requested[name] = [from_anywhere(location) for location in requested[name]]
    for name in ("cache_dir", "out", "template"):
        if requested.get(name):
            requested[name] = from_anywhere(requested[name])
    for name in ("tokenizer", "init_from", "model"):
        if requested.get(name) and not is_hub_name(requested[name]):
            requested[name] = from_anywhere(requested[name])
    return {"settings": requested | plan.as_settings(), "requested": requested}


def arguments_of(values: dict[str, Any]) -> list[str]:
    """The flags that give these settings, without those at their defaults."""
    defaults = {
        f.name: f.default for group in (*GROUPS.values(), TuningSettings) for f in dataclasses.fields(group)
    }
    defaults |= {"val_bytes": DataSettings().val_bytes}
    return as_arguments({name: value for name, value in values.items() if value != defaults.get(name)})


def settings_from_config(path: Path, flags: dict[str, Any]) -> Settings:
    """The settings in a run's config.json, or in a JSON object of settings, changed by `flags`."""
    asked, saved = Settings.of(**values_from_config(path, flags) | flags), _read_config(path)
    if "requested" not in saved or flags.keys() - {*vars(ExecutionSettings()), *vars(RunSettings())}:
        return asked
    # A plain repeat takes the resolved values, whatever the defaults are today.
    length = {name: saved["requested"][name] for name in LENGTH_SETTINGS}
    # The way the length was given decides how much of a huge corpus is read.
    resolved = saved["settings"] | (length if any(length.values()) else {})
    return dataclasses.replace(Settings.of(**_anywhere(resolved) | flags), repeats=asked)


def values_from_config(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """What was asked for and still holds once `flags` are applied. Derived values then follow the flags."""
    values = _read_config(path)
    if "requested" in values:
        values = _anywhere(values["requested"])
    for rivals in (LENGTH_SETTINGS, ("tokenizer", "vocab_size")):
        if flags.keys() & rivals:
            values |= dict.fromkeys(rivals)
    return values


def _read_config(path: Path) -> dict[str, Any]:
    file = path / CONFIG_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"--config: no file at {file}.")
    return storage.read_json(file)


def _anywhere(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in PLACE}
