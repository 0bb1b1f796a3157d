"""What settings are judged by."""

from dataclasses import dataclass, field
from typing import Any

from llama_small.comparison.intervals import ROUNDING
from llama_small.comparison.trials import Trial
from llama_small.errors import UserError
from llama_small.locations import short_name

WHOLE_LOSS = "loss"
ACCURACY = "accuracy"
UNITS = {"val_loss": "nats per token", "val_bits_per_byte": "bits per byte"}


@dataclass(frozen=True)
class Question:
    """What a study asks of its runs, as study.json keeps it."""

    rank_by: str | None = None  # WHOLE_LOSS, ACCURACY or a validation source. By default, the task if any.
    task: dict[str, str] | None = None  # its kind, and the label and key of its questions
    best_of: list[str] = field(default_factory=list)
    resolve: float | None = None

    @property
    def ranks_by_task(self) -> bool:
        return bool(self.task) and self.rank_by in (None, ACCURACY)


@dataclass(frozen=True)
class Measure:
    curve: str  # the event of the whole validation text, in a unit that all of the runs share
    source: str | None = None
    task: str | None = None
    resolution: float = ROUNDING

    @property
    def key(self) -> str:
        if self.task:
            return "task_accuracy"
        return f"{self.curve}/{self.source}" if self.source else self.curve

    @property
    def name(self) -> str:
        if self.task:
            return f"accuracy on {self.task}"
        return f"validation loss on {self.source}" if self.source else "validation loss"

    @property
    def unit(self) -> str:
        return "the share of right answers" if self.task else UNITS[self.curve]

    @property
    def sign(self) -> int:
        """A score times this is a cost: the lower, the better."""
        return -1 if self.task else 1

    def of(self, trial: Trial) -> float | None:
        if self.task:
            return trial.task_scores.get("accuracy")
        return trial.at_best(self.key)

    def cost(self, trial: Trial) -> float:
        score = self.of(trial)
        assert score is not None
        return self.sign * score

    def order(self, trial: Trial) -> tuple[float, float | None]:
        """The lowest is the best run. Small models often have equal accuracies, and the loss then decides."""
        return self.cost(trial), trial.at_best(self.curve)


def choose_measure(trials: list[Trial], question: Question) -> Measure:
    """For finished runs on one validation text."""
    # A loss is per token, and depends on the context. Bits per byte at least measure the same text.
    units = {(t.config["fingerprints"]["tokenizer"], t.config["settings"]["seq_len"]) for t in trials}
    curve = "val_bits_per_byte" if len(units) > 1 else "val_loss"
    if question.ranks_by_task:
        assert question.task
        scores: list[dict[str, Any]] = [trial.task_scores for trial in trials if trial.task_scores]
        # Seeds often agree to the last question by chance.
        one_question = 1 / scores[0]["questions"] if scores else ROUNDING
        return Measure(curve, task=question.task["label"], resolution=one_question)
    return Measure(curve, source=named_source(question.rank_by, sources_of(trials)) if trials else None)


def sources_of(trials: list[Trial]) -> list[str]:
    """The validation sources that all of the runs have a loss for."""
    first, *others = [trial.sources for trial in trials] or [[]]
    return [source for source in first if all(source in sources for sources in others)]


def named_source(rank_by: str | None, sources: list[str]) -> str | None:
    """By its label, or by the path that it was given as."""
    if rank_by is None or rank_by in sources or rank_by == WHOLE_LOSS:
        return rank_by if rank_by in sources else None
    if short_name(rank_by) in sources:
        return short_name(rank_by)
    if len(sources) < 2:
        raise UserError(
            "--rank-by names one of several --val-data paths or --weights sources, and there is one."
        )
    raise UserError(f"--rank-by {short_name(rank_by)}: choose from {', '.join([WHOLE_LOSS, *sources])}.")
