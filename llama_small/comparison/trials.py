"""Run folders as a report sees them, finished or not, and the axes along which they differ."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llama_small import storage
from llama_small.comparison.labels import Point, value_text
from llama_small.config.grid_settings import AXES
from llama_small.config.saved import arguments_of, read_run_config
from llama_small.config.settings import LENGTH_SETTINGS, ModelSettings, OptimizationSettings, names_in
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE, DIVERGENCE_FILE, METRICS_FILE, SUMMARY_FILE
from llama_small.run.metrics import read_events

Status = Literal["finished", "unfinished", "not started", "diverged", "failed"]
# What the fingerprints stand for. A path by itself makes no other experiment.
BY_CONTENT = {"base": "base model", "data": "data", "tokenizer": "tokenizer"}


@dataclass
class Trial:
    folder: Path
    status: Status
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    message: str = ""
    points: list[Point] = field(default_factory=list)
    seed: int = 0

    def curve(self, metric: str) -> dict[int, float]:
        """Scores by tokens, after the first weights."""
        return {event["tokens"]: event[metric] for event in self.events if metric in event and event["step"]}

    def best(self, metric: str) -> float | None:
        return min(self.curve(metric).values(), default=None)

    def final(self, metric: str) -> float | None:
        return next(reversed(self.curve(metric).values()), None)

    def spent(self, what: Literal["tokens", "seconds"]) -> float:
        return (self.summary or (self.events or [{}])[-1]).get(what, 0)

    @property
    def command(self) -> str:
        """Repeats the run, in a folder of its own."""
        if not self.config:
            return ""
        return self._launched(arguments_of(self.config["requested"] | {"out": None, "wandb": None}))

    @property
    def longer_command(self) -> str:
        longer = 3 * int(self.spent("tokens"))
        return self._launched(["--config", str(self.folder / CONFIG_FILE), "--max-tokens", str(longer)])

    def _launched(self, arguments: list[str]) -> str:
        processes = self.config["execution"]["processes"]
        launcher = ["torchrun", *["--nproc-per-node", str(processes)] * (processes > 1), "-m"]
        module = "llama_small.finetune" if self.config["requested"].get("model") else "llama_small.train"
        return shlex.join([*launcher, module, *arguments])


def is_settled(folder: Path) -> bool:
    """Training it again would give the same."""
    return (folder / SUMMARY_FILE).exists() or (folder / DIVERGENCE_FILE).exists()


def read_trial(folder: Path) -> Trial:
    if not (folder / CONFIG_FILE).exists():
        return Trial(folder, "not started")
    trial = Trial(folder, "unfinished", read_run_config(folder))
    # The summary first: a run that ends meanwhile must not pass for finished with half of its events.
    if (folder / SUMMARY_FILE).exists():
        trial.status, trial.summary = "finished", storage.read_json(folder / SUMMARY_FILE)
    elif (folder / DIVERGENCE_FILE).exists():
        message = storage.read_json(folder / DIVERGENCE_FILE)["message"]
        trial.status, trial.message = "diverged", message.split(". What ")[0]
    trial.events, trial.seed = list(read_events(folder / METRICS_FILE)), trial.config["settings"]["seed"]
    if trial.status == "finished" and not trial.curve("val_loss"):
        trial.status, trial.message = "failed", "its metrics.jsonl is missing or empty"
    return trial


def find_trials(paths: list[Path]) -> list[Trial]:
    """The runs at or under `paths`, with the points that tell them apart."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [c.parent for c in sorted(path.rglob("config.json")) if _is_a_runs(c)]
        if not found:
            raise UserError(f"no run at or under {path}.")
        folders |= {folder.resolve(): folder for folder in found}
    trials = [read_trial(folder) for folder in folders.values()]
    _place(trials)
    return trials


def _is_a_runs(config: Path) -> bool:
    return b'"fingerprints"' in config.read_bytes() and "requested" in storage.read_json(config)


def _place(trials: list[Trial]) -> None:
    """An axis is a difference that the axes before it don't already account for."""
    identities = [str([planned(trial), sorted(trial.config["fingerprints"].items())]) for trial in trials]
    asked = asked_differences(trials)
    candidates = [(name, asked[name]) for name in ("recipe", "preset", "data", *asked) if name in asked]
    for name, word in BY_CONTENT.items():
        candidates.append((f"{word} hash", [t.config["fingerprints"].get(name, "none")[:8] for t in trials]))
    candidates += [(name, [value_text(planned(t)[name]) for t in trials]) for name in planned(trials[0])]

    # Runs of one experiment take the words of the first of them, however each was asked for.
    speakers = [identities.index(identity) for identity in identities]
    points: list[Point] = [{} for _ in trials]
    for name, values in candidates:
        extended = [point | {name: values[speaker]} for point, speaker in zip(points, speakers, strict=True)]
        if len(set(map(str, extended))) > len(set(map(str, points))):
            points = extended
    for trial, point in zip(trials, points, strict=True):
        trial.points = [point]


def asked_differences(trials: list[Trial]) -> dict[str, list[str]]:
    """Each run's value of the settings that some run was given, where they are not all the same."""

    def value(trial: Trial, name: str) -> str:
        asked, resolved = (trial.config[part].get(name) for part in ("requested", "settings"))
        return value_text(resolved if asked is None and name not in LENGTH_SETTINGS else asked)

    names = [name for name in (*AXES, "data", "weights", "lora_targets", "add_tokens") if name != "seed"]
    columns = {
        name: [value(trial, name) for trial in trials]
        for name in names
        if any(trial.config["requested"].get(name) is not None for trial in trials)
    }
    return {name: values for name, values in columns.items() if len(set(values)) > 1}


def planned(trial: Trial) -> dict[str, Any]:
    """The resolved settings that decide a run's result, but for its seed and what the fingerprints cover."""
    names = [*names_in(ModelSettings, OptimizationSettings), "max_steps"]
    names += [name for name in names_in(TuningSettings) if name.startswith("lora")]
    return {
        name: trial.config["settings"].get(name)
        for name in names
        if name not in ("seed", "preset", "init_from")
    }
