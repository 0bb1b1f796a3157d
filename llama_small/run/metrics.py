"""metrics.jsonl, and the same numbers in TensorBoard and, on request, Weights & Biases."""

import json
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE, METRICS_FILE, TENSORBOARD
from llama_small.run.board import Board

NOT_CURVES = ("step", "tokens", "time", "seconds", "loss_is_estimate")


class Metrics:
    def __init__(self, run_folder: Path, step: int, wandb_project: str | None = None) -> None:
        """Goes on from `step`. Later events came from work that was lost and will be done again."""
        self._path = run_folder / METRICS_FILE
        rewrite_events(
            self._path, (event for event in read_events(self._path) if step and event["step"] <= step)
        )
        self._board = Board(run_folder / TENSORBOARD, step + 1 if step else 0)
        self._wandb = _start_wandb(wandb_project, run_folder) if wandb_project else None

    def record(self, **event: Any) -> None:
        event["time"] = round(time.time(), 3)
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")
        curves = {}
        for name in event.keys() - NOT_CURVES:
            tag = f"validation/{name[4:]}" if name.startswith("val_") else f"train/{name}"
            if name == "loss" and event["loss_is_estimate"]:
                tag += "_estimate"
            curves[tag] = event[name]
        self._board.add_scalars(curves, event["step"])
        if self._wandb:
            self._wandb.log(curves | {"step": event["step"]})

    def record_sample(self, text: str, step: int) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb  # Slow to import.

        # TensorBoard renders Markdown. In an indented block, the model's words stay text.
        block = textwrap.indent("\n".join(text.splitlines()), "    ", lambda line: True)
        self._board.add(text_pb("sample/text_summary", block), step)

    def close(self, is_finished: bool = True) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=0 if is_finished else 1)


def _start_wandb(project: str, run_folder: Path) -> Any:
    """It is sent the curves and the settings, but no text of the corpus or the model."""
    import wandb

    config = storage.read_json(run_folder / CONFIG_FILE)
    # W&B never takes an id twice, so the id lives and dies with the folder, where wandb notes it.
    attempts = sorted(run_folder.glob("wandb/*run-*_*-*"))
    try:
        run = wandb.init(
            project=project,
            name=run_folder.resolve().name,
            id=attempts[-1].name.partition("_")[2].partition("-")[2] if attempts else None,
            resume="allow",
            dir=run_folder,
            config=config["settings"],
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True),
        )
    except wandb.errors.Error as error:
        raise UserError(f"--wandb: {error}") from None
    run.define_metric("*", step_metric="step")  # Its own counter can't go back after a kill.
    return run


def read_events(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as lines:
        lines.seek(max(0, path.stat().st_size - last_bytes) if last_bytes else 0)
        for line in lines:
            with suppress(ValueError):  # A kill or a full disk can tear the last line.
                yield json.loads(line)


def rewrite_events(path: Path, events: Iterable[dict[str, Any]]) -> None:
    with storage.atomically(path) as aside, aside.open("w") as file:
        file.writelines(json.dumps(event) + "\n" for event in events)
