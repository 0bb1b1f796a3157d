"""Flags from the settings classes."""

import argparse
import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from llama_small.config import fields
from llama_small.config.own_code import OneOfOrOwn
from llama_small.errors import UserError
from llama_small.locations import without_secrets

METAVARS: dict[Any, str] = {
    fields.path: "PATH",
    str: "NAME",
    fields.text: "TEXT",
    fields.count: "N",
    fields.whole: "N",
    fields.vocabulary: "N",
    fields.duration: "TIME",
}
EXAMPLES = {
    "train": "--data corpus/ --time 10m --out runs/mine",
    "finetune": "--model runs/mine --data instructions.json --lora",
    "ablate": "--data corpus/ --max-tokens 1M --scheduler cosine linear",
    "report": "base=runs/before mine=runs/after",
    "generate": 'runs/mine --prompt "Once upon a time"',
    "evaluate": "runs/mine --data test.txt",
    "export": "runs/mine --gguf mine.gguf",
    "prepare": "--data corpus/",
    "tokenizer": "--data corpus/ --vocab-size 8192 --out tokenizer.model",
    "game24": "--out puzzles/",
    "cache": "--clear",
    "ablate finetune": "--model runs/mine --data instructions.json --lr 1e-4 1e-3",
}
_OFF: dict[str, Any] = {"action": "store_const", "const": [False], "help": argparse.SUPPRESS}


class _Switches(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [value == "true" for value in values] or [True])


class Parser(argparse.ArgumentParser):
    """Only the flags that were given are parsed into values, and a mistake is one line."""

    def __init__(self, command: str, description: str | None, operands: str = "") -> None:
        usage = " ".join(filter(None, ["%(prog)s", operands, "[flags]"]))
        super().__init__(
            f"llama-small {command}",
            usage=f"{usage}\nexample: %(prog)s {EXAMPLES[command]}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def add_settings(
        self,
        title: str,
        settings: Any,
        without: Collection[str] = (),
        axes: Collection[str] = (),
        only: Collection[str] = (),
        help_texts: Mapping[str, str] = {},
    ) -> None:
        """Each of `axes` takes several values, and gives a list. `help_texts` replace the settings' own."""
        group = self.add_argument_group(title)
        for field in dataclasses.fields(settings):
            if field.name in without or (only and field.name not in only):
                continue
            parse = field.metadata["parse"]
            options: dict[str, Any] = {}
            if parse is fields.switch and field.name in axes:
                options |= {"nargs": "*", "choices": ["true", "false"], "action": _Switches}
                group.add_argument(fields.flag_name(f"no_{field.name}"), dest=field.name, **_OFF)
            elif parse is fields.switch:
                options["action"] = argparse.BooleanOptionalAction
            elif isinstance(parse, OneOfOrOwn):
                options["metavar"] = "|".join([*parse.choices, "FILE.py:NAME"])
            elif isinstance(parse, fields.OneOf):
                options["metavar"] = "|".join(parse.choices)
            else:
                options["metavar"] = METAVARS.get(parse, "VALUE")
            if field.name in axes:  # Given again, as after a script's own, it replaces the values.
                options.setdefault("nargs", "+")
            elif field.metadata["many"]:
                options |= {"nargs": "+", "action": "extend"}
            if options.get("nargs") == "+":
                options["metavar"] = (options["metavar"], "MORE")
            text = help_texts.get(field.name) or _help_text(field)
            group.add_argument(fields.flag_name(field.name), help=text.replace("%", "%%"), **options)

    def add_switch(self, flag: str, text: str) -> None:
        self.add_argument(flag, action="store_true", default=False, help=text)

    def add_json(self) -> None:
        self.add_switch("--json", "print the result as JSON")

    def add_model(self) -> None:
        self.add_argument(
            "model", metavar="MODEL", help="a run (its best/), model folder, checkpoint or Hub name"
        )

    def given(self, arguments: Sequence[str]) -> dict[str, Any]:
        for argument in arguments:
            if argument != argument.encode(errors="replace").decode() and not os.path.lexists(argument):
                shown = ascii(without_secrets(argument))
                raise UserError(f"{shown} holds bytes that are not text in this terminal's encoding.")
        values, unknown = self.parse_known_args(arguments)
        if unknown:
            close = difflib.get_close_matches(unknown[0].split("=")[0], self._option_string_actions, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            self.error(f"unexpected {without_secrets(unknown[0])}{hint}")
        return vars(values)

    def error(self, message: str) -> NoReturn:
        message = " ".join(map(without_secrets, message.split(" ")))  # It may quote a misplaced URL.
        raise UserError(f"{message.rstrip('.')} (see `{self.prog} --help`).")


def _help_text(field: dataclasses.Field[Any]) -> str:
    text: str = field.metadata["help"]
    if field.default in (None, ()) or field.default is False:
        return text
    return f"{text} (default: {'yes' if field.default is True else fields.as_text(field.default)})"
