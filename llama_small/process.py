"""This process: a quick start, and the cores and memory that it may use."""

import atexit
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A short spin bridges the pause between two of decoding's operations. Only GNU's OpenMP has that setting.
WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
WAITING_VARIABLES = (*WAITING, "KMP_BLOCKTIME", "KMP_LIBRARY")


def let_idle_threads_sleep() -> None:
    """OpenMP's threads spin while they wait, and on a busy machine that starves the one they wait for.

    It reads these variables once, when torch is imported. A user's own choice stands.
    """
    if not any(name in os.environ for name in WAITING_VARIABLES):
        os.environ.update(WAITING)


@contextmanager
def importing() -> Iterator[None]:
    """Importing torch makes a million lasting objects, which the collector would visit again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report each frozen object as a leak.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_memory(root: Path = Path("/")) -> float:
    """The tightest limit on this process's control groups, which containers and Slurm set, in bytes."""
    memberships = root / "proc/self/cgroup"
    limits = [math.inf]
    for line in memberships.read_text("utf-8").splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller, and version 2 one for all.
        tree = root / "sys/fs/cgroup" / controllers
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # It is out of sight, or its limit is "max".
                limits.append(int((tree / folder / name).read_bytes()))
    return min(limits)
