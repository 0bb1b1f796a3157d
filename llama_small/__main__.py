"""The llama-small command. Each subcommand is imported only when it is used."""

import importlib
import sys
from collections.abc import Sequence

from llama_small import __version__
from llama_small.commands.running import leave, run_command
from llama_small.errors import UserError

COMMANDS = {
    "train": ("llama_small.train", "pretrain a model, or resume a run"),
    "finetune": ("llama_small.finetune", "teach a model instructions, chats or a task"),
    "ablate": ("llama_small.commands.ablate", "train a grid of settings, and say which differences are real"),
    "report": ("llama_small.commands.report", "compare any runs in the same way"),
    "generate": ("llama_small.commands.generate", "continue prompts, or chat"),
    "evaluate": ("llama_small.commands.evaluate", "score models on text, or on a task's questions"),
    "export": ("llama_small.commands.export", "write a GGUF file for llama.cpp"),
    "prepare": ("llama_small.commands.prepare", "tokenize a corpus ahead of time, and describe it"),
    "tokenizer": ("llama_small.commands.tokenizer", "train a SentencePiece model to keep"),
    "game24": ("llama_small.commands.game24", "write Game of 24 puzzles to fine-tune and test on"),
    "cache": ("llama_small.commands.cache", "show the token cache's place and size, or clear it"),
}


def dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: llama-small COMMAND [flags]\n")
        print("\n".join(f"  {name:<11}{purpose}" for name, (_, purpose) in COMMANDS.items()))
        print("\n`llama-small COMMAND --help` lists a command's flags, and --version gives the release.")
    elif arguments[0] == "--version":
        print(f"llama_small {__version__}")
    elif arguments[0] in COMMANDS:
        importlib.import_module(COMMANDS[arguments[0]][0]).main(arguments[1:])
    else:
        raise UserError(f"no command {arguments[0]!r}: choose from {', '.join(COMMANDS)}.")


def main() -> None:
    leave(run_command(dispatch, sys.argv[1:]))


if __name__ == "__main__":
    main()
