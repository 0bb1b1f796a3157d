"""Flags from the settings classes."""

import argparse
import dataclasses
import difflib
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from llama_small.config import fields
from llama_small.errors import UserError


class Parser(argparse.ArgumentParser):
    """Only the flags that were given are parsed into values, and a mistake is one line."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"llama-small {command}",
            usage="%(prog)s [flags]",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def add_settings(self, title: str, settings: Any, without: Collection[str] = ()) -> None:
        group = self.add_argument_group(title)
        for field in dataclasses.fields(settings):
            if field.name in without:
                continue
            parse, text, options = field.metadata["parse"], field.metadata["help"], dict[str, Any]()
            if parse is fields.switch:
                options["action"] = argparse.BooleanOptionalAction
            elif isinstance(parse, fields.OneOf):
                options["metavar"] = "|".join(parse.choices)
            else:
                options["metavar"] = "PATH" if parse is fields.path else "NAME" if parse is str else "VALUE"
            if field.metadata["many"]:
                options |= {"nargs": "+", "action": "extend"}
            if field.default not in (None, ()) and field.default is not False:
                text += f" (default: {field.default})"
            group.add_argument(fields.flag_name(field.name), help=text.replace("%", "%%"), **options)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", default=False, help="print the result as JSON")

    def given(self, arguments: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(arguments)
        if unknown:
            close = difflib.get_close_matches(unknown[0].split("=")[0], self._option_string_actions, n=1)
            self.error(f"unexpected {unknown[0]}" + "".join(f"; did you mean {flag}?" for flag in close))
        return vars(values)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.rstrip('.')} (see `{self.prog} --help`).")
