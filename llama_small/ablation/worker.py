"""A process that trains one cell after another, so that importing and compiling are paid for once.

It reads a line of JSON for each cell, and answers with the exit code.
"""

import gc
import json
import os
import signal
import sys
import threading
from queue import SimpleQueue

from llama_small.config.settings import Settings
from llama_small.errors import DivergedError, UserError
from llama_small.process import importing


def main() -> None:
    jobs, replies = SimpleQueue[str](), os.fdopen(os.dup(1), "w")
    threading.Thread(target=_listen, args=[jobs], daemon=True).start()
    with importing():
        from llama_small.run.start import train
    while True:
        job, exit_code = json.loads(jobs.get()), 0
        with open(job["log"], "a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        try:
            print(train(Settings.of(**job["settings"])).description, flush=True)
        except UserError as error:
            print(f"{error.label}: {error}", flush=True)
            exit_code = error.exit_code
        print(exit_code, file=replies, flush=True)
        if exit_code not in (0, DivergedError.exit_code):  # It was stopped, or its state can't be trusted.
            os._exit(exit_code)
        gc.collect()


def _listen(jobs: "SimpleQueue[str]") -> None:
    for line in sys.stdin:
        jobs.put(line)
    signal.raise_signal(signal.SIGTERM)  # The grid's command is gone: save, and leave.


if __name__ == "__main__":
    main()
