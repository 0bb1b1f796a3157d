"""From flags to a verdict: the grid, its plan, the training, and the report."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from llama_small.ablation.axes import Asked, expand
from llama_small.ablation.earlier_release import earlier_cells
from llama_small.ablation.equal_time import Timer
from llama_small.ablation.grid import Cell, Grid, make_grid
from llama_small.ablation.preview import describe_cells, describe_grid, planned_cell
from llama_small.ablation.rounds import rounds
from llama_small.ablation.runner import Runner, share_machine
from llama_small.ablation.scoring import CellTask, FinalTest, with_test_scores
from llama_small.ablation.study import Study
from llama_small.comparison.differences import find_trials
from llama_small.comparison.findings import Findings, analyse
from llama_small.comparison.labels import plural
from llama_small.comparison.measures import Question, named_source
from llama_small.comparison.report import Outcome, write_report
from llama_small.comparison.trials import is_settled
from llama_small.config.data_settings import DataSettings
from llama_small.config.fields import flag_name
from llama_small.config.grid_settings import GridSettings
from llama_small.config.identity import release_of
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
    _check_best_of(settings, list(asked[0].point))
    with each_message_once(set()):
        sweep = _Sweep(study, settings, asked, seeds)
    return sweep.run()


def report(runs: Sequence[str], out: Path | None, rank_by: str | None = None) -> Outcome:
    first = Path(runs[0]).expanduser()
    is_study = len(runs) == 1 and (first / STUDY_FILE).exists()
    if out and (out / STUDY_FILE).exists() and not (is_study and first.samefile(out)):
        raise UserError(f"--out {out} is a study, which has its own report. Name another folder.")
    if not is_study:
        findings = analyse(find_trials(runs), [], Question(rank_by))
        return write_report(findings, out or Path(DEFAULT_RUNS, "report"))
    study = Study(first)
    record = study.saved
    if not record["cells"]:
        raise UserError(f"{first} has no cells yet.")
    if rank_by:
        question = record.get("question", {})
        if question.get("best_of"):
            raise UserError(f"{first} chose its values by another measure. Give --rank-by to ablate.")
        record["question"] = question | {"rank_by": rank_by, "resolve": None}
        out = out or Path(DEFAULT_RUNS, "report")  # The study's own report goes with its best/.
    with nullcontext() if out else study.locked():
        return write_report(with_test_scores(study.findings(record), study), out or study.path)


class _Sweep:
    def __init__(self, study: Study, settings: GridSettings, asked: list[Asked], seeds: list[int]) -> None:
        """Every mistake that can come out before the training does so here."""
        self._study = study
        self._settings = settings
        self._task = CellTask(settings.task, settings.task_data) if settings.task else None
        if self._task:
            self._task.check_not_trained_on(asked[0].settings.data)
        self._test = FinalTest(settings.test_data, asked[0].settings) if settings.test_data else None
        self._is_timed = bool(asked[0].settings.length.time)
        if self._is_timed:
            self._grid = _timed_grid(study, settings, asked, seeds)
        else:
            self._grid = make_grid(asked, seeds, settings.nproc_per_node, study.earlier)
        validation_sets = self._grid.settings[0].experiment.data.validation_sets
        task = self._task.description if self._task else None
        self._question = Question(settings.rank_by, task, list(settings.best_of), settings.resolve)
        if not self._question.ranks_by_task:
            named_source(settings.rank_by, [one.name for one in validation_sets if len(validation_sets) > 1])
        self._earlier = earlier_cells(study, asked, self._grid, self._question)

    def run(self) -> Outcome:
        if self._earlier:
            return self._report_earlier()
        study = self._study
        study.check(self._grid)
        upcoming = rounds(self._grid, self._settings, self._judge)
        cells = next(upcoming)
        # Skip the rounds that earlier commands have completed.
        while not self._unfinished(cells) and (following := next(upcoming, None)):
            cells = following

        unfinished = list(self._unfinished(cells).values())
        has_rounds = self._settings.best_of or self._settings.resolve
        machine = share_machine(self._settings, cells if has_rounds else unfinished or cells, self._is_timed)
        plan = describe_grid(self._grid, self._settings, unfinished, machine.jobs) + self._left_out(cells)
        if self._settings.dry_run:
            facts = [
                planned_cell(cell, is_settled(study.folder(name)))
                for name, cell in study.named(cells).items()
            ]
            return Outcome(study.path, plan, {"cells": facts, "skipped": self._grid.skipped})
        say(plan)
        with closing(Runner(study, machine)) as runner:
            while True:
                study.adopt(self._record(cells))
                runner.train(self._unfinished(cells))
                # A cell that failed, or that another command is training, holds up the next round.
                if self._unfinished(cells) or not (following := next(upcoming, None)):
                    break
                cells = following
                say(f"\nNext: {describe_cells(list(self._unfinished(cells).values()))}.")
        say()
        return self._report(self._record(cells))

    def _unfinished(self, cells: list[Cell]) -> dict[str, Cell]:
        named = self._study.named(cells)
        return {name: cell for name, cell in named.items() if not is_settled(self._study.folder(name))}

    def _record(self, cells: list[Cell]) -> dict[str, Any]:
        return self._study.record(self._grid, cells, self._question)

    def _judge(self, cells: list[Cell]) -> Findings:
        record = self._record(cells)
        self._score_task(record)
        return self._study.findings(record)

    def _score_task(self, record: dict[str, Any]) -> None:
        if self._task:
            self._task.score(self._study, self._study.trials(record), self._grid)

    def _left_out(self, cells: list[Cell]) -> str:
        folder = self._study.path / CELLS
        named = self._study.named(cells)
        others = sum(is_settled(cell) for cell in folder.glob("*") if cell.name not in named)
        together = f"`llama-small report {folder}` compares them all"
        return (
            f"\nThis grid's report leaves out {plural(others, 'earlier cell')}; {together}." if others else ""
        )

    def _report_earlier(self) -> Outcome:
        saved = self._study.saved
        record = saved | {"cells": {name: saved["cells"][name] for name in self._earlier}}
        record["question"] = vars(self._question)
        release = release_of(self._study.trials(record)[0].config)
        news = f"Release {release} completed this study. Pass another --out to train it anew."
        if self._settings.dry_run:
            cells = [
                {**cell["points"][0], "seed": cell["seed"], "is_done": True}
                for cell in record["cells"].values()
            ]
            return Outcome(self._study.path, news, {"cells": cells, "skipped": record["skipped"]})
        say(news + "\n")
        return self._report(record)

    def _report(self, record: dict[str, Any]) -> Outcome:
        study = self._study
        self._score_task(record)
        with study.locked():
            findings = study.findings(record)
            winner = findings.winner
            study.keep_best(winner)
            is_complete = all(trial.status not in ("unfinished", "not started") for trial in findings.trials)
            try:
                if self._test and winner and is_complete:
                    self._test.score(study, winner, self._grid.variant_of(winner.config))
            finally:  # A fault in the test data must not cost the verdict.
                outcome = write_report(with_test_scores(findings, study), study.path)
            return outcome


def _timed_grid(study: Study, settings: GridSettings, asked: list[Asked], seeds: list[int]) -> Grid:
    if settings.nproc_per_node > 1:
        raise UserError("a grid times its cells in one process: drop --nproc-per-node, or --time.")
    unsaved = nullcontext(study.saved.get("lengths", {}))
    with unsaved if settings.dry_run else study.measured_lengths() as lengths:
        return make_grid(asked, seeds, 1, study.earlier, Timer(lengths, settings.jobs or 1))


def _flags_of_cells(
    config: str | PathLike[str] | None, flags: dict[str, Any], settings: GridSettings
) -> dict[str, Any]:
    flags = {name: value for name, value in flags.items() if name not in ("out", *names_in(GridSettings))}
    if config:
        flags = values_from_config(Path(config), flags) | flags
    held_out = DataSettings(held_out=flags.get("held_out", ())).held_out
    return flags | {"held_out": tuple(dict.fromkeys([*held_out, *settings.test_data]))}


def _check_best_of(settings: GridSettings, axes: list[str]) -> None:
    for axis in settings.best_of:
        if axis not in axes:
            raise UserError(f"--best-of has nothing to choose from: give {flag_name(axis)} several values.")
    if settings.best_of and set(axes) <= set(settings.best_of):
        raise UserError("--best-of leaves no axis to compare. Drop it, or give another flag several values.")
