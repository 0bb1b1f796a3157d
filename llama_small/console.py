"""Messages and progress, on standard error so that standard output holds only results."""

import os
import re
import sys
import threading
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tqdm import tqdm

SECONDS_BETWEEN_PLAIN_LINES = 15
_already_said: ContextVar[set[str] | None] = ContextVar("already_said", default=None)

tqdm.set_lock(threading.RLock())  # Its own lock spans processes, and starts one more to clean up after it.


def speaks() -> bool:
    """Under torchrun, only the first rank prints."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str = "") -> None:
    if (said := _already_said.get()) is not None:
        if message in said:
            return
        said.add(message)
    if speaks():
        # A closed pipe or terminal must not end a run before it has saved.
        with suppress(OSError):
            tqdm.write(printable(message), file=sys.stderr)


@contextmanager
def each_message_once(said: set[str]) -> Iterator[None]:
    token = _already_said.set(said)
    try:
        yield
    finally:
        _already_said.reset(token)


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey, and the bytes that aren't text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def short(number: float, unit: str = "") -> str:
    """1234567 -> 1.23M"""
    return f"{number:.0f}{unit}" if number < 1000 else str(tqdm.format_sizeof(number, unit))


def some(names: Sequence[str], shown: int = 3) -> str:
    """a, b, c and 2 more"""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def duration(seconds: float) -> str:
    return str(tqdm.format_interval(seconds))


def aligned(rows: Sequence[Sequence[str]], text_columns: Container[int] = (0,)) -> str:
    """A table, with text to the left of its column and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column in text_columns else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return printable("\n".join(lines))


class Progress:
    """A bar on a terminal, and a plain line now and then in a log file."""

    def __init__(self, title: str, total: int, unit: str, start: int = 0) -> None:
        self._title = title
        self._total = total
        self._start = self._done = start
        self._began = self._printed = time.monotonic()
        self._amount = (lambda size: short(size, "B")) if unit == "B" else str
        self._bar = tqdm(
            desc=printable(title),
            total=total,
            initial=start,
            unit_scale=unit == "B",
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            disable=not (speaks() and sys.stderr.isatty()),
            dynamic_ncols=True,
            leave=False,
        )
        self.status = ""
        self._has_begun = False

    def advance(self, amount: int) -> None:
        self._done += amount
        self._bar.set_postfix_str(self.status, refresh=False)
        self._bar.update(amount)
        now = time.monotonic()
        if amount and not self._has_begun:
            # The first step includes compiling, and says nothing about the rest.
            self._start = self._done
            self._began = now
            self._has_begun = True
        elif self._bar.disable and amount and now - self._printed >= SECONDS_BETWEEN_PLAIN_LINES:
            self._printed = now
            if not self._total:  # It isn't known.
                say(f"{self._title} {self._amount(self._done)}")
                return
            left = max(0, self._total - self._done) * (now - self._began) / (self._done - self._start)
            position = f"{self._title} {self._amount(self._done)}/{self._amount(self._total)}"
            say(", ".join(filter(None, [position, self.status, f"{duration(left)} left"])))

    def close(self) -> None:
        self._bar.close()
