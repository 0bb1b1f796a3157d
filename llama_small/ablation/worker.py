"""A process that trains one cell after another, so that importing and compiling are paid for once.

It reads a line of JSON for each cell, and answers with the exit code. Under torchrun, it trains the one
cell that its environment holds: a command line would show a URL's password to every user of the machine.
"""

import gc
import io
import json
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TextIO, TypedDict

from llama_small.config.identity import Config, differences, edited_files, identity_hash
from llama_small.config.settings import Settings
from llama_small.errors import DivergedError, UserError
from llama_small.process import importing

if TYPE_CHECKING:
    from llama_small.training.experiment import Experiment

JOB_VARIABLE = "LLAMA_SMALL_CELL"
# After any other, the process was stopped, or its state can't be trusted.
CLEAN_EXIT_CODES = (0, DivergedError.exit_code)


class Job(TypedDict):
    settings: dict[str, Any]
    planned: Config
    log: str
    failure: str  # the file that says why the cell failed


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # The log is UTF-8, whatever the locale.
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    if JOB_VARIABLE in os.environ:
        os._exit(_attempt(json.loads(os.environ.pop(JOB_VARIABLE))))

    # On Windows, no library can load while a thread waits on standard input, so the pipe moves elsewhere.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    replies = os.fdopen(os.dup(1), "w")
    with importing():
        import llama_small.run.start  # noqa: F401
    jobs = SimpleQueue[Job]()
    threading.Thread(target=_listen, args=[requests, jobs], daemon=True).start()
    while True:
        job = jobs.get()
        with open(job["log"], "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        exit_code = _attempt(job)
        print(exit_code, file=replies, flush=True)
        if exit_code not in CLEAN_EXIT_CODES:
            os._exit(exit_code)
        gc.collect()


def _listen(requests: TextIO, jobs: "SimpleQueue[Job]") -> None:
    for line in requests:
        jobs.put(json.loads(line))
    signal.raise_signal(signal.SIGTERM)  # The grid's command is done, stopped or gone: save, and leave.


def _attempt(job: Job) -> int:
    from llama_small.console import say
    from llama_small.run.start import train

    try:
        result = train(Settings.of(**job["settings"]), check=partial(_refuse_changes, job["planned"]))
        say(result.description)
        return 0
    except UserError as error:
        say(f"{error.label}: {error}")
        reason = str(error)
        exit_code = error.exit_code
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}"
        exit_code = 1
    if exit_code in (1, UserError.exit_code):  # Neither a stop nor a divergence is a failure.
        # Of several ranks, the first to fail knows the cause.
        with suppress(OSError), open(job["failure"], "x", encoding="utf-8", errors="replace") as file:
            file.write(reason.partition("\n")[0])
    return exit_code


def _refuse_changes(planned: Config, experiment: "Experiment") -> None:
    """The cell's folder is named after what was planned, and must hold nothing else."""
    if identity_hash(planned) != experiment.identity:
        changes = differences(planned, experiment.config) + edited_files(planned, experiment.config)
        raise UserError(
            f"{', '.join(changes)} changed after the grid was planned. The same command plans it anew."
        )


if __name__ == "__main__":
    main()
