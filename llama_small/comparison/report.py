"""Writing the report's files."""

import html
import shlex
import shutil
import statistics
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from llama_small import storage
from llama_small.comparison import plots, results
from llama_small.comparison.findings import Findings
from llama_small.comparison.intervals import Interval
from llama_small.comparison.labels import label, plural, shareable
from llama_small.comparison.verdict import Verdict, make_verdict
from llama_small.config.own_code import is_own_code
from llama_small.console import printable, short
from llama_small.errors import UserError
from llama_small.file_names import HPARAMS, REPORT_PAGE, RESULTS_CSV, RESULTS_JSON
from llama_small.run.board import Board

OUTPUTS = (RESULTS_JSON, RESULTS_CSV, REPORT_PAGE, HPARAMS)


@dataclass(frozen=True)
class Outcome:
    """What a grid or a report came to. A notebook shows it as the report's page."""

    folder: Path
    text: str  # for a terminal
    results: dict[str, Any]  # as in results.json, but with whole paths
    page: str = ""

    @property
    def verdict(self) -> str:
        verdict = self.results.get("verdict")
        return " ".join([verdict["headline"], *verdict["effects"]]) if verdict else ""

    @property
    def ranking(self) -> list[dict[str, Any]]:
        """A flat record for each ranked setting, the best first, which `pandas.DataFrame` takes."""
        records = []
        for rank, row in enumerate(self.results.get("ranking", []), 1):
            behind = row["behind_first"] or {"estimate": 0.0, "low": None, "high": None, "is_real": False}
            records.append(
                {"rank": rank, **row["setting"], "mean": row["mean"], "seeds": row["seeds"]}
                | {"behind": behind["estimate"], "low": behind["low"], "high": behind["high"]}
                | {"is_beaten": behind["is_real"] and behind["estimate"] > 0}
                | {f"mean/{source}": mean for source, mean in row["sources"].items()}
            )
        return self._with_numbers(records)

    @property
    def cells(self) -> list[dict[str, Any]]:
        """A flat record for each run."""
        return self._with_numbers(self.results["cells"])

    def _with_numbers(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """An axis whose values are all numbers is given as numbers, so that it sorts and plots."""
        records = [dict(record) for record in records]
        for axis, values in self.results.get("axes", {}).items():
            with suppress(ValueError):
                numbers = {value: int(value) if value.isdigit() else float(value) for value in values}
                for record in records:
                    record[axis] = numbers[record[axis]]
        return records

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str | None:
        # In a frame, so that the page's style leaves the notebook's alone.
        frame = '<iframe sandbox srcdoc="{}" style="width: 100%; height: 48rem; border: 0"></iframe>'
        return frame.format(html.escape(self.page)) if self.page else None


def write_report(findings: Findings, out: Path) -> Outcome:
    results_file = out / RESULTS_JSON
    is_ours = results_file.is_file() and {"verdict", "ranking"} <= storage.read_json(results_file).keys()
    if not is_ours and (taken := [name for name in OUTPUTS if (out / name).exists()]):
        raise UserError(f"{out / taken[0]} is not from a report, and would be replaced. Pass another --out.")
    verdict = make_verdict(findings)
    page = _page(findings, verdict, out)
    storage.write_json(results_file, results.as_json(findings, verdict, shareable))
    for name, content in [(RESULTS_CSV, results.as_csv(findings)), (REPORT_PAGE, page)]:
        with storage.atomically(out / name) as aside:
            aside.write_bytes(content.encode(errors="replace"))
    _write_hparams(findings, out / HPARAMS)
    lines = [results.as_text(findings, verdict), "", f"Report: {out / REPORT_PAGE}"]
    if winner := findings.winner:
        if is_own_code(variant := winner.config["settings"]["variant"]):
            use = ["llama-small", "generate", str(winner.folder), "--variant", variant]
            lines += ["The leading model opens only with its variant:", f"    {shlex.join(use)}"]
        lines += ["To train the leading run for longer:", f"    {winner.longer_command}"]
    return Outcome(out, printable("\n".join(lines)), results.as_json(findings, verdict, str), page)


def _page(findings: Findings, verdict: Verdict, out: Path) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"short": short, "printable": printable, "colour": plots.colour}
    environment.filters |= {"label": label, "plural": plural}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    header, *rows = results.ranking_rows(findings)
    return template.render(
        title=out.resolve().name,
        findings=findings,
        verdict=verdict,
        shareable=shareable,
        header=header,
        rows=list(zip(findings.settings, rows, _bars(findings), strict=True)),
        plots=plots.draw(findings),
    )


def _bars(findings: Findings) -> list[dict[str, float] | None]:
    """How far each setting is behind the first, with its interval, in percent of one scale."""
    intervals = [setting.behind or Interval(0, None) for setting in findings.ranked]
    margins = [margin for _, margin in intervals if margin]
    widest = 2 * statistics.median_low(margins or [0])  # A noisy setting's interval may run off the scale.
    low = min((behind - min(margin or 0, widest) for behind, margin in intervals), default=0)
    high = max((behind + min(margin or 0, widest) for behind, margin in intervals), default=0)

    def place(value: float) -> float:
        return round(min(100, max(0, 3 + 94 * (value - low) / (high - low or 1))), 2)

    bars: list[dict[str, float] | None] = []
    for behind, margin in intervals:
        ends = {"low": place(behind - (margin or 0)), "high": place(behind + (margin or 0))}
        bars.append({"zero": place(0), "behind": place(behind), **ends})
    return bars + [None] * len(findings.unranked)


def _write_hparams(findings: Findings, folder: Path) -> None:
    from torch.utils.tensorboard.summary import hparams  # Slow to import.

    shutil.rmtree(folder, ignore_errors=True)
    rows = results.cell_rows(findings, str)
    settings = {name: [row[name] for row in rows] for name in [*findings.axes, "seed", "status"]}
    for axis in findings.axes:  # As numbers, they get scales and sliders.
        with suppress(ValueError):
            settings[axis] = [float(value) for value in settings[axis]]
    names = [name for name in rows[0] if name.startswith(("best_", "final_", "task_"))] + [
        "tokens",
        "seconds",
    ]
    for index, row in enumerate(rows):
        point = {name: values[index] for name, values in settings.items()}
        domains = {n: sorted(set(values)) for n, values in settings.items() if isinstance(values[0], str)}
        board = Board(folder / f"{index + 1}-{Path(row['folder']).name}")
        for summary in hparams(point, dict.fromkeys(names, 0), domains):
            board.add(summary)
        board.add_scalars({name: row[name] for name in names if row[name] is not None})
