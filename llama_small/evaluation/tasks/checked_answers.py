"""Accuracy on questions whose answers can be checked."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TextIO

from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.tuning_settings import Fields
from llama_small.console import Progress, say
from llama_small.errors import UserError
from llama_small.evaluation.tasks.task import Task
from llama_small.generation.generator import Completion, Generator, Prompt
from llama_small.reading.conversations import header_names, tell_unused
from llama_small.reading.documents import Tally
from llama_small.reading.formats.records import RecordError
from llama_small.reading.objects import read_objects
from llama_small.reading.schema.record_shapes import conversation_in
from llama_small.reading.sources import sources_to_score
from llama_small.tokenizer.turns import text_of

# A model without a template is asked in this form, and stopped before it invents another question.
PLAIN_FORM = "Question: {}\nAnswer:"
NEXT_QUESTION = "\nQuestion:"


class Problem(NamedTuple):
    messages: list[dict[str, str]]
    question: str
    expected: Any
    path: str = ""


class Outcome(NamedTuple):
    """Of one problem's samples."""

    right: int
    majority_is_right: bool
    unfinished: int
    unreadable: int


def read_problems(task: Task, data: DataSettings, fields: Fields | None) -> list[Problem]:
    fields = fields or Fields()
    unused: set[str] = set()

    def parse(record: dict[str, Any]) -> Problem:
        conversation = conversation_in(record, fields, needs_response=False)
        conversation.refuse_lost_fields()
        unused.update(name for name, _ in conversation.unused)
        messages = conversation.messages
        answer = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
        if not messages:
            raise RecordError("it has no question")
        question = text_of(messages[-1])
        return Problem(messages, question, task.expected(question, answer))

    problems = []
    tally = Tally()
    for source in sources_to_score(data):
        records = chain.from_iterable(
            read_objects(file, data, tally, parse, header_names(fields)) for file in source.files
        )
        found = [problem._replace(path=source.label) for problem in islice(records, data.max_documents)]
        if not found:
            raise UserError(f"{source.name} has no questions.")
        problems += found
    tell_unused(sorted(unused))
    if tally.bad:
        say(f"Skipped {tally.bad:,} bad records")
    return problems


def score_task(
    generator: Generator, task: Task, problems: list[Problem], settings: GenerationSettings, predictions: Path
) -> dict[str, Any]:
    """Each prediction is saved as it comes. An answer that was cut off is wrong."""
    prompts: list[Prompt] = [
        p.messages if generator.has_template else PLAIN_FORM.format(p.question) for p in problems
    ]
    if not generator.has_template:
        settings = replace(settings, stop=(*settings.stop, NEXT_QUESTION))
    completions = generator.complete(prompts, settings)
    samples = settings.num_samples
    by_path: dict[str, list[Outcome]] = {}
    predictions.parent.mkdir(parents=True, exist_ok=True)
    with (
        predictions.open("x", buffering=1) as file,
        closing(Progress("Question", len(problems), "")) as progress,
    ):
        for problem in problems:
            outcome = _check(task, problem, islice(completions, samples), file)
            by_path.setdefault(problem.path, []).append(outcome)
            progress.advance(1)
    scores = _scores([*chain(*by_path.values())], samples) | {"predictions": str(predictions)}
    if len(by_path) > 1:
        scores["paths"] = {path: _scores(outcomes, samples) for path, outcomes in by_path.items()}
    return scores


def _check(task: Task, problem: Problem, completions: Iterable[Completion], predictions: TextIO) -> Outcome:
    answers = []
    unfinished = unreadable = 0
    for completion in completions:
        answer = None
        if completion.ending == "length":
            unfinished += 1
        elif (answer := task.read(completion.text)) is None:
            unreadable += 1
        is_right = answer is not None and task.is_right(answer, problem.expected)
        answers.append((answer, is_right))
        facts = {
            "question": problem.question,
            **vars(completion),
            "answer": answer,
            "right": is_right,
            "expected": problem.expected,
        }
        predictions.write(json.dumps(facts, default=str) + "\n")
    return Outcome(sum(is_right for _, is_right in answers), majority(answers), unfinished, unreadable)


def _scores(outcomes: list[Outcome], samples: int) -> dict[str, Any]:
    rights = [outcome.right for outcome in outcomes]
    scores: dict[str, Any] = {"questions": len(outcomes), "accuracy": fmean(rights) / samples}
    if samples > 1:
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        scores |= {f"pass@{k}": fmean(pass_at(k, samples, right) for right in rights) for k in ks}
        scores["majority_vote"] = fmean(outcome.majority_is_right for outcome in outcomes)
    scores["unfinished"] = sum(outcome.unfinished for outcome in outcomes)
    scores["unreadable"] = sum(outcome.unreadable for outcome in outcomes)
    return scores


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples hold a right one: the unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: list[tuple[Any, bool]]) -> bool:
    """Whether the commonest answer is right. Of equals, the first one given wins."""
    commonest = Counter(pair for pair in answers if pair[0] is not None).most_common(1)
    return bool(commonest and commonest[0][0][1])
