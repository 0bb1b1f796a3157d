"""Accuracy on questions whose answers can be checked."""

import json
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import GenerationSettings
from llama_small.console import Progress, say
from llama_small.errors import UserError
from llama_small.evaluation.tasks.answers import Task
from llama_small.generation.generator import Generator, Prompt
from llama_small.reading.conversations import PROMPT_FIELDS, Fields, conversation_in
from llama_small.reading.documents import Tally
from llama_small.reading.formats.records import RecordError
from llama_small.reading.objects import read_objects
from llama_small.reading.sources import source_to_score

# A model without a template is asked in this form, and stopped before it invents another question.
PLAIN_FORM, NEXT_QUESTION = "Question: {}\nAnswer:", "\nQuestion:"


class Problem(NamedTuple):
    messages: list[dict[str, str]]
    question: str
    expected: Any


def read_problems(task: Task, data: DataSettings, fields: Fields) -> list[Problem]:
    def parse(record: dict[str, Any]) -> Problem:
        messages = conversation_in(record, fields, needs_response=False).messages
        answer = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
        if not messages:
            raise RecordError("it has no question")
        question = "\n\n".join(filter(None, [messages[-1]["content"], messages[-1].get("input")]))
        return Problem(messages, question, task.expected(question, answer))

    source, tally = source_to_score(data), Tally()
    records = chain.from_iterable(
        read_objects(file, data, tally, parse, fields or PROMPT_FIELDS) for file in source.files
    )
    if not (problems := list(islice(records, data.max_documents))):
        raise UserError(f"{source.name} has no questions.")
    if tally.bad:
        say(f"Skipped {tally.bad:,} bad records")
    return problems


def score_task(
    writer: Generator, task: Task, problems: list[Problem], settings: GenerationSettings, predictions: Path
) -> dict[str, Any]:
    """Each prediction is saved as it comes. An answer that was cut off is wrong."""
    prompts: list[Prompt] = [
        p.messages if writer.has_template else PLAIN_FORM.format(p.question) for p in problems
    ]
    if not writer.has_template:
        settings = replace(settings, stop=(*settings.stop, NEXT_QUESTION))
    completions, samples = writer.complete(prompts, settings), settings.num_samples
    rights, votes, counts = [], [], Counter[str]()
    predictions.parent.mkdir(parents=True, exist_ok=True)
    with (
        predictions.open("x", buffering=1) as file,
        closing(Progress("Question", len(problems), "")) as progress,
    ):
        for problem in problems:
            answers = []
            for completion in islice(completions, samples):
                answer = None if completion.ending == "length" else task.read(completion.text)
                is_right = answer is not None and task.is_right(answer, problem.expected)
                answers.append((answer, is_right))
                counts["unfinished" if completion.ending == "length" else "unreadable"] += answer is None
                facts = {
                    "question": problem.question,
                    **vars(completion),
                    "answer": answer,
                    "right": is_right,
                }
                file.write(json.dumps(facts | {"expected": problem.expected}, default=str) + "\n")
            rights.append(sum(is_right for _, is_right in answers))
            votes.append(majority(answers))
            progress.advance(1)
    scores: dict[str, Any] = {"questions": len(problems), "accuracy": fmean(rights) / samples}
    if samples > 1:
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        scores |= {f"pass@{k}": fmean(pass_at(k, samples, right) for right in rights) for k in ks}
        scores["majority_vote"] = fmean(votes)
    return (
        scores
        | {name: counts[name] for name in ("unfinished", "unreadable")}
        | {"predictions": str(predictions)}
    )


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples hold a right one: the unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: list[tuple[Any, bool]]) -> bool:
    """Whether the commonest answer is right. Of equals, the first one given wins."""
    commonest = Counter(pair for pair in answers if pair[0] is not None).most_common(1)
    return bool(commonest and commonest[0][0][1])
