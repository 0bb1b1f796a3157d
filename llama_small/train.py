"""Pretrain a LLaMA model. Running the same command again resumes it."""

import sys
from collections.abc import Sequence

from llama_small.commands.running import leave, run_command
from llama_small.commands.training import run_training


def main(arguments: Sequence[str]) -> None:
    run_training(arguments, __doc__, tunes=False)


if __name__ == "__main__":
    leave(run_command(main, sys.argv[1:]))
