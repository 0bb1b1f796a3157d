"""From flags to a verdict: the grid, its plan, the training, and the report."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from llama_small.ablation.final_test import FinalTest, with_test_scores
from llama_small.ablation.grid import Cell, make_grid
from llama_small.ablation.preview import cell_seconds, describe_grid, grid_seconds
from llama_small.ablation.runner import share_machine, train_cells
from llama_small.ablation.study import Study
from llama_small.comparison.findings import analyse
from llama_small.comparison.labels import plural
from llama_small.comparison.report import write_report
from llama_small.comparison.trials import find_trials, is_settled
from llama_small.config.grid_settings import GridSettings
from llama_small.console import say
from llama_small.errors import UserError, require
from llama_small.file_names import CELLS, STUDY_FILE
from llama_small.parallel.world import launched_size

Outcome = tuple[str, dict[str, Any]]  # for a person, and for --json


def ablate(flags: dict[str, Any], settings: GridSettings, out: Path) -> Outcome:
    if launched_size() > 1:
        raise UserError("ablate starts torchrun itself. Run it alone, with --nproc-per-node or --jobs.")
    if flags.get("wandb"):
        require("wandb", "--wandb")
    study = Study(out)
    grid = make_grid(flags, settings.seeds, settings.nproc_per_node, study.earlier)
    study.check(grid)
    test = FinalTest(settings.test_data, grid.cells[0].experiment.settings) if settings.test_data else None
    named = study.names(grid) if settings.dry_run else study.adopt(grid)
    unfinished = {name: cell for name, cell in named.items() if not is_settled(study.folder(name))}
    cells = list(unfinished.values())
    machine = share_machine(settings, cells or grid.cells)
    plan = describe_grid(grid, cells, machine)
    if others := sum(is_settled(cell) for cell in study.path.glob("cells/*") if cell.name not in named):
        together = f"`llama-small report {study.path / CELLS}` compares them all"
        plan += f"\nThis grid's report leaves out {plural(others, 'earlier cell')}; {together}."
    if settings.dry_run:
        facts = [_planned(cell, is_done=name not in unfinished) for name, cell in named.items()]
        seconds = grid_seconds(cells, machine) if cells else 0
        return plan, {"cells": facts, "skipped": grid.skipped, "seconds": seconds}
    say(plan)
    # Seed by seed, so that a stopped grid can be compared; the longest first, so that jobs end together.
    order = sorted(
        unfinished, key=lambda n: (named[n].experiment.plan.seed, -cell_seconds(named[n], machine))
    )
    train_cells(study, {name: named[name] for name in order}, machine)
    say()
    with study.locked():
        findings = analyse(study.trials(), study.saved["skipped"])
        study.keep_best(findings.winner)
        is_complete = all(trial.status not in ("unfinished", "not started") for trial in findings.trials)
        try:
            if test and findings.winner and is_complete:
                test.score(study, findings.winner)
        finally:  # A fault in the test data must not cost the verdict.
            outcome = write_report(with_test_scores(findings, study), study.path)
        return outcome


def report(runs: list[Path], out: Path | None) -> Outcome:
    if out and (out / STUDY_FILE).exists() and [run.resolve() for run in runs] != [out.resolve()]:
        raise UserError(f"--out {out} is a study, which has its own report. Name another folder.")
    if len(runs) == 1 and (runs[0] / STUDY_FILE).exists():
        study = Study(runs[0])
        findings = analyse(study.trials(), study.saved["skipped"])
        with study.locked() if not out else nullcontext():
            return write_report(with_test_scores(findings, study), out or study.path)
    return write_report(analyse(find_trials(runs), []), out or Path("runs", "report"))


def _planned(cell: Cell, is_done: bool) -> dict[str, Any]:
    plan = cell.experiment.plan
    return {
        **cell.points[0],
        "seed": plan.seed,
        "steps": plan.steps,
        "tokens": plan.tokens,
        "is_done": is_done,
    }
