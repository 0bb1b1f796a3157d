"""A conversation's turns, where no template lays them out."""

from collections.abc import Mapping


def text_of(turn: Mapping[str, str]) -> str:
    """Its content, and then the input that the content refers to."""
    return "\n\n".join(filter(None, [turn["content"], turn.get("input")]))
