"""Failures that the user can act on. Commands print them as one line, without a traceback."""

import importlib.util


class UserError(Exception):
    """Bad flags or data. The message names the place, the cause and the way out."""

    label = "error"
    exit_code = 2


class DivergedError(UserError):
    """Training blew up. What was saved before it did is intact."""

    exit_code = 3

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason, advice)
        self.reason = reason

    def __str__(self) -> str:
        return ". ".join(self.args)


def require(extra: str, purpose: str) -> None:
    """For the extras that are named after their package."""
    if not importlib.util.find_spec(extra):
        raise UserError(f'{purpose} needs {extra}. Run `pip install ".[{extra}]"` in the checkout.')
