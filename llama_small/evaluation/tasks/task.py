"""What a task with checkable answers provides. A model's text is parsed, never run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MARK = r"(?:####|\banswer is\b|\banswer:)"
LONGEST_ANSWER = 100


@dataclass(frozen=True)
class Task:
    expected: Callable[[str, str], Any]  # from a record's question and answer
    read: Callable[[str], Any]  # a completion's answer, or None
    is_right: Callable[[Any, Any], bool]  # given what was read and what is expected
