"""The report's plots, as SVG. Only the leading settings get a colour, so that a large grid stays legible."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from llama_small.comparison.findings import METRIC_NAMES, OTHER_TEXT, Findings, Setting, matched_groups

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
GREY = "#b8bcc2"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "llama_small",
    "text.parse_math": False,  # A "$" in a name is text.
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#eceef0",
    "axes.axisbelow": True,
}


def colour(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def draw(findings: Findings) -> dict[str, Any]:
    with matplotlib.rc_context(STYLE):
        return {
            "validation": _validation(findings),
            "rates": _rates(findings),
            "axes": {axis: _axis(findings, axis) for axis in findings.axes if len(findings.ranked) > 1},
        }


def _validation(findings: Findings) -> str:
    figure, axes = _figure(5.4, 3.6, "training tokens", METRIC_NAMES[findings.metric])
    shown: list[float] = []
    for setting, style in _styled(findings):
        by_tokens = defaultdict(list)
        for trial in setting.trials:
            # Examples vary in length, so seeds reach a step at different counts of tokens.
            for index, point in enumerate(trial.curve(findings.metric).items()):
                by_tokens[index].append(point)
        if by_tokens:
            points = [np.array(group) for group in by_tokens.values()]
            tokens, means = np.transpose([group.mean(0) for group in points])
            lows, highs = ([bound(group[:, 1]) for group in points] for bound in (np.min, np.max))
            axes.fill_between(tokens, lows, highs, color=style["color"], alpha=0.25, linewidth=0)
            axes.plot(tokens, means, marker="o", markersize=3.5, markevery=[-1], **style)
            shown += [*means]
    if len(shown) > 20:  # The first, steep part would flatten the ends, where the settings differ.
        finals = [setting.mean for setting in findings.ranked] or shown
        low, high = min(shown), max(np.quantile(shown, 0.85), np.quantile(finals, 0.9))
        axes.set_ylim(low - 0.05 * (high - low) - 1e-6, high + 0.1 * (high - low) + 1e-6)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def _rates(findings: Findings) -> str:
    figure, axes = _figure(5.4, 3.6, "step", "learning rate")
    for setting, style in _styled(findings):
        logged = {event["step"]: event["lr"] for event in setting.trials[0].events if "lr" in event}
        axes.plot(list(logged), list(logged.values()), **style)
    axes.set_ylim(bottom=0)
    return _svg(figure)


def _axis(findings: Findings, axis: str) -> str:
    """A grey line for each combination of the other axes, and the mean of those that have every value."""
    groups = [group for _, group in matched_groups(findings.ranked, axis)]
    values = [value for value in findings.axes[axis] if any(value in group for group in groups)]
    with suppress(ValueError):
        values = sorted(values, key=float)
    figure, axes = _figure(3.5, 2.7, axis.replace("_", "-"), f"change in {METRIC_NAMES[findings.metric]}")
    lines = np.array([[findings.ranked[g[v]].mean if v in g else np.nan for v in values] for g in groups])
    # From each line's own first value, or a large axis would hide a small one.
    lines -= lines[np.arange(len(lines)), np.isnan(lines).argmin(1), None]
    axes.plot(lines.T, color=GREY, linewidth=1, marker="o", markersize=2.5)
    if len(whole := lines[~np.isnan(lines).any(1)]):
        axes.plot(whole.mean(0), color="#1c2128", linewidth=2.2, marker="o")
    names = [value if len(value) <= 20 else f"\u2026{value[-19:]}" for value in values]
    slant = {"rotation": 35, "ha": "right"} if sum(map(len, names)) > 36 else {}
    axes.set_xticks(range(len(values)), names, **slant)
    axes.set_xlim(-0.3, len(values) - 0.7)
    return _svg(figure)


def _styled(findings: Findings) -> Iterator[tuple[Setting, dict[str, Any]]]:
    """The worst first, so that the best lie on top."""
    for rank, setting in reversed(list(enumerate(findings.settings))):
        if setting.unranked_because != OTHER_TEXT:
            width, dashes = 1.6 if rank < len(COLOURS) else 0.8, "--" if setting.unranked_because else "-"
            yield setting, {"color": colour(rank), "linewidth": width, "linestyle": dashes}


def _figure(width: float, height: float, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
