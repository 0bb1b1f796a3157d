"""Failures that the user can act on. Commands print them as one line, without a traceback."""


class UserError(Exception):
    """Bad flags or data. The message names the place, the cause and the way out."""

    label, exit_code = "error", 2


class DivergedError(UserError):
    """Training blew up. What was saved before it did is intact."""

    exit_code = 3
