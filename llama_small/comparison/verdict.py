"""Findings in plain words."""

import math
from collections import Counter
from typing import NamedTuple

from llama_small.comparison.differences import other_differences
from llama_small.comparison.findings import METRIC_NAMES, Effect, Findings
from llama_small.comparison.intervals import Interval
from llama_small.comparison.labels import Point, label, phrase, plural
from llama_small.config.fields import flag_name


class Verdict(NamedTuple):
    headline: str
    effects: list[str]
    notes: list[str]


def make_verdict(findings: Findings) -> Verdict:
    return Verdict(_headline(findings), _effects(findings), _notes(findings))


def amount(interval: Interval) -> str:
    """0.21 (0.19 to 0.23)"""
    value, margin = interval
    if margin is None:
        return f"{value:.4f}"
    digits = min(5, max(2, 1 - math.floor(math.log10(max(margin, 1e-9)))))
    return f"{value:.{digits}f} ({value - margin:.{digits}f} to {value + margin:.{digits}f})"


def _headline(findings: Findings) -> str:
    if not findings.ranked:
        return "No verdict: no setting has finished without diverging."
    best, *others = findings.ranked
    seeds = plural(len(best.finished), "seed")
    score = f"a mean best {METRIC_NAMES[findings.metric]} of {best.plain_mean:.4f} over {seeds}"
    opening = f"Best: {best.label}, with {score}."
    tied = [s for s in others if not (s.behind and s.behind.is_real)]
    if not others:
        return f"Nothing to compare: only one setting is ranked, with {score}."
    if findings.noise is None:
        return f"{opening} With one seed the noise is unknown, so any gap may be chance."
    if not tied:
        return f"{opening} It beats every other setting."
    if len(tied) == len(others):
        return f"{opening} It can't be told apart from any other setting."
    beaten = f"{len(others) - len(tied)} of the {len(others)} others"
    return f"{opening} It beats {beaten}, and can't be told apart from the rest."


def _effects(findings: Findings) -> list[str]:
    sentences = []
    for axis, values in findings.axes.items() if len(findings.ranked) > 1 else ():
        effects = [effect for effect in findings.effects if effect.axis == axis]
        if not effects:
            sentences.append(
                f"No two ranked settings differ in {flag_name(axis)} alone, so its effect is unknown."
            )
            continue
        losses = Counter(effect.worse for effect in effects)
        wins = Counter(effect.better for effect in effects)
        best = min(values, key=lambda value: (not wins[value], losses[value], -wins[value]))
        shown = sorted((e for e in effects if best in (e.better, e.worse)), key=lambda e: e.gain.estimate)
        sentences += [_effect(effect) for effect in shown]
        sentences += filter(None, map(_exception, effects))
    return sentences


def _exception(effect: Effect) -> str | None:
    """What holds in some matched pairs, where the average hides it."""
    better, worse = phrase(effect.axis, effect.better), phrase(effect.axis, effect.worse)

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


def _effect(effect: Effect) -> str:
    better, worse, gain = phrase(effect.axis, effect.better), phrase(effect.axis, effect.worse), effect.gain
    on_average = " on average" * bool(effect.reversal)
    if gain.margin is None:
        return f"{better} was ahead of {worse} by {amount(gain)}, which may be noise."
    if gain.is_real:
        return f"{better} beat {worse} by {amount(gain)}{on_average}."
    opening = f"{better} and {worse} can't be told apart{on_average} with {plural(effect.seeds, 'seed')}"
    if effect.seeds_needed:
        return f"{opening}; about {effect.seeds_needed} would resolve {gain.estimate:.2g}."
    return f"{opening}; any gap is under {gain.estimate + gain.margin:.2g}."


def _notes(findings: Findings) -> list[str]:
    notes = _scope(findings) if findings.ranked else []
    if findings.metric != "val_loss":
        notes.append(
            "Tokenizers or sequence lengths differ, so runs are compared in bits per byte of the same text."
        )
    if findings.noise is not None and len(findings.ranked) > 1:
        notes.append(
            f"Seed noise is {findings.noise:.2g} (one deviation). All intervals hold together at 95%."
        )
    if len({tuple(trial.seed for trial in setting.finished) for setting in findings.ranked}) > 1:
        notes.append("The settings have finished different seeds. The ranking and the gaps allow for that.")
    notes += [
        f"Far noisier than the rest, so judged by its own noise: {s.label}."
        for s in findings.ranked
        if s.is_noisy
    ]
    notes += [f"Not ranked, {setting.unranked_because}: {setting.label}." for setting in findings.unranked]
    notes += [f"Skipped, {label(point)}: {reason}." for point, reason in findings.skipped]
    notes += [
        f"Failed: {t.folder.name}, {t.shareable_message.rstrip('.')}."
        for t in findings.trials
        if t.status == "failed"
    ]
    if waiting := sum(trial.status in ("unfinished", "not started") for trial in findings.trials):
        notes.append(f"The ranking leaves out {plural(waiting, 'unfinished run')}, and may still change.")
    if scores := findings.test_scores:
        notes.append(
            f"On {findings.test_name}, best/ has a loss of {scores['loss']:.4f}: "
            f"{scores['bits_per_byte']:.3f} "
            "bits per byte."
        )
    return notes


def _scope(findings: Findings) -> list[str]:
    """What the verdict holds for."""
    plans = [trial.config["settings"] for trial in findings.trials if trial.config]
    is_tuned = any("base" in trial.config.get("fingerprints", ()) for trial in findings.trials)
    recipes = (
        "AdamW on trained weights" if is_tuned else " and ".join(sorted({plan["recipe"] for plan in plans}))
    )
    rates, notes = sorted({plan["lr"] for plan in plans}), [f"Recipe: {recipes}."]
    if len(rates) == 1:
        notes[0] += f" Only one learning rate was tried ({rates[0]:g}), and another could change the verdict."
    elif "lr" not in findings.axes:
        notes[0] += " Each setting had only one learning rate, and another could change the verdict."
    elif (rate := findings.ranked[0].finished[0].config["settings"]["lr"]) in (rates[0], rates[-1]):
        notes[0] += (
            f" The best rate is the {'lowest' if rate == rates[0] else 'highest'} one tried: look beyond it."
        )
    trials = [trial for setting in findings.ranked for trial in setting.finished]
    if unnamed := other_differences(trials, findings.axes):
        notes.append(f"Besides their labels, the settings differ in {', '.join(unnamed)}.")
    return notes
