"""The Game of 24, its puzzles and its checker: four numbers from 1 to 13, each used once, must make 24."""

import ast
import operator
import random
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

from llama_small.evaluation.tasks.task import LONGEST_ANSWER, MARK, Task
from llama_small.reading.formats.records import RecordError

HELD_OUT = {"test": 0.15, "validation": 0.05}
OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
PLAIN_SIGNS = str.maketrans("\u00d7x\u00f7\u2212", "**/-")


class Step(NamedTuple):
    left: Fraction
    sign: str
    right: Fraction
    result: Fraction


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


TASK = Task(puzzle_numbers, final_expression, makes_24)


def make_sets(answers_per_puzzle: int, seed: int) -> dict[str, list[dict[str, str]]]:
    """Records by split. A puzzle is in one split, whatever the order of its numbers."""
    puzzles = [
        p for p in combinations_with_replacement(range(1, 14), 4) if solutions(tuple(map(Fraction, p)))
    ]
    total = len(puzzles)
    sets = {}
    draw = random.Random(seed)
    draw.shuffle(puzzles)
    for split, share in HELD_OUT.items():
        sets[split] = [_record(puzzles.pop(), draw) for _ in range(round(share * total))]
    sets["train"] = [_record(puzzle, draw) for _ in range(answers_per_puzzle) for puzzle in puzzles]
    return sets


@cache
def solutions(numbers: tuple[Fraction, ...]) -> list[tuple[Step, ...]]:
    """`numbers` ascend. No step needs a negative result: the subtraction can be turned round."""
    if len(numbers) == 1:
        return [()] if numbers[0] == 24 else []
    found: dict[tuple[Step, ...], None] = {}
    for first, second in combinations(range(len(numbers)), 2):
        others = [number for index, number in enumerate(numbers) if index not in (first, second)]
        for step in _steps(numbers[first], numbers[second]):
            if others or step.result == 24:
                found |= dict.fromkeys(
                    (step, *rest) for rest in solutions(tuple(sorted([*others, step.result])))
                )
    return list(found)


def _steps(small: Fraction, large: Fraction) -> Iterator[Step]:
    yield Step(small, "+", large, small + large)
    yield Step(large, "-", small, large - small)
    yield Step(small, "*", large, small * large)
    if small:
        yield Step(large, "/", small, large / small)
        yield Step(small, "/", large, small / large)


def _record(puzzle: tuple[int, ...], draw: random.Random) -> dict[str, str]:
    numbers = draw.sample(puzzle, 4)
    options = solutions(tuple(map(Fraction, puzzle)))
    whole = [steps for steps in options if all(step.result.denominator == 1 for step in steps)]
    left = [(Fraction(number), str(number)) for number in numbers]
    lines = []

    def take(value: Fraction) -> str:
        return left.pop([number for number, _ in left].index(value))[1]

    for step in draw.choice(whole or options):
        left.append((step.result, f"({take(step.left)} {step.sign} {take(step.right)})"))
        a, b = (f"({number})" if number.denominator > 1 else number for number in (step.left, step.right))
        lines.append(f"{a} {step.sign} {b} = {step.result} (left: {' '.join(str(n) for n, _ in left)})")
    return {
        "question": f"Make 24 from {' '.join(map(str, numbers))}",
        "answer": "\n".join([*lines, f"Answer: {left[0][1][1:-1]} = 24"]),
    }
