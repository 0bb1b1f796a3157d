"""A TensorBoard log that is written at once. SummaryWriter's thread loses its last seconds to a kill."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

FILE_PREFIX = "events.out.tfevents."


class Board:
    def __init__(self, folder: Path, first_step: int = 0) -> None:
        """It overrules what earlier files say of `first_step` and later ones."""
        folder.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of the times in their names, and nodes' clocks can differ.
        names = " ".join(file.name for file in folder.iterdir())
        after_others = [int(stamp) + 1 for stamp in re.findall(rf"{FILE_PREFIX}(\d+)", names)]
        self._path = folder / f"{FILE_PREFIX}{max([int(time.time()), *after_others])}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, values: Mapping[str, float], step: int = 0) -> None:
        self.add(Summary(value=[{"tag": tag, "simple_value": value} for tag, value in values.items()]), step)

    def add(self, summary: Summary, step: int = 0) -> None:
        self._write(step=step, summary=summary)

    def _write(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
