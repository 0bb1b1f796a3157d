"""A study that another release completed. Its cells can't be made again, so they are known by their flags."""

import itertools

from llama_small.ablation.axes import Asked
from llama_small.ablation.grid import PINNED, Grid
from llama_small.ablation.study import Study
from llama_small.comparison.labels import Point
from llama_small.comparison.measures import Question
from llama_small.comparison.trials import Trial
from llama_small.config.identity import is_from_another_release, release_of
from llama_small.config.settings import LENGTH_SETTINGS, Settings
from llama_small.run.upgrade import has_same_data, has_same_flags

# What a release's grid filled in for its cells, where that differs from today.
PINNED_BY_RELEASE = {"0.1.0": ("batch_size", "lr", "weight_decay")}


def earlier_cells(study: Study, asked: list[Asked], grid: Grid, question: Question) -> list[str]:
    """The study's cells that answer the whole grid. None do if it needs even one new cell."""
    saved = study.saved
    trials = [t for t in study.trials(saved) if t.is_settled and is_from_another_release(t.config)]
    if question.best_of or question.resolve:
        # Which cells these need depends on the results, so only the very same question will do.
        is_same = saved.get("question") == vars(question) and saved["axes"] == grid.axes
        is_complete = is_same and len(trials) == len(saved["cells"])
        return _cells_of_rounds(trials, asked, grid) if is_complete else []
    skipped = [point for point, _ in saved.get("skipped", [])]
    found: list[Trial] = []
    for (point, settings), seed in itertools.product(asked, grid.seeds):
        if point in skipped:
            continue
        matches = [trial for trial in trials if trial.seed == seed and _has_flags(trial, settings)]
        # A setting that came to the same experiment as another has that one's flags.
        matches = matches or [trial for trial in found if trial.seed == seed and point in trial.points]
        if len(matches) != 1 or not _has_inputs(matches[0], point, grid):
            return []
        found += matches
    return [trial.folder.name for trial in found]


def _cells_of_rounds(trials: list[Trial], asked: list[Asked], grid: Grid) -> list[str]:
    settings = {str(point): settings for point, settings in asked}
    has_seeds = len({trial.seed for trial in trials if not trial.chooses}) >= len(grid.seeds)
    for trial in trials:
        point = trial.points[0]
        if not (has_seeds and _has_flags(trial, settings[str(point)]) and _has_inputs(trial, point, grid)):
            return []
    return [trial.folder.name for trial in trials]


def _has_inputs(trial: Trial, point: Point, grid: Grid) -> bool:
    experiment = next((cell.experiment for cell in grid.settings if point in cell.points), None)
    if not experiment:
        return False
    recorded = trial.config["fingerprints"]
    names = ["base", *experiment.request.own_code]
    has_same_code = all(recorded.get(name) == experiment.fingerprints.get(name) for name in names)
    return has_same_code and has_same_data(trial.folder, trial.config, experiment)


def _has_flags(trial: Trial, settings: Settings) -> bool:
    values = settings.flat() | {"seed": trial.seed}
    recorded = trial.config["requested"]
    pinned = PINNED_BY_RELEASE.get(release_of(trial.config), PINNED)
    filled_in = [name for name in pinned if values[name] is None]
    if not any(values[name] for name in LENGTH_SETTINGS):
        filled_in.append("epochs")
    return has_same_flags(
        trial.config, Settings.of(**values | {name: recorded.get(name) for name in filled_in})
    )
