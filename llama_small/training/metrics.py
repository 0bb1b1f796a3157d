"""metrics.jsonl, and the same numbers in TensorBoard."""

import json
import textwrap
import time
from pathlib import Path
from typing import Any

from llama_small import storage

NOT_CURVES = ("step", "tokens", "time", "seconds", "loss_is_estimate")


class Metrics:
    def __init__(self, run_folder: Path, step: int) -> None:
        """Goes on from `step`. Later events came from work that was lost and will be done again."""
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and only one rank needs it.

        self._path = run_folder / "metrics.jsonl"
        self.events = [event for event in read_events(self._path) if event["step"] <= step]
        with storage.atomically(self._path) as aside:
            aside.write_text("".join(json.dumps(event) + "\n" for event in self.events))
        self._board: Any = SummaryWriter(str(run_folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def record(self, **event: Any) -> None:
        event["time"] = round(time.time(), 3)
        self.events.append(event)
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")
        for name in event.keys() - NOT_CURVES:
            tag = f"validation/{name[4:]}" if name.startswith("val_") else f"train/{name}"
            is_estimate = name == "loss" and event["loss_is_estimate"]
            self._board.add_scalar(tag + "_estimate" * is_estimate, event[name], event["step"])

    def record_sample(self, text: str, step: int) -> None:
        # TensorBoard renders Markdown. In an indented block, the model's words stay text.
        block = textwrap.indent("\n".join(text.splitlines()), "    ", lambda line: True)
        self._board.add_text("sample", block, step)

    def close(self) -> None:
        self._board.close()


def read_events(path: Path) -> list[dict[str, Any]]:
    events = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            events.append(json.loads(line))
        except ValueError:  # A kill or a full disk can tear the last line.
            continue
    return events
