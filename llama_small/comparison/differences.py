"""Runs from anywhere, and the axes along which they differ."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from llama_small.comparison.labels import Point, value_text, value_texts
from llama_small.comparison.trials import Trial, read_trial
from llama_small.config.fields import flag_name
from llama_small.config.grid_settings import AXES
from llama_small.config.identity import CONTENT_NAMES, PLAN_SETTINGS, identity_hash, plan_settings, source_of
from llama_small.config.own_code import OWN_CODE_SETTINGS
from llama_small.config.settings import LENGTH_SETTINGS
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE, is_run_folder

Columns = dict[str, list[str]]  # for each name, each trial's value
# What goes without saying along an axis.
IMPLIED = {"weights": ["data"], "lora": ["lora_rank", "lora_alpha", "lora_dropout", "lora_targets"]}


def find_trials(arguments: Sequence[str]) -> list[Trial]:
    """The runs at or under each FOLDER or NAME=FOLDER, with the points that tell them apart."""
    names, paths = zip(*map(_named, arguments), strict=True)
    origins = [name or path for name, path in zip(names, value_texts("data", paths), strict=True)]
    found: dict[tuple[str, Path], tuple[Trial, str]] = {}
    for name, path, origin in zip(names, paths, origins, strict=True):
        configs = sorted(Path(path).expanduser().rglob(CONFIG_FILE))
        folders = [config.parent for config in configs if is_run_folder(config.parent)]
        if not folders:
            raise UserError(f"no run at or under {path}.")
        for folder in folders:
            found.setdefault((name, folder.resolve()), (read_trial(folder), origin))
    trials = [trial for trial, _ in found.values()]
    origins = [origin for _, origin in found.values()]
    _place(trials, origins, is_named=any(names) or _disagree(trials, origins))
    return trials


def other_differences(trials: list[Trial], axes: Collection[str]) -> list[str]:
    """In words, what differs among the runs and is no axis."""
    axes = {*axes, *(name for axis in axes for name in IMPLIED.get(axis, ()))}
    flags = [name for name in _asked(trials) | _resolved(trials) if name not in axes]
    words = [{"max_steps": "steps"}.get(name, flag_name(name)) for name in flags]
    words += [CONTENT_NAMES[name] for name in _contents(trials, CONTENT_NAMES) if name not in axes]
    words += [
        f"the source of {flag_name(n)}" for n in _contents(trials, OWN_CODE_SETTINGS) if _is_edited(trials, n)
    ]
    if len({source_of(trial.config) for trial in trials}) > 1 and "source" not in axes:
        words.append("the source of llama_small")
    return words


def _named(argument: str) -> tuple[str, str]:
    name, _, path = argument.partition("=")
    is_path = not (name and path) or "/" in name or os.path.exists(argument)
    return ("", argument) if is_path else (name, path)


def _experiment(trial: Trial) -> str:
    """Its identity, but for the seed."""
    return identity_hash(trial.config | {"settings": trial.config["settings"] | {"seed": 0}})


def _disagree(trials: list[Trial], origins: list[str]) -> bool:
    """Whether each folder has the same run with its own result: they differ in what no run records."""
    results: dict[str, dict[str, float | None]] = defaultdict(dict)
    for trial, origin in zip(trials, origins, strict=True):
        if trial.status == "finished":
            results[identity_hash(trial.config)][origin] = trial.at_best("val_loss")
    return any(len(set(scores.values())) == len(set(origins)) > 1 for scores in results.values())


def _place(trials: list[Trial], origins: list[str], is_named: bool) -> None:
    """An axis is a difference that the axes before it don't already account for."""
    asked = _asked(trials)
    names = origins if is_named else [""] * len(trials)
    candidates = [("name", names)]
    candidates += [(name, asked[name]) for name in ("recipe", "preset", "data", *asked) if name in asked]
    candidates.append(("source", _by_origin([source_of(trial.config) for trial in trials], origins)))
    for name, hashes in _contents(trials, [*OWN_CODE_SETTINGS, "base", "data", "tokenizer"]).items():
        candidates.append((f"{name} version", _by_origin(hashes, origins)))
    candidates += _resolved(trials).items()

    # Runs of one experiment take the words of the first of them, however each was asked for.
    firsts: dict[tuple[str, str], int] = {}
    keys = zip(names, map(_experiment, trials), strict=True)
    speakers = [firsts.setdefault(key, index) for index, key in enumerate(keys)]
    points: list[Point] = [{} for _ in trials]
    for name, values in candidates:
        extended = [point | {name: values[speaker]} for point, speaker in zip(points, speakers, strict=True)]
        if len(set(map(str, extended))) > len(set(map(str, points))):
            points = extended
    for trial, point in zip(trials, points, strict=True):
        trial.points = [point]


def _by_origin(hashes: list[str], origins: list[str]) -> list[str]:
    """The folders' names say more than hashes do, where each folder has a hash of its own."""
    pairs = set(zip(hashes, origins, strict=True))
    return origins if len(pairs) == len(set(hashes)) == len(set(origins)) else hashes


def _asked(trials: list[Trial]) -> Columns:
    """The settings that some run was given."""

    def value(trial: Trial, name: str) -> object:
        asked = trial.config["requested"].get(name)
        return trial.config["settings"].get(name) if asked is None and name not in LENGTH_SETTINGS else asked

    return _varying(
        {
            name: value_texts(name, [value(trial, name) for trial in trials])
            for name in (*AXES, "data", "lora_targets", "add_tokens")
            if any(trial.config["requested"].get(name) is not None for trial in trials)
        }
    )


def _resolved(trials: list[Trial]) -> Columns:
    plans = [plan_settings(trial.config) for trial in trials]
    differing = _varying({name: [value_text(plan.get(name)) for plan in plans] for name in PLAN_SETTINGS})
    return {name: value_texts(name, [t.config["settings"].get(name) for t in trials]) for name in differing}


def _contents(trials: list[Trial], names: Collection[str]) -> Columns:
    return _varying(
        {name: [t.config["fingerprints"].get(name, "none")[:8] for t in trials] for name in names}
    )


def _is_edited(trials: list[Trial], setting: str) -> bool:
    """Whether one name of own code stands for several sources."""
    versions = {(plan_settings(t.config).get(setting), t.config["fingerprints"].get(setting)) for t in trials}
    return len(versions) > len({name for name, _ in versions})


def _varying(columns: Columns) -> Columns:
    return {name: values for name, values in columns.items() if name != "seed" and len(set(values)) > 1}
