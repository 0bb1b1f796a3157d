"""Fine-tune a LLaMA model on instructions, chats or text. Running the same command again resumes it."""

import sys
from collections.abc import Sequence

from llama_small.commands.running import leave, run_command
from llama_small.commands.training import run_training


def main(arguments: Sequence[str]) -> None:
    run_training(arguments, __doc__, tunes=True)


if __name__ == "__main__":
    leave(run_command(main, sys.argv[1:]))
