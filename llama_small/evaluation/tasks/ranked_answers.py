"""Accuracy on questions that a model answers by the text that it finds likeliest."""

import math
from contextlib import closing
from itertools import islice
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from llama_small.evaluation.scorer import Scored, Scorer
from llama_small.evaluation.tasks.question_shapes import Question
from llama_small.evaluation.tasks.questions import Questions

Z_95 = NormalDist().inv_cdf(0.975)


class _Outcome(NamedTuple):
    credit: float
    chance: float  # the credit that a blind guess would earn
    surprisal: float  # of the right answer
    credit_by_character: float = 0


def score_questions(scorer: Scorer, questions: Questions) -> dict[str, Any]:
    """The scores of all the questions together, with those of each file under "files"."""
    asked = [question for of_file in questions.by_file.values() for question in of_file]
    continuations = [(question.context, choice) for question in asked for choice in question.choices]
    outcomes = []
    with closing(scorer.score(continuations)) as scored:
        for question in asked:
            choices = list(islice(scored, len(question.choices)))
            outcomes.append(_outcome(question, choices, scorer.tokenizer.vocab_size))
    remaining = iter(outcomes)
    files = {
        name: _scores(questions.task, list(islice(remaining, len(of_file))))
        for name, of_file in questions.by_file.items()
    }
    return _scores(questions.task, outcomes) | {"files": files}


def wilson_interval(share: float, count: int) -> list[float]:
    """At 95%. Unlike the normal approximation, it holds near 0 and 1, where small models are on LAMBADA."""
    weight = Z_95**2 / count
    middle = (share + weight / 2) / (1 + weight)
    reach = Z_95 * math.sqrt((share * (1 - share) + weight / 4) / count) / (1 + weight)
    return [max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))]


def _outcome(question: Question, choices: list[Scored], vocab_size: int) -> _Outcome:
    assert question.right is not None
    # An exact sum, so that the order of equal terms can't break a tie.
    surprisals = [math.fsum(choice.surprisals) for choice in choices]
    if len(choices) == 1:  # The answer competes with every other text.
        return _Outcome(float(choices[0].is_greedy), vocab_size ** -len(choices[0].ids), surprisals[0])
    by_character = [
        surprisal / len(text.removeprefix(" "))
        for surprisal, text in zip(surprisals, question.choices, strict=True)
    ]
    return _Outcome(
        _credit(surprisals, question.right),
        1 / len(choices),
        surprisals[question.right],
        _credit(by_character, question.right),
    )


def _credit(surprisals: list[float], right: int) -> float:
    """Equals share it. Were it the first one's, a model that knows nothing would do well on pairs."""
    least = min(surprisals)
    return 1 / surprisals.count(least) if surprisals[right] == least else 0.0


def _scores(task: str, outcomes: list[_Outcome]) -> dict[str, Any]:
    accuracy = fmean(outcome.credit for outcome in outcomes)
    scores = {
        "questions": len(outcomes),
        "accuracy": accuracy,
        "interval": wilson_interval(accuracy, len(outcomes)),
        "chance": fmean(outcome.chance for outcome in outcomes),
    }
    if task == "choice":
        scores["normalized_accuracy"] = fmean(outcome.credit_by_character for outcome in outcomes)
    if task == "last-word":
        scores["perplexity"] = math.exp(min(fmean(outcome.surprisal for outcome in outcomes), 700))
    return scores
