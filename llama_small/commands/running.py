"""Running a command: failures as one line with an exit code."""

import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llama_small.errors import UserError

SECONDS_FOR_FIRST_RANK_TO_SPEAK = 5


def run_command(command: Callable[[Sequence[str]], None], arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what this encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(arguments)
    except UserError as error:
        return _report(f"{error.label}: {error}", error.exit_code)
    except KeyboardInterrupt:
        return _report("stopped.", 130)
    except BrokenPipeError:  # Our output was piped into something like `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _report(f"error: {error}. What was saved before is whole: fix this and run it again.", 1)
    return 0


def leave(exit_code: int) -> NoReturn:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # gloo's threads abort the process if they free a tensor while Python is shutting down.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_code)
    sys.exit(exit_code)


def _report(message: str, exit_code: int) -> int:
    from llama_small.console import printable  # Slow to import, and --help needs none of it.

    message = printable(message)
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun buries a worker's output under its own traceback, but ends with this file's message.
        failure = {
            "message": message,
            "extraInfo": {"py_callstack": message, "timestamp": str(int(time.time()))},
        }
        Path(error_file).write_text(json.dumps({"message": failure}))
        if os.environ.get("RANK", "0") != "0":
            # Most errors reach every rank. torchrun ends this wait as soon as the first has said it.
            time.sleep(SECONDS_FOR_FIRST_RANK_TO_SPEAK)
            return exit_code
    with suppress(OSError):
        print(message, file=sys.stderr)
    return exit_code
