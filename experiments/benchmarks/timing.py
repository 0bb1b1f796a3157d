"""Running a command as a user would, and measuring it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_small.process import WAITING

LLAMA_SMALL = [str(Path(sys.executable).with_name("llama-small"))]
# Worth up to 30% to the peer. Our commands set the same for themselves.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "2000000000"}


def torchrun(processes: int = 1) -> list[str]:
    program = str(Path(sys.executable).with_name("torchrun"))
    return [program, f"--nproc-per-node={processes}", "-m", "llama_small.train"]


@dataclass(frozen=True)
class Timed:
    output: Any  # the last line of standard output, parsed as JSON
    started: float
    seconds: float
    peak_bytes: int  # resident, of the largest process


def peer_environment(changes: dict[str, str]) -> dict[str, str]:
    """Without the variables that our commands set for themselves, which slow a peer on a quiet machine."""
    return {name: value for name, value in os.environ.items() if name not in WAITING} | changes


def timed(command: list[Any], environment: dict[str, str] | None = None) -> Timed:
    # A child's peak starts from its parent's size, so the benchmark's own process imports no torch.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.time()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=peer_environment(environment or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.time() - started, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise CommandError(errors.read()[-3000:])
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Timed(json.loads(output.readlines()[-1]), started, seconds, peak_bytes)


class CommandError(Exception):
    """Holds the end of the command's standard error."""


def report(label: str, figures: str) -> None:
    print(f"  {label:<34}{figures}", flush=True)
