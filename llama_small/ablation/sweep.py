"""From flags to a verdict: the grid, its plan, the training, and the report."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from llama_small.ablation.axes import expand
from llama_small.ablation.earlier_release import earlier_trials
from llama_small.ablation.final_test import FinalTest, with_test_scores
from llama_small.ablation.grid import Cell, Grid, make_grid
from llama_small.ablation.preview import describe_grid
from llama_small.ablation.runner import Runner, share_machine
from llama_small.ablation.study import Study
from llama_small.comparison.differences import find_trials
from llama_small.comparison.findings import analyse
from llama_small.comparison.labels import plural
from llama_small.comparison.report import Outcome, write_report
from llama_small.comparison.trials import Trial, is_settled
from llama_small.config.data_settings import DataSettings
from llama_small.config.grid_settings import GridSettings
from llama_small.config.saved import values_from_config
from llama_small.config.settings import RunSettings, names_in
from llama_small.console import each_message_once, say
from llama_small.errors import UserError, require
from llama_small.file_names import CELLS, DEFAULT_RUNS, STUDY_FILE
from llama_small.parallel.world import launched_size


def ablate(config: str | PathLike[str] | None = None, **flags: Any) -> Outcome:
    """Train a grid, and judge it. Keywords are the command's flags, and a list of values makes an axis."""
    if launched_size() > 1:
        raise UserError("ablate starts torchrun itself. Run it alone, with --nproc-per-node or --jobs.")
    if flags.get("wandb"):
        require("wandb", "--wandb")
    settings = GridSettings.among(flags)
    study = Study(Path(RunSettings.among(flags).out or Path(DEFAULT_RUNS, "study")).expanduser())
    asked, seeds = expand(_flags_of_cells(config, flags, settings), settings.seeds)
    with each_message_once(set()):
        test = FinalTest(settings.test_data, asked[0].settings) if settings.test_data else None
        grid = make_grid(asked, seeds, settings.nproc_per_node, study.earlier)
        trials = earlier_trials(study, asked, grid)
    if trials:
        release = trials[0].config["versions"]["llama_small"]
        news = f"Release {release} completed this study. Pass another --out to train it anew."
        if settings.dry_run:
            cells = [{**trial.points[0], "seed": trial.seed, "is_done": True} for trial in trials]
            return Outcome(study.path, news, {"cells": cells, "skipped": study.saved["skipped"]})
        say(news + "\n")
        return _report_on(study, trials, grid, test)

    study.check(grid)
    named = study.names(grid) if settings.dry_run else study.adopt(grid)
    unfinished = {name: cell for name, cell in named.items() if not is_settled(study.folder(name))}
    machine = share_machine(settings, list(unfinished.values()) or grid.settings)
    plan = describe_grid(grid, list(unfinished.values()), machine.jobs)
    if others := sum(is_settled(cell) for cell in study.path.glob(f"{CELLS}/*") if cell.name not in named):
        together = f"`llama-small report {study.path / CELLS}` compares them all"
        plan += f"\nThis grid's report leaves out {plural(others, 'earlier cell')}; {together}."
    if settings.dry_run:
        cells = [_planned(cell, is_done=name not in unfinished) for name, cell in named.items()]
        return Outcome(study.path, plan, {"cells": cells, "skipped": grid.skipped})
    say(plan)
    with closing(Runner(study, machine)) as runner:
        runner.train(unfinished)
    say()
    return _report_on(study, study.trials(), grid, test)


def report(runs: Sequence[str], out: Path | None) -> Outcome:
    first = Path(runs[0]).expanduser()
    is_study = len(runs) == 1 and (first / STUDY_FILE).exists()
    if out and (out / STUDY_FILE).exists() and not (is_study and first.samefile(out)):
        raise UserError(f"--out {out} is a study, which has its own report. Name another folder.")
    if not is_study:
        return write_report(analyse(find_trials(runs), []), out or Path(DEFAULT_RUNS, "report"))
    study = Study(first)
    findings = analyse(study.trials(), study.saved["skipped"])
    with nullcontext() if out else study.locked():
        return write_report(with_test_scores(findings, study), out or study.path)


def _flags_of_cells(
    config: str | PathLike[str] | None, flags: dict[str, Any], settings: GridSettings
) -> dict[str, Any]:
    flags = {name: value for name, value in flags.items() if name not in ("out", *names_in(GridSettings))}
    if config:
        flags = values_from_config(Path(config), flags) | flags
    held_out = DataSettings(held_out=flags.get("held_out", ())).held_out
    return flags | {"held_out": tuple(dict.fromkeys([*held_out, *settings.test_data]))}


def _report_on(study: Study, trials: list[Trial], grid: Grid, test: FinalTest | None) -> Outcome:
    with study.locked():
        findings = analyse(trials, study.saved["skipped"])
        winner = findings.winner
        study.keep_best(winner)
        is_complete = all(trial.status not in ("unfinished", "not started") for trial in trials)
        try:
            if test and winner and is_complete:
                test.score(study, winner, grid.variant_of(winner.config))
        finally:  # A fault in the test data must not cost the verdict.
            outcome = write_report(with_test_scores(findings, study), study.path)
        return outcome


def _planned(cell: Cell, is_done: bool) -> dict[str, Any]:
    plan = cell.experiment.plan
    sizes = {"steps": plan.steps, "tokens": plan.tokens, "flop": cell.flop}
    return {**cell.points[0], "seed": cell.seed, **sizes, "is_done": is_done}
