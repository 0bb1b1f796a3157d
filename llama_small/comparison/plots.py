"""The report's plots, as SVG. Only the leading settings get a colour, so that a large grid stays legible."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from llama_small.comparison.best_of import without
from llama_small.comparison.findings import OTHER_TEXT, Findings, Setting
from llama_small.comparison.labels import as_number
from llama_small.comparison.measures import UNITS
from llama_small.comparison.trials import Trial

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
GREY = "#b8bcc2"
MOST_POINTS = 200
X_LABELS = {
    "tokens": "training tokens",
    "step": "step",
    "flop": "training FLOP",
    "seconds": "training seconds",
}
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


def draw(findings: Findings) -> dict[str, list[str]]:
    """By the section of the report that they belong to."""
    curve = findings.measure.curve
    unit = UNITS[curve]
    loss = f"validation loss ({unit})"
    with matplotlib.rc_context(STYLE):
        plots = {
            "curves": [
                _curves(findings, curve, loss, "tokens"),
                _curves(findings, "loss", "training loss (nats per token)", "tokens"),
            ],
            "costs": [],
            "axes": [],
            "choices": [_choices(findings, axis) for axis in findings.question.best_of],
        }
        plots["curves"] += [
            _curves(findings, f"{curve}/{source}", f"loss on {source} ({unit})", "tokens")
            for source in findings.sources
        ]
        plots["curves"].append(_curves(findings, "lr", "learning rate", "step"))
        if len({trial.flops_per_token for trial in findings.judged} - {0}) > 1:
            plots["costs"] = [_curves(findings, curve, loss, cost) for cost in ("flop", "seconds")]
        if len(findings.ranked) > 1:
            plots["axes"] = [_axis(findings, axis) for axis in findings.compared_axes]
    return plots


def _curves(findings: Findings, name: str, title: str, against: str) -> str:
    figure, axes = _figure(4.3, 3.2, X_LABELS[against], title)
    shown = []
    for setting, style in _styled(findings):
        x, means, lows, highs = _over_seeds(setting.trials, name, against)
        axes.fill_between(x, lows, highs, color=style["color"], alpha=0.2, linewidth=0)
        axes.plot(x, means, marker="o" if len(x) <= 12 else "", markersize=2.5, **style)
        if len(x) and not setting.unranked_because:
            shown.append(means)
    if name == "lr":
        axes.set_ylim(bottom=0)
    elif shown and (findings.unranked or max(map(len, shown)) > 12):
        # The first, steep part, or a run that blew up, would flatten the ends, where the settings differ.
        low = min(means.min() for means in shown)
        high = max(means[len(means) // 8 :].max() for means in shown)
        axes.set_ylim(low - 0.05 * (high - low) - 1e-6, high + 0.1 * (high - low) + 1e-6)
    if against in ("flop", "seconds"):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}" if against == "seconds" else EngFormatter(sep=""))
    return _svg(figure)


def _over_seeds(trials: list[Trial], name: str, against: str) -> np.ndarray:
    """Rows of x, and of the mean, the lowest and the highest value."""
    by_step = defaultdict(list)
    for trial in trials:
        for event in trial.having(name):
            x = event["tokens"] * trial.flops_per_token if against == "flop" else event[against]
            if x:
                by_step[event["step"]].append((x, event[name]))
    # Examples vary in length, so seeds reach a step at different counts of tokens.
    groups = [np.array(by_step[step]) for step in sorted(by_step)]
    points = np.array([[*group.mean(0), group[:, 1].min(), group[:, 1].max()] for group in groups])
    if len(points) > MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, MOST_POINTS)])
    return points.reshape(-1, 4).T


def _axis(findings: Findings, axis: str) -> str:
    """A grey line for each combination of the other axes, and the mean of those that have every value."""
    groups = [group for _, group in findings.matched_groups(axis)]
    values = _in_order([value for value in findings.axes[axis] if any(value in group for group in groups)])
    figure, axes = _figure(3.5, 2.7, axis.replace("_", "-"), f"change in {findings.measure.name}")
    lines = np.array([[findings.ranked[g[v]].mean if v in g else np.nan for v in values] for g in groups])
    # From each line's own first value, or a large axis would hide a small one.
    lines -= lines[np.arange(len(lines)), np.isnan(lines).argmin(1), None]
    axes.plot(lines.T, color=GREY, linewidth=1, marker="o", markersize=2.5)
    if len(whole := lines[~np.isnan(lines).any(1)]):
        axes.plot(whole.mean(0), color="#1c2128", linewidth=2.2, marker="o")
    _name_ticks(axes, values)
    return _svg(figure)


def _choices(findings: Findings, axis: str) -> str:
    """Each setting's score at each value, with its best values of the other axes that were chosen."""
    values = _in_order(findings.axes[axis])
    figure, axes = _figure(4.3, 3.2, axis.replace("_", "-"), findings.measure.name)
    for setting, style in _styled(findings):
        chosen = setting.points[0]
        scores = {
            point[axis]: findings.measure.of(trial)
            for trial in findings.choosing
            for point in trial.points
            if trial.status == "finished" and without(point, [axis]) == without(chosen, [axis])
        }
        line = np.array([scores.get(value) for value in values], float)
        best = values.index(chosen[axis])
        axes.plot(line, marker="o", markersize=2.5, **style)
        axes.plot(best, line[best], marker="o", markersize=7, **style)
    _name_ticks(axes, values)
    return _svg(figure)


def _in_order(values: list[str]) -> list[str]:
    numbers = {value: number for value in values if (number := as_number(value)) is not None}
    return sorted(values, key=numbers.__getitem__) if len(numbers) == len(values) else values


def _name_ticks(axes: Any, values: list[str]) -> None:
    names = [value if len(value) <= 20 else f"\u2026{value[-19:]}" for value in values]
    slant = {"rotation": 35, "ha": "right"} if sum(map(len, names)) > 36 else {}
    axes.set_xticks(range(len(values)), names, **slant)
    axes.set_xlim(-0.3, len(values) - 0.7)


def _styled(findings: Findings) -> Iterator[tuple[Setting, dict[str, Any]]]:
    """The worst first, so that the best lie on top."""
    for rank, setting in reversed(list(enumerate(findings.settings))):
        if setting.unranked_because != OTHER_TEXT:
            width = 1.6 if rank < len(COLOURS) else 0.8
            dashes = "--" if setting.unranked_because else "-"
            yield setting, {"color": colour(rank), "linewidth": width, "linestyle": dashes}


def _figure(width: float, height: float, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
