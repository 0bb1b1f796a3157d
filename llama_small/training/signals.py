"""Ctrl-C and SIGTERM as a request to stop, which all ranks act on at the same point."""

import os
import signal
import threading
from types import FrameType, TracebackType
from typing import Self

from llama_small.errors import UserError
from llama_small.parallel.world import World

# SIGBREAK is Windows' Ctrl-Break, the only signal that one process can send to another there.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


class StoppedError(UserError):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.label = "stopped"
        self.exit_code = 128 + signal_number

    def at(self, place: str) -> Self:
        self.args = (f"{place}. The same command goes on from there.",)
        return self


class StopRequests:
    def __init__(self, world: World) -> None:
        self._world = world
        self.received = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def check(self) -> None:
        """Raise on all ranks if any was asked to stop."""
        if self._launcher not in (None, os.getppid()):  # torchrun was killed, and left its workers running.
            self.received = signal.SIGTERM
        if number := self._world.largest(int(self.received)):
            raise StoppedError(number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.received = number

    def __enter__(self) -> Self:
        names = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        # nohup ignores SIGHUP on purpose.
        heeded = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._receive) for number in heeded}
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
