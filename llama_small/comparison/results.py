"""Findings as a table for the terminal, and as results.csv and results.json."""

import csv
import io
from collections.abc import Callable
from statistics import fmean
from typing import Any

from llama_small.comparison.findings import Findings, Setting
from llama_small.comparison.intervals import Interval
from llama_small.comparison.labels import shareable
from llama_small.comparison.trials import Trial
from llama_small.comparison.verdict import Verdict, amount
from llama_small.console import printable, short

Place = Callable[[str], str]  # rewrites a path


def aligned(rows: list[list[str]], text_column: int = 0) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[text_column] *= -1  # As in printf, that aligns it left.
    lines = ("  ".join("%*s" % pair for pair in zip(widths, row, strict=True)) for row in rows)  # noqa: UP031
    return printable("\n".join(line.rstrip() for line in lines))


def ranking_rows(findings: Findings) -> list[list[str]]:
    """Figures are means over seeds. For a setting that isn't ranked, they are those so far."""
    rows = [["", "setting", "best", "behind the first (95%)", "final", "tokens", "seconds", "seeds"]]
    for rank, setting in enumerate(findings.settings, 1):
        is_ranked = not setting.unranked_because
        trials = setting.finished if is_ranked else setting.trials
        best = (
            f"{setting.plain_mean:.4f}"
            if is_ranked
            else _mean([trial.best(findings.metric) for trial in trials])
        )
        rows.append(
            [
                str(rank) * is_ranked,
                setting.label,
                best,
                amount(setting.behind) if setting.behind else setting.unranked_because,
                _mean([trial.final(findings.metric) for trial in trials]),
                short(fmean(trial.spent("tokens") for trial in trials)),
                f"{fmean(trial.spent('seconds') for trial in trials):.0f}",
                str(len(setting.finished)),
            ]
        )
    return rows


def as_text(findings: Findings, verdict: Verdict) -> str:
    paragraphs = [aligned(ranking_rows(findings), 1), verdict.headline, *map("\n".join, verdict[1:])]
    return printable("\n\n".join(filter(None, paragraphs)))


def cell_rows(findings: Findings, place: Place) -> list[dict[str, Any]]:
    return [
        {"rank": None if setting.unranked_because else rank, **setting.points[0], **_cell(trial, place)}
        for rank, setting in enumerate(findings.settings, 1)
        for trial in setting.trials
    ]


def as_csv(findings: Findings) -> str:
    rows, text = cell_rows(findings, shareable), io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def as_json(findings: Findings, verdict: Verdict, place: Place) -> dict[str, Any]:
    return {
        "verdict": verdict._asdict(),
        "metric": findings.metric,
        "axes": findings.axes,
        "noise": findings.noise,
        "winner": place(str(findings.winner.folder)) if findings.winner else None,
        "test_scores": findings.test_scores,
        "ranking": [_setting(setting) for setting in findings.ranked],
        "unranked": [{"setting": s.points[0], "reason": s.unranked_because} for s in findings.unranked],
        "skipped": [{"setting": point, "reason": reason} for point, reason in findings.skipped],
        "effects": [
            {
                "axis": e.axis,
                "better": e.better,
                "worse": e.worse,
                "gain": _interval(e.gain),
                "reverses": bool(e.reversal),
            }
            for e in findings.effects
        ],
        "cells": cell_rows(findings, place),
    }


def _setting(setting: Setting) -> dict[str, Any]:
    return {
        "setting": setting.points[0],
        "same_as": setting.points[1:],
        "mean": setting.plain_mean,
        "seeds": len(setting.finished),
        "behind_first": setting.behind and _interval(setting.behind),
        "is_noisy": setting.is_noisy,
    }


def _cell(trial: Trial, place: Place) -> dict[str, Any]:
    return {
        "seed": trial.seed,
        "status": trial.status,
        "best_val_loss": trial.best("val_loss"),
        "final_val_loss": trial.final("val_loss"),
        "best_val_bits_per_byte": trial.best("val_bits_per_byte"),
        "tokens": trial.spent("tokens"),
        "seconds": trial.spent("seconds"),
        "message": trial.shareable_message,
        "folder": place(str(trial.folder)),
        "command": trial.command(place),
    }


def _interval(interval: Interval) -> dict[str, Any]:
    value, margin = interval
    low, high = (None, None) if margin is None else (value - margin, value + margin)
    return {"estimate": value, "low": low, "high": high, "is_real": interval.is_real}


def _mean(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{fmean(known):.4f}" if known else ""


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value
