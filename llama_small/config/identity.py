"""The one notion of "the same experiment", read off a run's config.json.

It is the plan's settings, the contents that the settings name, and the source that decides the result.
Paths, execution flags and logging flags play no part.
"""

from typing import Any

from llama_small import __version__
from llama_small.config.fields import flag_name
from llama_small.config.own_code import is_own_code
from llama_small.config.settings import ModelSettings, OptimizationSettings, default_values, names_in
from llama_small.config.source_hashes import SOURCE_HASHES
from llama_small.config.tuning_settings import TuningSettings
from llama_small.storage import fingerprint

Config = dict[str, Any]

# A preset only gives other settings their values, and a base counts by its content.
PLAN_SETTINGS = [
    *(name for name in names_in(ModelSettings, OptimizationSettings) if name not in ("preset", "init_from")),
    *(name for name in names_in(TuningSettings) if name.startswith("lora")),
    "max_steps",
]
CONTENT_NAMES = {
    "data": "the training tokens",
    "tokenizer": "the tokenizer",
    "validation": "the validation text",
    "base": "the model to start from",
    "extended": "the run to extend",
}


def plan_settings(config: Config) -> dict[str, Any]:
    """Those at their default are left out, so that a new setting renames no run."""
    defaults = default_values()
    values = {}
    for name in PLAN_SETTINGS:
        value = config["settings"].get(name)
        if is_own_code(value):  # Its fingerprint stands for its file.
            value = ":" + value.rpartition(":")[2]
        if value not in (None, [], defaults[name]):
            values[name] = value
    return values


def release_of(config: Config) -> str:
    """That began the run. Only 0.1.0 recorded no source."""
    return str(config["versions"]["llama_small"]) if "source" in config else "0.1.0"


def is_from_another_release(config: Config) -> bool:
    """With the same version, other source is an edit."""
    return release_of(config) != __version__ and config.get("source") != SOURCE_HASHES


def source_of(config: Config) -> str:
    """Tells apart runs that other code trained."""
    if "source" in config and "continued_by" not in config:
        return fingerprint(config["source"])[:8]
    return " and ".join([release_of(config), *config.get("continued_by", [])])


def identity_hash(config: Config) -> str:
    return fingerprint(plan_settings(config), config["fingerprints"], source_of(config))[:8]


def differences(there: Config, here: Config) -> list[str]:
    """In words, but for the source."""
    found = []
    for name in dict.fromkeys([*here["fingerprints"], *there["fingerprints"]]):
        if there["fingerprints"].get(name) != here["fingerprints"].get(name):
            found.append(CONTENT_NAMES.get(name, f"the source of {flag_name(name)}"))
    before = plan_settings(there)
    now = plan_settings(here)
    for name in PLAN_SETTINGS:
        if before.get(name) != now.get(name):
            label = {"max_steps": "steps", "warmup": "warmup steps"}.get(name, flag_name(name))
            found.append(f"{label} ({there['settings'].get(name)} there, {here['settings'].get(name)} here)")
    return found


def edited_files(there: Config, here: Config) -> list[str]:
    before = there.get("source", {})
    now = here["source"]
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
