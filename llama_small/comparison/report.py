"""Writing the report's files."""

import shutil
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from llama_small import storage
from llama_small.comparison import plots, results
from llama_small.comparison.findings import METRIC_NAMES, Findings
from llama_small.comparison.verdict import Verdict, make_verdict
from llama_small.console import printable, short
from llama_small.errors import UserError
from llama_small.file_names import HPARAMS, REPORT_PAGE, RESULTS_JSON
from llama_small.run.board import Board

OUTPUTS = ("results.json", "results.csv", "report.html", "hparams")


def write_report(findings: Findings, out: Path) -> tuple[str, dict[str, Any]]:
    """Returns it as text for the terminal, and as the content of results.json."""
    results_file = out / RESULTS_JSON
    is_ours = results_file.is_file() and {"verdict", "ranking"} <= storage.read_json(results_file).keys()
    if not is_ours and (taken := [name for name in OUTPUTS if (out / name).exists()]):
        raise UserError(f"{out / taken[0]} is not from a report, and would be replaced. Pass another --out.")
    verdict = make_verdict(findings)
    storage.write_json(results_file, facts := results.as_json(findings, verdict))
    for name, content in [
        ("results.csv", results.as_csv(findings)),
        ("report.html", _page(findings, verdict, out)),
    ]:
        with storage.atomically(out / name) as aside:
            aside.write_bytes(content.encode(errors="replace"))
    _write_hparams(findings, out / HPARAMS)
    text = f"{results.as_text(findings, verdict)}\n\nReport: {out / REPORT_PAGE}"
    if findings.winner:
        text += f"\nTo train the winner for longer:\n    {printable(findings.winner.longer_command)}"
    return text, facts


def _page(findings: Findings, verdict: Verdict, out: Path) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"short": short, "printable": printable, "colour": plots.colour}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    header, *rows = results.ranking_rows(findings)
    return template.render(
        title=out.resolve().name,
        findings=findings,
        metric=METRIC_NAMES[findings.metric],
        verdict=verdict,
        header=header,
        rows=list(zip(findings.settings, rows, _bars(findings), strict=True)),
        plots=plots.draw(findings),
    )


def _bars(findings: Findings) -> list[dict[str, float] | None]:
    """Each setting's gap to the first, with its interval, in percent of one scale."""
    gaps = [(s.behind.estimate, s.behind.margin or 0) if s.behind else (0, 0) for s in findings.ranked]
    # A far noisier setting's interval may run off the scale.
    bounds = [
        (gap, 0 if s.is_noisy else margin) for (gap, margin), s in zip(gaps, findings.ranked, strict=True)
    ]
    low = min((gap - margin for gap, margin in bounds), default=0)
    span = max((gap + margin for gap, margin in bounds), default=0) - low or 1

    def place(value: float) -> float:
        return round(min(100, max(0, 3 + 94 * (value - low) / span)), 2)

    bars = [{"zero": place(0), "low": place(g - m), "gap": place(g), "high": place(g + m)} for g, m in gaps]
    return [*bars, *[None] * len(findings.unranked)]


def _write_hparams(findings: Findings, folder: Path) -> None:
    from torch.utils.tensorboard.summary import hparams  # Slow to import.

    shutil.rmtree(folder, ignore_errors=True)
    rows = results.cell_rows(findings)
    settings = {name: [row[name] for row in rows] for name in [*findings.axes, "seed", "status"]}
    for axis in findings.axes:  # As numbers, they get scales and sliders.
        with suppress(ValueError):
            settings[axis] = [float(value) for value in settings[axis]]
    names = ("best_val_loss", "final_val_loss", "best_val_bits_per_byte", "tokens", "seconds")
    for index, row in enumerate(rows):
        point = {name: values[index] for name, values in settings.items()}
        domains = {n: sorted(set(values)) for n, values in settings.items() if isinstance(values[0], str)}
        board = Board(folder / f"{index + 1}-{Path(row['folder']).name}")
        for summary in hparams(point, dict.fromkeys(names, 0), domains):
            board.add(summary)
        board.add_scalars({name: row[name] for name in names if row[name] is not None})
