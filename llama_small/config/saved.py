"""Settings to and from a run's config.json."""

import dataclasses
from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.config.architecture import PRESETS
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.fields import as_arguments, flag_name
from llama_small.config.own_code import OWN_CODE_SETTINGS, is_own_code, reference_from_anywhere
from llama_small.config.plan import Plan
from llama_small.config.settings import (
    LENGTH_SETTINGS,
    SHAPE_SETTINGS,
    LengthSettings,
    ModelSettings,
    OptimizationSettings,
    RunSettings,
    Settings,
    default_values,
    names_in,
)
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE, is_run_folder
from llama_small.locations import from_anywhere, is_hub_name

# Where a run took place is no part of repeating it, and a shared config must not upload a run anywhere.
PLACE = ("out", "wandb", "device", "tensor_parallel", "fsdp")
# The place in the data is counted in batches, and the optimizer's state is that of one optimizer.
KEPT_BY_EXTENSION = ("batch_size", "seed", "optimizer")
FREE_IN_EXTENSION = (
    *(name for name in names_in(OptimizationSettings) if name not in (*KEPT_BY_EXTENSION, "recipe")),
    *names_in(LengthSettings, ExecutionSettings, RunSettings),
    *("dropout", "cache_dir", "chunk_size"),
)
NO_PART_OF_THE_EXPERIMENT = names_in(ExecutionSettings, RunSettings)
DEMO_TIME = "3m"  # with no data, no size and no length
DATA_PATHS = ("data", "val_data", "held_out")
MODEL_NAMES = ("tokenizer", "init_from", "model")  # paths, or names on the Hub
PATH_SETTINGS = (*DATA_PATHS, *MODEL_NAMES, *OWN_CODE_SETTINGS, "template", "extend")


def requested_settings(settings: Settings) -> dict[str, Any]:
    """What was asked for, with None for derived, and with paths that hold in any working folder."""
    requested = (settings.repeats or settings).flat()
    for name, value in requested.items():
        if name in DATA_PATHS:
            requested[name] = [from_anywhere(location) for location in value]
        elif name in OWN_CODE_SETTINGS and is_own_code(value):
            requested[name] = reference_from_anywhere(value)
        elif value and (
            name in ("cache_dir", "out", "template", "extend") or (name in MODEL_NAMES and _is_path(value))
        ):
            requested[name] = from_anywhere(value)
        elif isinstance(value, tuple):  # As JSON has it.
            requested[name] = list(value)
    return requested


def describe_settings(settings: Settings, plan: Plan) -> dict[str, Any]:
    """`settings` has every resolved value, and `requested` what was asked for."""
    requested = requested_settings(settings)
    chosen = {"vocab_size": settings.data.vocab_size, "read_tokens": settings.length.read_tokens}
    return {"settings": requested | chosen | plan.as_settings(), "requested": requested}


def read_run_config(path: Path) -> dict[str, Any]:
    """A run's config.json, in today's format. `path` is the file or its folder."""
    config = storage.read_json(path / CONFIG_FILE if path.is_dir() else path)
    if "requested" in config and "optimizer" not in config["settings"]:
        config["settings"] = _implied_by_format_1(config["settings"]) | config["settings"]
        # It recorded a dropout of 0 where none was asked for.
        config["requested"]["dropout"] = config["requested"].get("dropout") or None
    return config


def _implied_by_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """The values that its runs had for the settings that came later."""
    has_base = settings.get("model") or settings.get("init_from")
    return {
        "optimizer": {"fast": "muon", "llama": "adamw"}[settings["recipe"]],
        "variant": "none",
        "table_lr_ratio": 1.0,
        "head_decay": 0.0,
        "input_noise": 0.0,
        "short_start": 0.0,
        "rope_theta": None if has_base else 10_000.0,
    }


def arguments_of(values: dict[str, Any]) -> list[str]:
    """The flags that give these settings, without those at their defaults."""
    defaults = default_values()
    return as_arguments({name: value for name, value in values.items() if value != defaults.get(name)})


def settings_from(config: Path | None, flags: dict[str, Any]) -> Settings:
    """What a command's flags ask for, on top of --config or of the run that --extend names."""
    if config and flags.get("extend"):
        raise UserError("--config and --extend each give the run's settings: drop --config.")
    if config:
        return settings_from_config(config, flags)
    if flags.get("extend"):
        return _settings_to_extend(Path(flags["extend"]).expanduser(), flags)
    if not flags.keys() & {"data", "model", *names_in(ModelSettings, LengthSettings)}:
        flags = flags | {"time": DEMO_TIME}
    return Settings.of(**_with_preset_fixed(flags, flags.get("preset")))


def _with_preset_fixed(values: dict[str, Any], named_preset: str | None) -> dict[str, Any]:
    """--time must leave a named preset as it is."""
    if (
        not values.get("time")
        or named_preset not in PRESETS
        or values.get("model")
        or values.get("init_from")
    ):
        return values
    preset = PRESETS[named_preset]
    return values | {name: values.get(name) or preset[name] for name in ("dim", "layers", "heads", "seq_len")}


def settings_from_config(path: Path, flags: dict[str, Any]) -> Settings:
    """The settings in a run's config.json, or in a JSON object of settings, changed by `flags`."""
    values = values_from_config(path, flags) | flags
    saved = _read_config(path)
    # A run has had its preset's shape, unless --time chose another.
    is_named = "preset" in flags or not saved.get("requested", {}).get("time")
    asked = Settings.of(**_with_preset_fixed(values, values.get("preset") if is_named else None))
    if "requested" not in saved or flags.keys() - {*NO_PART_OF_THE_EXPERIMENT}:
        return asked
    # A plain repeat takes the resolved values, whatever the defaults are today.
    length = {name: saved["requested"][name] for name in LENGTH_SETTINGS if name != "time"}
    # The way the length was given decides how much of a huge corpus is read.
    resolved = saved["settings"] | (length if any(length.values()) else {})
    return dataclasses.replace(Settings.of(**_anywhere(resolved) | flags), repeats=asked)


def values_from_config(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """What was asked for and still holds once `flags` are applied. Derived values then follow the flags."""
    values = _read_config(path)
    if "requested" in values:
        resolved = values["settings"]
        values = _anywhere(values["requested"])
        if values.get("time"):
            values |= _kept_of_a_timed_run(resolved, flags)
    if flags.keys() & LENGTH_SETTINGS:  # A new length starts over, unless --extend is given again.
        values.pop("extend", None)
    for rivals in (LENGTH_SETTINGS, ("tokenizer", "vocab_size")):
        if flags.keys() & rivals:
            values |= dict.fromkeys(rivals)
    return values


def _kept_of_a_timed_run(resolved: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Measuring again could give another model, so it takes a flag that asks for one."""
    shape = {name: resolved[name] for name in (*SHAPE_SETTINGS, "vocab_size")}
    if flags.keys() & {*LENGTH_SETTINGS, "extend"} - {"time"}:
        return shape
    changed = flags.keys() - {*NO_PART_OF_THE_EXPERIMENT}
    if changed and changed <= {*FREE_IN_EXTENSION, "seed"} - {"time"}:
        length = {name: resolved[name] for name in ("max_steps", "batch_size", "read_tokens")}
        return shape | length | {"time": None}
    return {}


def _settings_to_extend(run: Path, flags: dict[str, Any]) -> Settings:
    if not is_run_folder(run):
        raise UserError(f"--extend: {run} is no run's folder.")
    if not flags.keys() & LENGTH_SETTINGS:
        raise UserError("--extend needs the new total length, such as --max-tokens 20M or --epochs 3.")
    config = read_run_config(run)
    kept = {name: config["settings"][name] for name in KEPT_BY_EXTENSION}
    settings = Settings.of(**values_from_config(run, flags) | kept | flags)
    # The first run's whole command may be typed again, with --extend and a new length.
    asked = requested_settings(settings)
    for name in flags.keys() - {*FREE_IN_EXTENSION}:
        if asked[name] not in (config["requested"].get(name), config["settings"].get(name)):
            raise UserError(f"--extend keeps the {flag_name(name)} of {run}: drop the flag.")
    return settings


def _read_config(path: Path) -> dict[str, Any]:
    if not (path / CONFIG_FILE if path.is_dir() else path).is_file():
        raise UserError(f"--config: no file at {path}.")
    return read_run_config(path)


def _is_path(name: str) -> bool:
    return not is_hub_name(name) and name not in ("chars", "bytes")


def _anywhere(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in PLACE}
