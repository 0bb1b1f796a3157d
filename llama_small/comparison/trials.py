"""A run folder as a report sees it, finished or not."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llama_small import storage
from llama_small.comparison.labels import Point, shareable
from llama_small.config.saved import PATH_SETTINGS, arguments_of, read_run_config
from llama_small.file_names import CONFIG_FILE, DIVERGENCE_FILE, METRICS_FILE, SUMMARY_FILE, is_run_folder
from llama_small.run.metrics import read_events

Status = Literal["finished", "unfinished", "not started", "diverged", "failed"]
ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'(=])(?:/|[A-Za-z]:\\)[^\s"',)]+""")


@dataclass(eq=False)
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
    def is_settled(self) -> bool:
        return self.status in ("finished", "diverged")

    @property
    def shareable_message(self) -> str:
        return ABSOLUTE_PATH.sub(lambda match: shareable(match[0]), self.message)

    def command(self, place: Callable[[str], str] = str) -> str:
        """Repeats the run, in a folder of its own. `place` rewrites each path."""
        if not self.config:
            return ""
        values = self.config["requested"] | {"out": None, "wandb": None}
        for name in (*PATH_SETTINGS, "cache_dir"):
            if value := values.get(name):
                values[name] = list(map(place, value)) if isinstance(value, list) else place(value)
        return self._launched(arguments_of(values))

    @property
    def longer_command(self) -> str:
        longer = 3 * int(self.spent("tokens"))
        return self._launched(["--config", str(self.folder / CONFIG_FILE), "--max-tokens", str(longer)])

    def _launched(self, arguments: list[str]) -> str:
        launcher = ["torchrun"]
        if (processes := self.config["execution"]["processes"]) > 1:
            launcher += ["--nproc-per-node", str(processes)]
        module = "llama_small.finetune" if self.config["requested"].get("model") else "llama_small.train"
        return shlex.join([*launcher, "-m", module, *arguments])


def is_settled(folder: Path) -> bool:
    """Training it again would give the same."""
    return (folder / SUMMARY_FILE).exists() or (folder / DIVERGENCE_FILE).exists()


def read_trial(folder: Path) -> Trial:
    if not is_run_folder(folder):
        return Trial(folder, "not started")
    trial = Trial(folder, "unfinished", read_run_config(folder))
    trial.seed = trial.config["settings"]["seed"]
    # The summary first: a run that ends meanwhile must not pass for finished with half of its events.
    if (folder / SUMMARY_FILE).exists():
        trial.status = "finished"
        trial.summary = storage.read_json(folder / SUMMARY_FILE)
    elif (folder / DIVERGENCE_FILE).exists():
        trial.status = "diverged"
        trial.message = storage.read_json(folder / DIVERGENCE_FILE)["message"]
    trial.events = list(read_events(folder / METRICS_FILE))
    if trial.status == "finished" and not trial.curve("val_loss"):
        trial.status = "failed"
        trial.message = f"its {METRICS_FILE} is missing or empty"
    return trial
