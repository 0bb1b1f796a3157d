"""Findings as a table for the terminal, and as results.csv and results.json."""

import csv
import io
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from llama_small.comparison.findings import Findings, Setting
from llama_small.comparison.intervals import Interval
from llama_small.comparison.labels import shareable
from llama_small.comparison.trials import Trial
from llama_small.comparison.verdict import Verdict, amount
from llama_small.console import aligned, printable, short

Place = Callable[[str], str]  # rewrites a path


def ranking_rows(findings: Findings) -> list[list[str]]:
    """Figures are means over seeds. For a setting that isn't ranked, they are those so far."""
    measure = findings.measure
    beside = _other_scores(findings)
    title = "accuracy" if measure.task else f"loss on {measure.source}" if measure.source else "best loss"
    sizes = ["parameters", "steps", "tokens", "seconds", "seeds"]
    scores = [measure.of, *beside.values()]
    columns = [findings.means(score) for score in scores]
    rows = [["", "setting", title, "behind the first (95%)", *beside, *sizes]]
    for rank, setting in enumerate(findings.settings, 1):
        trials = setting.trials if setting.unranked_because else setting.finished
        first, *others = (
            _shown([means[setting]] if setting in means else map(score, trials))
            for score, means in zip(scores, columns, strict=True)
        )
        rows.append(
            [
                "" if setting.unranked_because else str(rank),
                setting.label,
                first,
                amount(setting.behind) if setting.behind else setting.unranked_because,
                *others,
                _shown((trial.parameters for trial in trials), short),
                _shown((trial.spent("steps") for trial in trials), "{:,.0f}".format),
                _shown((trial.spent("tokens") for trial in trials), short),
                _shown((trial.spent("seconds") for trial in trials), "{:.0f}".format),
                str(len(setting.finished)),
            ]
        )
    return rows


def as_text(findings: Findings, verdict: Verdict) -> str:
    table = aligned(ranking_rows(findings), text_columns=[1])
    paragraphs = [
        verdict.subject,
        table,
        verdict.headline,
        "\n".join(verdict.effects),
        "\n".join(verdict.notes),
    ]
    return printable("\n\n".join(filter(None, paragraphs)))


def cell_rows(findings: Findings, place: Place) -> list[dict[str, Any]]:
    ranks = {trial: rank for rank, setting in enumerate(findings.ranked, 1) for trial in setting.trials}
    points = {trial: setting.points[0] for setting in findings.settings for trial in setting.trials}
    sources = findings.sources
    rows = []
    for trial in findings.trials:
        row: dict[str, Any] = {
            "rank": ranks.get(trial),
            **points.get(trial, trial.points[0]),
            "seed": trial.seed,
        }
        if findings.choosing:
            row["chooses"] = trial.chooses
        row |= {
            "status": trial.status,
            "best_val_loss": trial.at_best("val_loss"),
            "final_val_loss": trial.final("val_loss"),
            "best_val_bits_per_byte": trial.at_best("val_bits_per_byte"),
        }
        for name in ("val_loss", "val_bits_per_byte"):
            row |= {f"best_{name}/{source}": trial.at_best(f"{name}/{source}") for source in sources}
        if findings.question.task:
            row["task_accuracy"] = trial.task_scores.get("accuracy")
        row |= {
            "parameters": trial.parameters,
            "steps": trial.spent("steps"),
            "tokens": trial.spent("tokens"),
            "seconds": trial.spent("seconds"),
            "message": trial.shareable_message,
            "folder": place(str(trial.folder)),
            "command": trial.command(place),
        }
        rows.append(row)
    return rows


def as_csv(findings: Findings) -> str:
    rows = cell_rows(findings, shareable)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def as_json(findings: Findings, verdict: Verdict, place: Place) -> dict[str, Any]:
    distance = findings.question.resolve
    return {
        "verdict": verdict._asdict(),
        "metric": findings.measure.key,
        "axes": findings.axes,
        "noise": findings.noise,
        "winner": place(str(findings.winner.folder)) if findings.winner else None,
        "is_resolved": bool(findings.ranked) and not findings.unresolved(distance) if distance else None,
        "test_scores": findings.test_scores,
        "ranking": [_setting(setting, findings) for setting in findings.ranked],
        "unranked": [{"setting": s.points[0], "reason": s.unranked_because} for s in findings.unranked],
        "skipped": [{"setting": point, "reason": reason} for point, reason in findings.skipped],
        "effects": [
            {
                "axis": effect.axis,
                "better": effect.better,
                "worse": effect.worse,
                "gain": _interval(effect.gain),
                "reverses": bool(effect.reversal),
                "seeds_needed": effect.seeds_needed,
            }
            for effect in findings.effects
        ],
        "cells": cell_rows(findings, place),
    }


def _other_scores(findings: Findings) -> dict[str, Callable[[Trial], float | None]]:
    """Those that the table shows beside the one it ranks by, by their titles."""
    measure = findings.measure
    scores: dict[str, Callable[[Trial], float | None]] = {}
    if measure.task or measure.source:
        scores["best loss"] = partial(Trial.at_best, name=measure.curve)
    scores["final loss"] = partial(Trial.final, name=measure.curve)
    for source in findings.sources:
        if source != measure.source:
            scores[f"loss on {source}"] = partial(Trial.at_best, name=f"{measure.curve}/{source}")
    if findings.question.task and not measure.task:
        scores["accuracy"] = lambda trial: trial.task_scores.get("accuracy")
    return scores


def _setting(setting: Setting, findings: Findings) -> dict[str, Any]:
    curve = findings.measure.curve
    return {
        "setting": setting.points[0],
        "same_as": setting.points[1:],
        "mean": setting.mean,
        "sources": {
            source: findings.means(partial(Trial.at_best, name=f"{curve}/{source}"))[setting]
            for source in findings.sources
        },
        "seeds": len(setting.finished),
        "behind_first": setting.behind and _interval(setting.behind),
        "is_noisy": findings.is_noisy(setting),
    }


def _interval(interval: Interval) -> dict[str, Any]:
    value, margin = interval
    if margin is None:
        return {"estimate": value, "low": None, "high": None, "is_real": False}
    return {"estimate": value, "low": value - margin, "high": value + margin, "is_real": interval.is_real}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _shown(values: Iterable[float | None], as_text: Callable[[float], str] = "{:.4f}".format) -> str:
    mean = _mean(values)
    return "" if mean is None else as_text(mean)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value
