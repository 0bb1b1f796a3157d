"""Game of 24 puzzles with worked answers: four numbers from 1 to 13, each used once, must make 24."""

import random
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

HELD_OUT = {"test": 0.15, "validation": 0.05}


class Step(NamedTuple):
    left: Fraction
    sign: str
    right: Fraction
    result: Fraction


def make_sets(answers_per_puzzle: int, seed: int) -> dict[str, list[dict[str, str]]]:
    """Records by split. A puzzle is in one split, whatever the order of its numbers."""
    puzzles = [
        p for p in combinations_with_replacement(range(1, 14), 4) if solutions(tuple(map(Fraction, p)))
    ]
    draw, sets, total = random.Random(seed), {}, len(puzzles)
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
    numbers, options = draw.sample(puzzle, 4), solutions(tuple(map(Fraction, puzzle)))
    whole = [steps for steps in options if all(step.result.denominator == 1 for step in steps)]
    left, lines = [(Fraction(number), str(number)) for number in numbers], []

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
