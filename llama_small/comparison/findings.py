"""Trials to a ranking of their settings, and to the effect of each axis."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from llama_small.comparison.intervals import Comparison, Interval
from llama_small.comparison.labels import Point, label
from llama_small.comparison.trials import Trial

METRIC_NAMES = {"val_loss": "validation loss", "val_bits_per_byte": "bits per byte"}
OTHER_TEXT = "validated on other text"


@dataclass(eq=False)
class Setting:
    points: list[Point]
    trials: list[Trial]
    unranked_because: str = ""
    plain_mean: float = 0.0
    mean: float = 0.0  # with an estimate in place of each seed that only other settings have
    behind: Interval | None = None  # the best setting
    is_noisy: bool = False

    @property
    def label(self) -> str:
        return label(self.points[0])

    @property
    def finished(self) -> list[Trial]:
        """One for each seed: a repeat of a run is no new evidence."""
        return list(
            {trial.seed: trial for trial in reversed(self.trials) if trial.status == "finished"}.values()
        )[::-1]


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
        real = sorted(
            (match for match in self.by_match if match[1].is_real), key=lambda match: match[1].estimate
        )
        return (real[-1], real[0]) if real and real[0][1].estimate < 0 < real[-1][1].estimate else None


@dataclass
class Findings:
    metric: str
    axes: dict[str, list[str]]
    ranked: list[Setting]  # the best first
    unranked: list[Setting]
    skipped: list[tuple[Point, str]]
    effects: list[Effect] = field(default_factory=list)
    noise: float | None = None
    test_name: str = ""
    test_scores: dict[str, float] | None = None

    @property
    def settings(self) -> list[Setting]:
        return self.ranked + self.unranked

    @property
    def trials(self) -> list[Trial]:
        return [trial for setting in self.settings for trial in setting.trials]

    @property
    def winner(self) -> Trial | None:
        """The best run of the best setting."""
        return min(self.ranked[0].finished, key=lambda t: t.best(self.metric) or 0) if self.ranked else None


def analyse(trials: list[Trial], skipped: list[tuple[Point, str]]) -> Findings:
    axes: dict[str, list[str]] = defaultdict(list)
    for axis, value in dict.fromkeys(pair for t in trials for point in t.points for pair in point.items()):
        axes[axis].append(value)
    ranked, unranked = _settings(trials)
    # A loss is per token, and depends on the context. Bits per byte at least measure the same text.
    units = {
        (t.config["fingerprints"]["tokenizer"], t.config["settings"]["seq_len"])
        for s in ranked
        for t in s.finished
    }
    findings = Findings(
        "val_bits_per_byte" if len(units) > 1 else "val_loss", dict(axes), ranked, unranked, skipped
    )
    if ranked:
        _compare(findings)
    return findings


def _settings(trials: list[Trial]) -> tuple[list[Setting], list[Setting]]:
    texts = Counter(
        trial.config["fingerprints"]["validation"] for trial in trials if trial.status == "finished"
    )
    commonest = max(texts, key=texts.__getitem__, default=None)
    settings: dict[tuple[str, bool], Setting] = {}
    for trial in sorted(trials, key=lambda trial: trial.seed):
        is_other = bool(
            commonest and trial.config and trial.config["fingerprints"]["validation"] != commonest
        )
        new = Setting(trial.points, [], OTHER_TEXT * is_other)
        settings.setdefault((str(trial.points[0]), is_other), new).trials.append(trial)
    for setting in settings.values():
        statuses = Counter(trial.status for trial in setting.trials)
        if statuses["diverged"]:  # Its surviving seeds would flatter it.
            setting.unranked_because = f"diverged in {statuses['diverged']} of {len(setting.trials)} runs"
        elif not statuses["finished"]:
            setting.unranked_because = setting.unranked_because or " or ".join(statuses)
    everything = list(settings.values())
    return [s for s in everything if not s.unranked_because], [s for s in everything if s.unranked_because]


def _compare(findings: Findings) -> None:
    settings = findings.ranked
    seeds = sorted({trial.seed for setting in settings for trial in setting.finished})
    scores = np.full((len(settings), len(seeds)), np.nan)
    for row, setting in zip(scores, settings, strict=True):
        row[[seeds.index(t.seed) for t in setting.finished]] = [
            t.best(findings.metric) for t in setting.finished
        ]
    matches = _matches(settings, findings.axes)
    comparison = Comparison(scores, averaged_effects=sum(len(pairs) > 1 for pairs in matches.values()))
    best = int(comparison.means.argmin())
    for index, setting in enumerate(settings):
        setting.mean, setting.is_noisy = float(comparison.means[index]), bool(comparison.is_noisy[index])
        setting.plain_mean = float(np.nanmean(scores[index]))
        setting.behind = comparison.difference([(index, best)]) if index != best else None
    for (axis, better, worse), pairs in matches.items():
        if fmean(comparison.means[b] - comparison.means[a] for a, b in pairs) < 0:
            better, worse, pairs = worse, better, {(b, a): rest for (a, b), rest in pairs.items()}
        by_match = [(rest, comparison.difference([(b, a)])) for (a, b), rest in pairs.items()]
        compared = [(b, a) for a, b in pairs]
        gain = comparison.difference(compared)
        count = round(fmean(len(settings[i].finished) for pair in pairs for i in pair))
        needed = None if gain.is_real else comparison.seeds_to_resolve(compared, count)
        findings.effects.append(Effect(axis, better, worse, gain, by_match, count, needed))
    findings.noise = comparison.deviation if comparison.freedom else None
    findings.ranked = sorted(settings, key=lambda setting: setting.mean)


def matched_groups(settings: list[Setting], axis: str) -> list[tuple[Point, dict[str, int]]]:
    """Settings that differ in `axis` alone: the other axes' values, and a setting's index for each value."""
    groups: dict[str, tuple[Point, dict[str, int]]] = {}
    for index, setting in enumerate(settings):
        for point in setting.points:
            rest = {name: value for name, value in point.items() if name != axis}
            groups.setdefault(str(rest), (rest, {}))[1][point[axis]] = index
    return list(groups.values())


def _matches(
    settings: list[Setting], axes: dict[str, list[str]]
) -> dict[tuple[str, str, str], dict[tuple[int, int], Point]]:
    """For two values of an axis, the pairs of settings that differ in just those."""
    matches: dict[tuple[str, str, str], dict[tuple[int, int], Point]] = defaultdict(dict)
    for axis, values in axes.items():
        for rest, group in matched_groups(settings, axis):
            for first, second in itertools.combinations([value for value in values if value in group], 2):
                if group[first] != group[second]:
                    matches[axis, first, second].setdefault((group[first], group[second]), rest)
    return matches
