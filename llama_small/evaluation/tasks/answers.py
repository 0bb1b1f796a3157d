"""Reading and checking a model's answers. Its text is parsed, never run."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from llama_small.reading.formats.records import RecordError

MARK = r"(?:####|\banswer is\b|\banswer:)"
NUMBER = r"([-\u2212]?)\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|\.\d+)"
DECORATION = r"(?:[\s:*$]|\\[$(\[]|\\boxed\{){0,20}"
WORKING = r"(?:(?:[-+*/x\u00d7\u00f7\d$() =]|[.,](?=\d)){1,80}=[ $]*)?"  # "The answer is 3 * 6 = 18"
MARKED_NUMBER = re.compile(MARK + DECORATION + WORKING + NUMBER, re.IGNORECASE)
OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
PLAIN_SIGNS = str.maketrans("\u00d7x\u00f7\u2212", "**/-")
LONGEST_ANSWER = 100


@dataclass(frozen=True)
class Task:
    expected: Callable[[str, str], Any]  # from a record's question and answer
    read: Callable[[str], Any]  # a completion's answer, or None
    is_right: Callable[[Any, Any], bool]  # given what was read and what is expected


def final_number(text: str) -> Fraction | None:
    """The last one that is marked as the answer, or a number that is the whole text."""
    marked = MARKED_NUMBER.findall(f"#### {text}" if re.fullmatch(NUMBER, text.strip().rstrip(".")) else text)
    sign, digits = marked[-1] if marked else ("", "")
    digits = digits.replace(",", "")
    if not 0 < len(digits) <= LONGEST_ANSWER or re.search("/0+$", digits):
        return None
    return Fraction(digits) * (-1 if sign else 1)


def reference_number(question: str, answer: str) -> Fraction:
    number = final_number(answer)
    if number is None:
        raise RecordError('its answer has no final number, marked "#### N" or "The answer is N"')
    return number


def puzzle_numbers(question: str, answer: str = "") -> list[int]:
    numbers = [int(digits) for digits in re.findall(r"\d{1,9}", question)]
    if len(numbers) == 5 and 24 in numbers:  # The question names the goal too.
        numbers.remove(24)
    if len(numbers) != 4:
        raise RecordError(f"its question has {len(numbers)} numbers, not four")
    return sorted(numbers)


def final_expression(text: str) -> str | None:
    """What follows the last mark, or else the last line, without its "= 24"."""
    *before, last = re.split(MARK, text, flags=re.IGNORECASE)
    lines = last.strip(" :*\n").splitlines() or [""]
    line = lines[0 if before else -1].strip(" .$`*")
    expression = re.sub(r"=\s*24$|^24\s*=", "", line).translate(PLAIN_SIGNS)
    is_arithmetic = len(expression) <= LONGEST_ANSWER and re.fullmatch(r"[0-9+\-*/() ]+", expression)
    return " ".join(expression.split()) if is_arithmetic else None


def makes_24(expression: str, numbers: list[int]) -> bool:
    used: list[int] = []

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
            return OPERATIONS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError

    try:
        return value(ast.parse(expression, mode="eval").body) == 24 and sorted(used) == numbers
    except (SyntaxError, ZeroDivisionError):
        return False


TASKS = {
    "gsm8k": Task(reference_number, final_number, operator.eq),
    "game24": Task(puzzle_numbers, final_expression, makes_24),
}
