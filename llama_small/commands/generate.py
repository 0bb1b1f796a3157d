"""Continue prompts, or chat. A model with a template is prompted through it."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from llama_small.commands.flags import Parser
from llama_small.config.data_settings import DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.settings import ModelSettings
from llama_small.console import printable, say
from llama_small.errors import UserError
from llama_small.process import importing
from llama_small.tokenizer.turns import text_of

if TYPE_CHECKING:
    from llama_small.generation.generator import Generator, Prompt


END_OF_INPUT = "Ctrl-Z followed by Enter" if os.name == "nt" else "Ctrl-D"


def main(arguments: Sequence[str]) -> None:
    flags = _parser().given(arguments)
    settings = GenerationSettings.among(flags)
    execution = ExecutionSettings.among(flags)
    prompts: list[Prompt] = flags["prompt"]
    if flags["prompts_file"]:
        from llama_small.reading.prompts import read_prompts

        file = DataSettings.among(flags | {"data": flags["prompts_file"], "split_on": "lines"})
        prompts += read_prompts(file)
    with importing():
        from llama_small.api import load

    variant = flags.get("variant", "none")
    model = load(flags["model"], variant=variant, device=execution.device, precision=execution.precision)
    printer = _Printer(model.generator, settings, flags)
    is_interactive = flags["interactive"] or (not prompts and sys.stdin.isatty())
    if prompts or not is_interactive:
        printer.answer([printer.framed(prompt) for prompt in prompts or [""]])
    if is_interactive:
        printer.converse()


def _parser() -> Parser:
    parser = Parser("generate", __doc__, "MODEL")
    parser.add_model()
    parser.add_argument(
        "--prompt", nargs="+", action="extend", default=[], metavar="TEXT", help="one or several"
    )
    parser.add_argument(
        "--prompts-file", default=None, metavar="PATH", help="a prompt on each line, or records"
    )
    parser.add_switch("--interactive", "read prompts in turn (the default on a terminal, with no prompt)")
    parser.add_argument("--system", default=None, metavar="TEXT", help="a chat's system message")
    parser.add_argument(
        "--input", default=None, metavar="TEXT", help="the input that an instruction refers to"
    )
    parser.add_switch("--raw", "continue the text itself, without the model's template")
    parser.add_json()
    parser.add_settings("model", ModelSettings, only=["variant"])
    parser.add_settings("decoding", GenerationSettings)
    parser.add_settings("--prompts-file", DataSettings, only=["csv_quotes", "encoding", "skip_bad_records"])
    parser.add_settings("execution", ExecutionSettings, only=["device", "precision"])
    return parser


class _Printer:
    def __init__(self, generator: "Generator", settings: GenerationSettings, flags: dict[str, Any]) -> None:
        self._generator = generator
        self._settings = settings
        self._system: str | None = flags["system"]
        self._input: str | None = flags["input"]
        self._as_json: bool = flags["json"]
        self._chats = generator.has_template and not flags["raw"]
        if not self._chats and (self._system or self._input):
            raise UserError("--system and --input need a model with a template, and no --raw.")

    def framed(self, prompt: "Prompt") -> "Prompt":
        """As the model takes it: text, or a conversation."""
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if not self._chats and len(turns) == 1:
            return text_of(turns[0])
        if self._input:
            turns[-1] = {"input": self._input} | turns[-1]
        if self._system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self._system})
        return turns

    def answer(self, prompts: list["Prompt"]) -> str:
        """Prints every completion, and returns the last one."""
        return self._print_json(prompts) if self._as_json else self._print_as_it_comes(prompts)

    def converse(self) -> None:
        forgetting = "/new forgets the chat. " if self._chats else ""
        say(f"Type a prompt. {forgetting}Ctrl-C stops an answer, and {END_OF_INPUT} leaves.")
        history: list[dict[str, str]] = []
        for line in _typed_lines():
            if self._chats and line == "/new":
                history = []
                continue
            prompt = self.framed(line)
            if isinstance(prompt, list) and history:
                prompt = [*history, prompt[-1]]
            try:
                answer = self.answer([prompt])
                if isinstance(prompt, list):
                    history = [*prompt, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                print()
            self._settings = replace(self._settings, seed=self._settings.seed + 1)  # Asking again draws anew.

    def _print_json(self, prompts: list["Prompt"]) -> str:
        completions = self._generator.complete(prompts, self._settings, raw=not self._chats)
        for number, completion in enumerate(completions):
            print(json.dumps({"prompt": self._asked(prompts, number), **vars(completion)}), flush=True)
        return completion.text

    def _print_as_it_comes(self, prompts: list["Prompt"]) -> str:
        updates = self._generator.stream(prompts, self._settings, raw=not self._chats)
        for number, of_completion in groupby(updates, lambda update: update.number):
            if number:
                _show("\n---\n")
            if not self._chats:
                _show(self._asked(prompts, number))
            elif len(prompts) > 1:
                _show(f"> {self._asked(prompts, number)}\n")
            text = ""
            for update in of_completion:
                _show(update.text)
                text += update.text
                if update.ending:
                    _show("\n")
        return text

    def _asked(self, prompts: list["Prompt"], completion_number: int) -> str:
        prompt = prompts[completion_number // self._settings.num_samples]
        return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def _typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            say()
            return
        if line.strip():
            yield line.rstrip("\r\n").encode(errors="replace").decode()


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
