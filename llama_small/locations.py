"""Places that the user names, which are paths, URLs or models on the Hub."""

import os
import re
from pathlib import Path

HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?")
# The second form is a password with a slash or another mark that should have been escaped.
LOGIN = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#\[:]*:(?!\d*(?:[/?#]|$)).*?@)", re.DOTALL)


def is_hub_name(name: str) -> bool:
    """A mistyped path, such as runs/mien, must not be sent to the Hub and open a stranger's model."""
    match = HUB_NAME.fullmatch(name)
    is_file = name.endswith((".model", ".json"))
    return bool(match and not is_file and match[1] != "runs" and not Path(match[1]).exists())


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    """A URL without its password and query, which may be a signature; a path as it is."""
    return LOGIN.sub("", location).partition("?")[0] if is_url(location) else location


def from_anywhere(location: str) -> str:
    """The form that is saved: it means the same in any working folder, and holds no secret."""
    return without_secrets(location) if is_url(location) else os.path.abspath(os.path.expanduser(location))


def short_name(location: str) -> str:
    """For what people share: the last name that is no pattern, without folders or secrets."""
    names = re.split(r"[/\\]", from_anywhere(location))
    name = next((name for name in reversed(names) if name and "*" not in name), "data")
    return "".join(character if character.isprintable() else "\ufffd" for character in name)
