"""A run folder as a report sees it, finished or not."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from llama_small import storage
from llama_small.comparison.labels import Point, shareable
from llama_small.config.saved import PATH_SETTINGS, arguments_of, read_run_config
from llama_small.file_names import (
    BEST,
    DIVERGENCE_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    WEIGHTS_FILE,
    is_run_folder,
)
from llama_small.model.llama import EMBEDDING, HEAD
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
    chooses: bool = False  # a value for --best-of
    task_scores: dict[str, Any] = field(default_factory=dict)

    def having(self, name: str) -> list[dict[str, Any]]:
        """The events with this value, after the first weights."""
        return [event for event in self.events if name in event and event["step"]]

    def at_best(self, name: str) -> float | None:
        """Of the model in best/, which has the lowest loss on the whole validation text."""
        return min(self.having("val_loss"), key=lambda event: event["val_loss"], default={}).get(name)

    def final(self, name: str) -> float | None:
        return next((event[name] for event in reversed(self.having(name))), None)

    def spent(self, what: Literal["steps", "tokens", "seconds"]) -> float:
        last = self.events[-1] if self.events else {}
        return self.summary.get(what) or last.get("step" if what == "steps" else what, 0)

    @property
    def sources(self) -> list[str]:
        """Of its validation text, if there are several."""
        names: dict[str, Any] = next(reversed(self.having("val_loss")), {})
        return [name.removeprefix("val_loss/") for name in names if name.startswith("val_loss/")]

    @property
    def parameters(self) -> int | None:
        return sum(self._weight_sizes.values()) or None

    @property
    def flops_per_token(self) -> int:
        """Six for each weight that is multiplied, which an embedding is only if it is also the head."""
        sizes = self._weight_sizes
        is_tied = HEAD not in sizes
        return 6 * sum(size for name, size in sizes.items() if is_tied or not name.endswith(EMBEDDING))

    @cached_property
    def _weight_sizes(self) -> dict[str, int]:
        """From the file's header: a variant may add weights, and its code must not be run."""
        try:
            with safe_open(self.folder / BEST / WEIGHTS_FILE, "numpy") as file:
                return {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):  # People delete weights and keep the curves.
            return {}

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
        return self._launched(["--extend", str(self.folder), "--max-tokens", str(longer)])

    def _launched(self, arguments: list[str]) -> str:
        command = "finetune" if self.config["requested"].get("model") else "train"
        launcher = ["llama-small", command]
        if (processes := self.config["execution"]["processes"]) > 1:
            launcher = ["torchrun", "--nproc-per-node", str(processes), "-m", f"llama_small.{command}"]
        return shlex.join([*launcher, *arguments])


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
    if trial.status == "finished" and not trial.having("val_loss"):
        trial.status = "failed"
        trial.message = f"its {METRICS_FILE} is missing or empty"
    return trial
