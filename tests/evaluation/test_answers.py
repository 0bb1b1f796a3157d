import itertools
import json
import re
from fractions import Fraction
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest

from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import GenerationSettings
from llama_small.evaluation.tasks.answers import TASKS
from llama_small.evaluation.tasks.checked_answers import Problem, pass_at, read_problems, score_task
from llama_small.evaluation.tasks.game24 import final_expression, makes_24, puzzle_numbers
from llama_small.evaluation.tasks.gsm8k import final_number
from llama_small.generation.generator import Completion
from llama_small.reading.schema.record_shapes import PROMPT_FIELDS, RESPONSE_FIELDS
from tests.support import run, write_records


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 7", 7),
        ("#### 1,234,567", 1234567),
        ("The answer is $1,250.00.", 1250),
        ("the answer is: **-3**", -3),
        ("The answer is 5. No, the answer is 6, since 2 + 4", 6),
        ("#### 0.5", Fraction(1, 2)),
        ("#### 1/2", Fraction(1, 2)),
        ("#### 1/0", None),
        ("It is 7", None),
        (" 18.\n", 18),
        ("The answer is 3 * 6 = 18", 18),
        ("The answer is 18. 2 + 2 = 4", 18),
        (r"The answer is \(\boxed{\$18}\)", 18),
        ("#### " + "9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number_is_the_last_marked_one(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("text", "is_right"),
    [
        ("Answer: 8 / (3 - 8 / 3) = 24", True),  # 23.99999999999999 in floats
        ("8 / 3 = 8/3\n8 \u00f7 (3 \u2212 8 \u00f7 3)", True),
        ("**Answer:** 24 = 8 / (3 - 8 / 3)", True),
        ("Answer: 8 * 3 = 24", False),
        ("Answer: 8 * 3 + 8 - 8 = 24", False),
        ("Answer: 8 + 8 + 3 + 3 = 24", False),
        ("Answer: 8 * 8 / (3 - 3)", False),
        ("Answer: 8 ** 8 ** 3 ** 3", False),
        ("Answer: 8 // (3 - 8 // 3)", False),
        ("Answer: open('escaped', 'w')", False),
        ("Answer: " + "(" * 5000, False),
        ("Answer: (8)(3)(3)(8)", False),
        ("", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_game_of_24_needs_the_four_numbers_and_the_exact_value(text, is_right):
    expression = final_expression(text)
    assert bool(expression and makes_24(expression, [3, 3, 8, 8])) == is_right
    assert not Path("escaped").exists()


def test_the_solver_finds_the_1362_puzzles_with_true_steps_and_none_in_two_sets(command):
    assert command("game24", "--answers-per-puzzle", 2)[0] == 0
    sets = [list(map(json.loads, path.read_text().splitlines())) for path in Path("game24").iterdir()]
    puzzles = [{tuple(puzzle_numbers(record["question"])) for record in records} for records in sets]
    assert sum(map(len, puzzles)) == len(set.union(*puzzles)) == 1362
    for record in itertools.chain(*sets):
        assert makes_24(final_expression(record["answer"]), puzzle_numbers(record["question"]))
        for left, right in re.findall(r"(?m)^(.*) = (\S+) \(left", record["answer"]):
            assert eval(left) == pytest.approx(eval(right))


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    subsets = list(itertools.combinations([True] * 2 + [False] * 5, 3))
    assert pass_at(3, 7, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_samples_are_counted_voted_on_and_saved():
    texts = ["#### 1", "#### 1.0", "#### 2", "#### 1", "#### 3", "#### 3", "#### 2", "no idea"]
    completions = [Completion(text, 3, "length" if n == 3 else "end") for n, text in enumerate(texts)]
    writer = SimpleNamespace(has_template=False, complete=lambda *arguments: iter(completions))
    problems = [Problem([], "one?", 1), Problem([], "two?", 2)]
    scores = score_task(
        writer, TASKS["gsm8k"], problems, GenerationSettings(num_samples=4), Path("saved.jsonl")
    )
    expected = {"accuracy": 3 / 8, "pass@4": 1, "majority_vote": 0.5, "unfinished": 1, "unreadable": 1}
    assert expected.items() <= scores.items()
    assert [json.loads(line)["text"] for line in Path("saved.jsonl").read_text().splitlines()] == texts


def test_a_model_that_learned_its_answers_gets_them_right(command, tuning):
    records = [{"question": "2 + 2?", "answer": "#### 4"}, {"question": "Eggs?", "answer": "The answer is 9"}]
    write_records("train.jsonl", records)
    write_records("val.jsonl", [{"question": "2 + 2", "answer": "#### 4"}])
    write_records("test.jsonl", [*records, {"question": "Eggs?", "answer": 10}])
    folder = run(tuning, data="train.jsonl", val_data="val.jsonl", batch_size=2, max_steps=80).folder
    arguments = [
        "evaluate",
        folder / "final",
        "--task",
        "gsm8k",
        "--data",
        "test.jsonl",
        "--predictions",
        "p.jsonl",
    ]
    assert json.loads(command(*arguments, "--json")[1])["accuracy"] == 2 / 3
    assert "exists" in command(*arguments)[2]


@pytest.mark.parametrize(("prompt", "response"), [*zip(PROMPT_FIELDS, cycle(RESPONSE_FIELDS))])
def test_questions_come_from_every_pair_of_fields(prompt, response):
    data = DataSettings(data=write_records("test.jsonl", [{prompt: "2 + 2?", response: "#### 4"}]))
    (problem,) = read_problems(TASKS["gsm8k"], data, None)
    assert (problem.question, problem.expected) == ("2 + 2?", 4)


def test_each_path_has_its_questions_read_and_scored():
    paths = [write_records(f"{n}.jsonl", [{"question": "?", "answer": f"#### {n}"}] * 3) for n in (1, 2)]
    problems = read_problems(TASKS["gsm8k"], DataSettings(data=paths, max_documents=2), None)
    always_one = SimpleNamespace(
        has_template=False, complete=lambda *_: iter([Completion("1", 1, "end")] * 4)
    )
    scores = score_task(always_one, TASKS["gsm8k"], problems, GenerationSettings(), Path("saved.jsonl"))
    assert (scores["questions"], scores["accuracy"]) == (4, 0.5)
    assert {path: one["accuracy"] for path, one in scores["paths"].items()} == {"1.jsonl": 1, "2.jsonl": 0}
