"""Runs that another release began. Its tokens, order and defaults can't be made again, so such a run is
known by its flags, and goes on with its own tokenizer and its recorded settings.
"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from llama_small import __version__, storage
from llama_small.config.data_settings import DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.identity import PLAN_SETTINGS, Config, is_from_another_release, release_of
from llama_small.config.saved import PATH_SETTINGS, read_run_config, requested_settings
from llama_small.config.settings import LENGTH_SETTINGS, RunSettings, Settings, default_values, names_in
from llama_small.config.tuning_settings import TuningSettings
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.evaluation.likelihood import validate
from llama_small.execution.hardware import Hardware
from llama_small.execution.objective import Objective
from llama_small.file_names import BEST, CONFIG_FILE, METRICS_FILE, STATE_FILE, SUMMARY_FILE, checkpoints_of
from llama_small.hub import tokenizer_path
from llama_small.model_io.stored_model import StoredModel
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.reading.sources import Source, choose_sources
from llama_small.run.folder import RunFolder, candidate_runs
from llama_small.run.metrics import read_events, rewrite_events
from llama_small.tokenizer.loading import load_tokenizer
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request

# What this release does differently from each earlier one, in a run that is under way.
NEWS = {
    "0.1.0": "shuffles documents in each epoch, keeps validation and test text out of training, "
    "and with `fast` updates the embedding and the gains a little differently"
}
WITHOUT_EFFECT = (*names_in(ExecutionSettings, RunSettings), "chunk_size", "cache_dir")


def has_same_flags(config: Config, settings: Settings) -> bool:
    """Paths count by their last names, since a project may have moved."""
    defaults = default_values()
    for name, value in requested_settings(settings).items():
        if name in WITHOUT_EFFECT:
            continue
        # This release may refuse the same files until a new flag says how to read them.
        if name not in config["requested"] and name in names_in(DataSettings, TuningSettings):
            continue
        recorded = [
            config["requested"].get(name, defaults[name]),
            config["settings"].get(name, defaults[name]),
        ]
        if name in LENGTH_SETTINGS:
            recorded.pop()
        if _comparable(name, value) not in [_comparable(name, one) for one in recorded]:
            return False
    return bool(settings.tuning) == bool(config["requested"].get("model"))


def find_earlier_run(request: Request, out: Path | None) -> tuple[Path, Experiment] | None:
    """The run that this command began under another release, as this release would go on with it."""
    for folder, config in candidate_runs(out):
        if not (is_from_another_release(config) and has_same_flags(config, request.settings)):
            continue
        experiment = _as_recorded(folder, config, request)
        names = ["base", *request.own_code]
        if any(config["fingerprints"].get(name) != experiment.fingerprints.get(name) for name in names):
            continue
        if "model_source" in experiment.changes:
            continue  # That run's model is not the edited one.
        is_named_as_it_is = out and request.settings.repeats
        if is_named_as_it_is or has_same_data(folder, config, experiment):
            return folder, experiment
        doubt = (
            f"{folder} has the same flags, but its data has been written to since release "
            f"{release_of(config)} began it. If that was only a copy, "
            f"--config {folder} --out {folder} goes on with it"
        )
        if out:
            raise UserError(f"{doubt}. Otherwise it is another experiment: pass another --out.")
        say(f"{doubt}. This is a new run.")
    return None


def has_same_data(folder: Path, config: Config, experiment: Experiment) -> bool:
    """Releases may take other tokens from the same files, so files that nobody has written to will do."""
    asked = requested_settings(experiment.settings)
    began = next(read_events(folder / METRICS_FILE), {}).get("time") or (folder / CONFIG_FILE).stat().st_mtime
    sources = choose_sources(experiment.settings.data)

    def is_untouched(setting: str, read: Sequence[Source] = ()) -> bool:
        paths = [file.path for source in read for file in source.files] or _as_list(asked.get(setting))
        if not all(map(os.path.isfile, _as_list(asked.get(setting)))):  # A folder may have lost a file.
            paths += [os.path.dirname(path) for path in paths]
        # The change time too, because moving a file into place keeps its modification time.
        statuses = [os.stat(path) for path in set(paths) if os.path.exists(path)]
        is_newer = any(max(status.st_mtime, status.st_ctime) > began for status in statuses)
        return asked.get(setting) == config["requested"].get(setting) and not is_newer

    def has_same_content(name: str) -> bool:
        return bool(config["fingerprints"][name] == experiment.fingerprints[name])

    def has_same_tokenizer() -> bool:
        given = load_tokenizer(tokenizer_path(asked["tokenizer"]))
        return given.fingerprint.startswith(config["fingerprints"]["tokenizer"])

    # Held-out text is a sample of the data. That is sign enough to go on with a run, but not to report one.
    is_sampled_alike = not sources.validation and has_same_content("validation")
    may_go_on = is_sampled_alike and not (folder / SUMMARY_FILE).exists()
    return (
        (
            has_same_content("data")
            or may_go_on
            or (is_untouched("data", sources.training) and is_untouched("template"))
        )
        and (has_same_content("validation") or is_untouched("val_data", sources.validation))
        and (is_untouched("tokenizer") or has_same_tokenizer())
    )


def migrate(folder: RunFolder, experiment: Experiment, hardware: Hardware) -> None:
    """Make an unfinished run fit to go on. A kill at any point leaves one that can be migrated again."""
    config = read_run_config(folder.path)
    release = release_of(config)
    news = NEWS.get(release, "has other code")
    line = f"Release {release} began this run. It keeps its tokenizer and settings, but {__version__} {news}."
    if config["fingerprints"]["validation"] != experiment.fingerprints["validation"]:
        line += " Its validation text is new, and the steps so far may have trained on some of it."
        _forget_scores(folder.path)
        if folder.best():
            _score_best_again(folder, experiment, hardware)
    say(line)
    continued_by = list(dict.fromkeys([*config.get("continued_by", []), __version__]))
    changes = {"fingerprints": experiment.fingerprints, "continued_by": continued_by}
    storage.write_json(folder.path / CONFIG_FILE, config | changes)


def recorded_settings(config: Config, request: Request) -> Settings:
    """The request's, with the values that the run derived or measured when it began."""
    asked = request.settings
    names = {
        *PLAN_SETTINGS,
        "vocab_size",
        "read_tokens",
    } - request.own_code.keys()  # Own code may have moved.
    recorded = {name: value for name, value in config["settings"].items() if name in names}
    settings = Settings.of(**asked.flat() | dict.fromkeys(LENGTH_SETTINGS) | recorded)
    return dataclasses.replace(settings, repeats=asked.repeats or asked)


def _as_recorded(folder: Path, config: Config, request: Request) -> Experiment:
    models = [model for model in [folder / BEST, *checkpoints_of(folder)] if model.is_dir()]
    recorded = dataclasses.replace(request, settings=recorded_settings(config, request))
    # The way the length was given decides how much of a huge corpus is read.
    reading = recorded if request.settings.length.time else request
    return Experiment(recorded, reading.open_data(load_tokenizer(models[0]) if models else None))


def _comparable(name: str, value: Any) -> list[Any]:
    if name in PATH_SETTINGS:
        return [PurePath(path).name for path in _as_list(value)]
    return _as_list(value)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _forget_scores(folder: Path) -> None:
    """Scores on the earlier text stay in the log, under names that no report compares."""

    def renamed(event: dict[str, Any]) -> dict[str, Any]:
        return {
            f"earlier_{name}" if name.startswith("val_") else name: value for name, value in event.items()
        }

    rewrite_events(folder / METRICS_FILE, map(renamed, read_events(folder / METRICS_FILE)))
    for checkpoint in checkpoints_of(folder):
        state = storage.read_json(checkpoint / STATE_FILE)
        storage.write_json(checkpoint / STATE_FILE, state | {"validated_step": None, "first": {}})


def _score_best_again(folder: RunFolder, experiment: Experiment, hardware: Hardware) -> None:
    stored = StoredModel(str(folder.path / BEST), experiment.request.own_code.get("variant"))
    hardware = dataclasses.replace(hardware, compiles=False)
    alone = Layout(World(hardware.device))
    is_packed = bool(experiment.plan.example_tokens)
    objective = Objective(
        stored.model(), hardware, alone, is_packed=is_packed, is_plain=stored.is_plain
    ).prepared()
    seq_len = experiment.architecture.seq_len
    validation = validate(objective, experiment.data, seq_len, seq_len, hardware, alone)

    step = folder.best()["step"]
    folder.write_best(stored.weights(), step, vars(validation.whole))
    events = read_events(folder.path / METRICS_FILE)
    rescored = (
        event | validation.as_event() if event["step"] == step and "earlier_val_loss" in event else event
        for event in events
    )
    rewrite_events(folder.path / METRICS_FILE, rescored)
