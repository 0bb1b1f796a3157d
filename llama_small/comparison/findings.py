"""Trials to a ranking of their settings, and to the effect of each axis."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llama_small.comparison.best_of import Choice, choose, without
from llama_small.comparison.intervals import Comparison, Interval, comparable_means
from llama_small.comparison.labels import Point, label
from llama_small.comparison.measures import Measure, Question, choose_measure, sources_of
from llama_small.comparison.trials import Trial

OTHER_TEXT = "validated on other text"
# A setting with this many times the typical deviation is pointed out.
NOISY_RATIO = 4


@dataclass(eq=False)
class Setting:
    points: list[Point]
    trials: list[Trial]
    unranked_because: str = ""
    mean: float = 0.0  # with an estimate in place of each seed that only other settings have
    behind: Interval | None = None  # the first setting
    noise: float | None = None

    @property
    def label(self) -> str:
        return label(self.points[0])

    @property
    def finished(self) -> list[Trial]:
        """One for each seed: a repeat of a run is no new evidence."""
        by_seed: dict[int, Trial] = {}
        for trial in self.trials:
            if trial.status == "finished":
                by_seed.setdefault(trial.seed, trial)
        return list(by_seed.values())

    @property
    def is_beaten(self) -> bool:
        return bool(self.behind and self.behind.is_real and self.behind.estimate > 0)


@dataclass(frozen=True)
class Effect:
    """By how much one value of an axis is better than another, over settings that match in all else."""

    axis: str
    better: str
    worse: str
    gain: Interval
    by_match: list[tuple[Point, Interval]]
    seeds: int
    seeds_needed: int | None  # to tell the two apart, if they aren't yet and it is within reach

    @property
    def reversal(self) -> tuple[tuple[Point, Interval], tuple[Point, Interval]] | None:
        """The clearest real gain and real loss, if there are both."""
        real = [match for match in self.by_match if match[1].is_real]
        real.sort(key=lambda match: match[1].estimate)
        return (real[-1], real[0]) if real and real[0][1].estimate < 0 < real[-1][1].estimate else None


@dataclass
class Findings:
    question: Question
    measure: Measure
    axes: dict[str, list[str]]
    ranked: list[Setting]  # the best first
    unranked: list[Setting]
    skipped: list[tuple[Point, str]]
    choosing: list[Trial]  # the runs that chose values for --best-of, and count for nothing else
    choices: list[Choice]
    effects: list[Effect] = field(default_factory=list)
    noise: float | None = None
    test_name: str = ""
    test_scores: dict[str, Any] | None = None

    @property
    def settings(self) -> list[Setting]:
        return self.ranked + self.unranked

    @property
    def trials(self) -> list[Trial]:
        return [trial for setting in self.settings for trial in setting.trials] + self.choosing

    @property
    def judged(self) -> list[Trial]:
        return [trial for setting in self.ranked for trial in setting.finished]

    @cached_property
    def sources(self) -> list[str]:
        return sources_of(self.judged)

    @property
    def compared_axes(self) -> list[str]:
        return [axis for axis in self.axes if axis not in self.question.best_of]

    @property
    def winner(self) -> Trial | None:
        """The best run of the first setting."""
        return min(self.ranked[0].finished, key=self.measure.order) if self.ranked else None

    def paired_trials(self) -> list[list[Trial]]:
        """Each ranked setting's runs. The most widely shared seeds come first, so that like meets like."""
        sharing = Counter(trial.seed for trial in self.judged)
        return [sorted(setting.finished, key=lambda trial: -sharing[trial.seed]) for setting in self.ranked]

    def means(self, score: Callable[[Trial], float | None]) -> dict[Setting, float]:
        """Of the ranked settings whose runs all have this score, comparable even if their seeds differ."""
        rows = {}
        for setting, trials in zip(self.ranked, self.paired_trials(), strict=True):
            known = [value for value in map(score, trials) if value is not None]
            if len(known) == len(trials):
                rows[setting] = known
        return dict(zip(rows, comparable_means(list(rows.values())), strict=True)) if rows else {}

    def is_noisy(self, setting: Setting) -> bool:
        return bool(setting.noise and self.noise and setting.noise > NOISY_RATIO * self.noise)

    def unresolved(self, distance: float) -> list[Setting]:
        """Those that are neither beaten by the first, nor surely within `distance` of it."""

        def is_close(behind: Interval | None) -> bool:
            return bool(behind and behind.margin and abs(behind.estimate) + behind.margin <= distance)

        return [setting for setting in self.ranked[1:] if not (setting.is_beaten or is_close(setting.behind))]

    def matched_groups(self, axis: str) -> list[tuple[Point, dict[str, int]]]:
        """Settings that differ in `axis` alone: the other axes' values, and each value's place in ranked."""
        groups: dict[str, tuple[Point, dict[str, int]]] = {}
        for index, setting in enumerate(self.ranked):
            for point in setting.points:
                rest = without(point, [axis, *self.question.best_of])
                groups.setdefault(str(rest), (rest, {}))[1][point[axis]] = index
        return list(groups.values())


def analyse(
    trials: list[Trial], skipped: list[tuple[Point, str]], question: Question | None = None
) -> Findings:
    question = question or Question()
    axes: dict[str, list[str]] = defaultdict(list)
    for axis, value in dict.fromkeys(pair for t in trials for point in t.points for pair in point.items()):
        axes[axis].append(value)
    choosing = [trial for trial in trials if trial.chooses]
    settings = _settings([trial for trial in trials if not trial.chooses])
    comparable = [trial for setting in settings if not setting.unranked_because for trial in setting.finished]
    measure = choose_measure(comparable + [t for t in choosing if t.status == "finished"], question)
    for setting in settings:
        if not setting.unranked_because and any(measure.of(trial) is None for trial in setting.finished):
            setting.unranked_because = "not yet scored"
    ranked = [setting for setting in settings if not setting.unranked_because]
    unranked = [setting for setting in settings if setting.unranked_because]
    choices = choose(choosing, question.best_of, measure)
    findings = Findings(question, measure, dict(axes), ranked, unranked, skipped, choosing, choices)
    if ranked:
        _compare(findings)
    return findings


def _settings(trials: list[Trial]) -> list[Setting]:
    texts = Counter(t.config["fingerprints"]["validation"] for t in trials if t.status == "finished")
    commonest = max(texts, key=texts.__getitem__, default=None)
    settings: dict[tuple[str, bool], Setting] = {}
    for trial in sorted(trials, key=lambda trial: trial.seed):
        is_other = bool(
            commonest and trial.config and trial.config["fingerprints"]["validation"] != commonest
        )
        new = Setting(trial.points, [], OTHER_TEXT if is_other else "")
        settings.setdefault((str(trial.points[0]), is_other), new).trials.append(trial)
    for setting in settings.values():
        statuses = Counter(trial.status for trial in setting.trials)
        if statuses["diverged"]:  # Its surviving seeds would flatter it.
            setting.unranked_because = f"diverged in {statuses['diverged']} of {len(setting.trials)} runs"
        elif not statuses["finished"]:
            setting.unranked_because = setting.unranked_because or " or ".join(statuses)
    return list(settings.values())


def _compare(findings: Findings) -> None:
    settings = findings.ranked
    measure = findings.measure
    costs = [list(map(measure.cost, trials)) for trials in findings.paired_trials()]
    matches = _matches(findings)
    averaged_effects = sum(len(pairs) > 1 for pairs in matches.values())
    comparison = Comparison(costs, averaged_effects, measure.resolution)
    means = findings.means(measure.of)
    losses = findings.means(lambda trial: trial.at_best(measure.curve))
    # Small models often have equal accuracies. The loss then decides their order.
    ranked = sorted(settings, key=lambda setting: (measure.sign * means[setting], losses[setting]))
    first = settings.index(ranked[0])
    for index, setting in enumerate(settings):
        setting.mean = means[setting]
        setting.behind = comparison.difference([(index, first)]) if index != first else None
        setting.noise = comparison.own_deviation(index)
    for (axis, worse, better), pairs in matches.items():
        if comparison.difference(list(pairs)).estimate < 0:
            better, worse = worse, better
            pairs = {(b, a): rest for (a, b), rest in pairs.items()}
        gain = comparison.difference(list(pairs))
        by_match = [(rest, comparison.difference([pair])) for pair, rest in pairs.items()]
        seeds = comparison.shared_seeds(list(pairs))
        needed = None if gain.is_real else comparison.seeds_to_resolve(list(pairs))
        findings.effects.append(Effect(axis, better, worse, gain, by_match, seeds, needed))
    findings.noise = comparison.deviation
    findings.ranked = ranked


def _matches(findings: Findings) -> dict[tuple[str, str, str], dict[tuple[int, int], Point]]:
    """For two values of an axis, the pairs of settings that differ in just those."""
    matches: dict[tuple[str, str, str], dict[tuple[int, int], Point]] = defaultdict(dict)
    for axis in findings.compared_axes:
        for rest, group in findings.matched_groups(axis):
            values = [value for value in findings.axes[axis] if value in group]
            for first, second in itertools.combinations(values, 2):
                if group[first] != group[second]:
                    matches[axis, first, second].setdefault((group[first], group[second]), rest)
    return matches
