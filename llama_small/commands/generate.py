"""Continue prompts, or chat. A model with a template is prompted through it."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llama_small.commands.flags import Parser
from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.settings import ExecutionSettings, ModelSettings
from llama_small.console import printable, say
from llama_small.errors import UserError
from llama_small.process import importing

if TYPE_CHECKING:
    from llama_small.generation.generator import Generator, Prompt


def main(arguments: Sequence[str]) -> None:
    parser = Parser("generate MODEL", __doc__)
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
    flags = parser.given(arguments)
    settings, execution = GenerationSettings.among(flags), ExecutionSettings.among(flags)
    prompts: list[Prompt] = flags["prompt"]
    if flags["prompts_file"]:
        from llama_small.reading.prompts import read_prompts

        prompts += read_prompts(
            DataSettings.among(flags | {"data": flags["prompts_file"], "split_on": "lines"})
        )
    with importing():
        from llama_small.api import load

    generator = load(
        flags["model"],
        variant=flags.get("variant", "none"),
        device=execution.device,
        precision=execution.precision,
    ).generator
    printer = _Printer(generator, settings, flags)
    if prompts or not (flags["interactive"] or sys.stdin.isatty()):
        printer.answer([printer.framed(prompt) for prompt in prompts or [""]])
    if flags["interactive"] or (not prompts and sys.stdin.isatty()):
        printer.converse()


class _Printer:
    def __init__(self, generator: "Generator", settings: GenerationSettings, flags: dict[str, Any]) -> None:
        self._generator, self._settings, self._flags = generator, settings, flags
        self._chats = generator.has_template and not flags["raw"]
        if not self._chats and (flags["system"] or flags["input"]):
            raise UserError("--system and --input need a model with a template, and no --raw.")

    def framed(self, prompt: "Prompt") -> "Prompt":
        """As the model takes it: text, or a conversation."""
        system, given_input = self._flags["system"], self._flags["input"]
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if given_input:
            prompt = [*prompt[:-1], {"input": given_input} | prompt[-1]]
        if not self._chats and len(prompt) == 1:
            return "\n\n".join(filter(None, [prompt[0]["content"], prompt[0].get("input")]))
        return (
            [{"role": "system", "content": system}, *prompt]
            if system and prompt[0]["role"] != "system"
            else prompt
        )

    def answer(self, prompts: list["Prompt"]) -> str:
        """Prints every completion, and returns the last one."""
        texts: list[str] = []
        answer, as_json, samples = "", self._flags["json"], self._settings.num_samples
        for update in self._generator.stream(prompts, self._settings, raw=not self._chats):
            prompt = prompts[update.number // samples]
            asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            if not texts and not as_json:
                heading = f"> {asked}\n" * (len(prompts) > 1) if self._chats else asked
                _show("\n---\n" * bool(update.number) + heading)
            texts.append(update.text)
            if not as_json:
                _show(update.text + "\n" * bool(update.ending))
            if update.ending:
                answer = "".join(texts)
                if as_json:
                    facts = {"prompt": asked, "text": answer, "tokens": len(texts), "ending": update.ending}
                    print(json.dumps(facts), flush=True)
                texts = []
        return answer

    def converse(self) -> None:
        say(
            "Type a prompt. "
            + "/new forgets the chat. " * self._chats
            + "Ctrl-C stops an answer, and Ctrl-D leaves."
        )
        history: list[dict[str, str]] = []
        for line in _typed_lines():
            prompt = self.framed(line)
            if self._chats and line == "/new":
                history = []
                continue
            if not isinstance(prompt, str) and history:
                prompt = [*history, prompt[-1]]
            try:
                answer = self.answer([prompt])
                history = (
                    [] if isinstance(prompt, str) else [*prompt, {"role": "assistant", "content": answer}]
                )
            except KeyboardInterrupt:
                print()
            self._settings = replace(self._settings, seed=self._settings.seed + 1)  # Asking again draws anew.


def _typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return say()
        if line.strip():
            yield line.rstrip("\r\n").encode(errors="replace").decode()


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
