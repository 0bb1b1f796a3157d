"""Findings in plain words."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llama_small.comparison.differences import other_differences
from llama_small.comparison.findings import Effect, Findings
from llama_small.comparison.intervals import POWER, Interval
from llama_small.comparison.labels import Point, label, phrase, plural, value_texts
from llama_small.config.fields import flag_name
from llama_small.console import short, some
from llama_small.locations import short_name


class Verdict(NamedTuple):
    subject: str  # what was trained on what, and what the scores are
    headline: str
    effects: list[str]
    notes: list[str]


def make_verdict(findings: Findings) -> Verdict:
    notes = [*_resolution(findings), *_scope(findings), *_noise(findings), *_left_out(findings)]
    if scores := findings.test_scores:
        loss = f"{scores['loss']:.4f}: {scores['bits_per_byte']:.3f} bits per byte"
        notes.append(f"On {findings.test_name}, best/ has a loss of {loss}.")
    return Verdict(_subject(findings), _headline(findings), _effects(findings), notes)


def amount(interval: Interval) -> str:
    """0.21 (0.19 to 0.23)"""
    value, margin = interval
    if margin is None:
        return f"{value:.4f}"
    digits = min(5, max(2, 1 - math.floor(math.log10(margin))))
    return f"{value:.{digits}f} ({value - margin:.{digits}f} to {value + margin:.{digits}f})"


def _listed(labels: list[str]) -> str:
    return "; ".join(labels) if len(labels) <= 3 else plural(len(labels), "setting")


def _subject(findings: Findings) -> str:
    trials = findings.judged
    if not trials:
        return ""
    requests = [trial.config["requested"] for trial in trials]

    def names(setting: str) -> str:
        paths = [path for request in requests for path in request.get(setting) or ()]
        return some(list(dict.fromkeys(map(short_name, paths))), 4)

    def span(values: Sequence[float], as_text: Callable[[float], str]) -> str:
        return " to ".join(dict.fromkeys([as_text(min(values)), as_text(max(values))]))

    sizes = [trial.parameters for trial in trials if trial.parameters]
    models = f"Models of {span(sizes, short)} parameters" if sizes else "Models"
    if bases := [base for request in requests if (base := request.get("model") or request.get("init_from"))]:
        start = f"from {some(list(dict.fromkeys(value_texts('model', bases))))}"
    else:
        recipes = sorted({trial.config["settings"]["recipe"] for trial in trials})
        start = f"from scratch, with the {' and the '.join(recipes)} recipe,"
    data = names("data") or "Python's standard library"
    if "weights" in findings.axes:
        data = f"{', '.join(value_texts('data', requests[0]['data']))} (the weights are in that order)"
    steps = span([trial.spent("steps") for trial in trials], "{:,}".format)
    measure = findings.measure
    return (
        f"{models} were trained {start} on {data} for {steps} steps, "
        f"and validated on {names('val_data') or 'other text from the same place'}. "
        f"A run's score is its best model's {measure.name} ({measure.unit}): "
        f"{'higher' if measure.task else 'lower'} is better."
    )


def _headline(findings: Findings) -> str:
    if not findings.ranked:
        return _why_nothing_is_ranked(findings)
    first, *others = findings.ranked
    score = f"a mean {findings.measure.name} of {first.mean:.4f} over {plural(len(first.finished), 'seed')}"
    tied = [setting for setting in others if not setting.is_beaten]
    if not others:
        return f"Nothing to compare: only one setting is ranked, with {score}."
    if not tied:
        others_ranked = "every other ranked setting" if findings.unranked else "every other setting"
        return f"Best: {first.label}, with {score}. It beats {others_ranked}."
    leads = f"{first.label} leads, with {score}"
    if all(setting.behind and setting.behind.margin is None for setting in others):
        return (
            f"No verdict yet: {leads}. With one seed the noise is unknown, so any difference may be chance."
        )
    if len(tied) == len(others):
        return f"No clear winner: {leads}, but can't be told apart from any other setting."
    rivals = tied[0].label if len(tied) == 1 else f"the other {len(tied)}"
    beaten = f"{len(others) - len(tied)} of the {len(others)} others"
    return f"No single winner: {leads}. It beats {beaten}, but can't be told apart from {rivals}."


def _why_nothing_is_ranked(findings: Findings) -> str:
    groups = [setting.trials for setting in findings.settings] or [[trial] for trial in findings.choosing]
    if all(any(trial.status == "diverged" for trial in trials) for trials in groups):
        return "No verdict: every setting diverged."
    return "No verdict yet: no setting has been trained and scored to its end."


def _effects(findings: Findings) -> list[str]:
    if len(findings.ranked) < 2:
        return []
    sentences = []
    for axis in findings.compared_axes:
        effects = [effect for effect in findings.effects if effect.axis == axis]
        if not effects:
            sentences.append(
                f"No two ranked settings differ in {axis.replace('_', '-')} alone, so its effect is unknown."
            )
            continue
        losses = Counter(effect.worse for effect in effects)
        wins = Counter(effect.better for effect in effects)
        best = min(findings.axes[axis], key=lambda value: (not wins[value], losses[value], -wins[value]))
        shown = sorted((e for e in effects if best in (e.better, e.worse)), key=lambda e: e.gain.estimate)
        sentences += map(_effect, shown)
        sentences += filter(None, map(_exception, effects))
    return sentences


def _effect(effect: Effect) -> str:
    better = phrase(effect.axis, effect.better)
    worse = phrase(effect.axis, effect.worse)
    gain = effect.gain
    on_average = " on average" if len(effect.by_match) > 1 else ""
    if gain.margin is None:
        return f"{better} was ahead of {worse} by {amount(gain)}, which may be noise."
    if gain.is_real:
        return f"{better} beat {worse} by {amount(gain)}{on_average}."
    opening = f"{better} and {worse} can't be told apart{on_average} with {plural(effect.seeds, 'seed')}"
    if effect.seeds_needed:
        chance = f"an {POWER:.0%} chance of showing a lead of {gain.estimate:.2g}"
        return f"{opening}; about {effect.seeds_needed} would have {chance}."
    return f"{opening}; any difference is under {gain.estimate + gain.margin:.2g}."


def _exception(effect: Effect) -> str | None:
    """What holds in some matched pairs, where the average hides it."""
    better = phrase(effect.axis, effect.better)
    worse = phrase(effect.axis, effect.worse)

    def by(match: tuple[Point, Interval]) -> str:
        return f"by {amount(Interval(abs(match[1].estimate), match[1].margin))} with {label(match[0])}"

    if effect.reversal:
        return f"Reversal: {better} beat {worse} {by(effect.reversal[0])}, but lost {by(effect.reversal[1])}."
    real = [match for match in effect.by_match if match[1].is_real]
    if not real or (effect.gain.is_real and real[0][1].estimate > 0):
        return None
    clearest = max(real, key=lambda match: abs(match[1].estimate))
    won, lost = (better, worse) if clearest[1].estimate > 0 else (worse, better)
    return f"But {won} did beat {lost} {by(clearest)}."


def _resolution(findings: Findings) -> list[str]:
    distance = findings.question.resolve
    if not distance or len(findings.ranked) < 2:
        return []
    if unresolved := findings.unresolved(distance):
        return [
            f"Not resolved to {distance:g}: {_listed([setting.label for setting in unresolved])}. "
            "If all runs have finished, raise --max-seeds."
        ]
    return [f"Resolved: every other ranked setting has lost to the first, or is within {distance:g} of it."]


def _scope(findings: Findings) -> list[str]:
    """What the verdict holds for."""
    notes = _choices(findings) if findings.choices else []
    trials = findings.judged
    if not trials:
        return notes
    rates = sorted({trial.config["settings"]["lr"] for trial in findings.trials if trial.config})
    leading = trials[0].config["settings"]["lr"]
    if "lr" not in findings.axes:
        tried = (
            f"Only one learning rate was tried ({leading:g})"
            if len(rates) == 1
            else "Each setting had one learning rate"
        )
        notes.append(f"{tried}, and another could change the verdict. See --best-of.")
    elif "lr" not in findings.question.best_of and leading in (rates[0], rates[-1]):
        edge = "lowest" if leading == rates[0] else "highest"
        notes.append(f"The leading learning rate is the {edge} one tried: look beyond it.")
    if unnamed := other_differences(trials, findings.axes):
        notes.append(f"Besides their labels, the settings differ in {', '.join(unnamed)}.")
    if findings.measure.curve != "val_loss":
        notes.append(
            "Tokenizers or sequence lengths differ, so losses are in bits per byte of the same text."
        )
    return notes


def _choices(findings: Findings) -> list[str]:
    axes = findings.question.best_of
    flags = " and ".join(map(flag_name, axes))
    seed = findings.choosing[0].seed
    notes = [f"Each setting has its own best {flags}, chosen on seed {seed} and judged on others."]
    for axis in axes:
        for edge in ("lowest", "highest"):
            if at_edge := [label(choice.setting) for choice in findings.choices if choice.edge(axis) == edge]:
                settings = "every setting" if len(at_edge) == len(findings.choices) else _listed(at_edge)
                notes.append(
                    f"The best {flag_name(axis)} is at the edge of the list, the {edge} tried, "
                    f"for {settings}. Add a value beyond it."
                )
    for choice in findings.choices:
        if all(trial.status == "diverged" for _, trial in choice.tried):
            notes.append(f"Not ranked, diverged at every value: {label(choice.setting)}.")
    return notes


def _noise(findings: Findings) -> list[str]:
    if findings.noise is None:
        return []
    notes = [
        f"Seed noise is {findings.noise:.2g} (one deviation). "
        "All intervals hold together at 95%, also if you add seeds and look again."
    ]
    if noisy := [s.label for s in findings.ranked if findings.is_noisy(s)]:
        notes.append(f"Far noisier than the rest, so with wider intervals: {_listed(noisy)}.")
    counts = {len(setting.finished) for setting in findings.ranked}
    if 2 in counts:
        notes.append("Two seeds show so little of the noise that their intervals are very wide. Add a third.")
    if len(counts) > 1:
        notes.append(
            "The settings have different numbers of seeds. Each pair is compared on those that both have, "
            "and each mean allows for how the other seeds went."
        )
    return notes


def _left_out(findings: Findings) -> list[str]:
    notes = [f"Not ranked, {setting.unranked_because}: {setting.label}." for setting in findings.unranked]
    notes += [f"Skipped, {label(point)}: {reason}." for point, reason in findings.skipped]
    for trial in findings.trials:
        if trial.status == "failed":
            notes.append(f"Failed: {trial.folder.name}, {trial.shareable_message.rstrip('.')}.")
    if waiting := sum(trial.status in ("unfinished", "not started") for trial in findings.trials):
        notes.append(f"The ranking leaves out {plural(waiting, 'unfinished run')}, and may still change.")
    finished = sum(trial.status == "finished" for setting in findings.ranked for trial in setting.trials)
    if repeats := finished - len(findings.judged):
        notes.append(
            f"The ranking leaves out {plural(repeats, 'repeat')} of a run with the same seed. "
            "To compare folders, name them: report base=FOLDER mine=FOLDER."
        )
    return notes
