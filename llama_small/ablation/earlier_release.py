"""A study that another release completed. Its cells can't be made again, so they are known by their flags."""

from llama_small.ablation.axes import Asked
from llama_small.ablation.grid import PINNED, Grid
from llama_small.ablation.study import Study
from llama_small.comparison.trials import Trial
from llama_small.config.settings import LENGTH_SETTINGS, Settings
from llama_small.run.upgrade import has_same_data, has_same_flags, is_from_another_release

# What a grid of any release may have filled in for its cells.
FILLED_IN = (*PINNED, "weight_decay")


def earlier_trials(study: Study, asked: list[Asked], grid: Grid) -> list[Trial]:
    """The study's runs that answer the whole grid. None do if it needs even one new cell."""
    trials = [trial for trial in study.trials() if trial.is_settled and is_from_another_release(trial.config)]
    skipped = [point for point, _ in study.saved.get("skipped", [])]
    today = {str(point): cell.experiment for cell in grid.settings for point in cell.points}
    found: dict[str, Trial] = {}
    for point, settings in asked:
        if point in skipped:
            continue
        for seed in grid.seeds:
            of_seed = [trial for trial in trials if trial.seed == seed]
            matches = [trial for trial in of_seed if _has_flags(trial, settings)]
            # A setting that came to the same experiment as another has that one's flags.
            matches = matches or [
                trial for trial in found.values() if trial in of_seed and point in trial.points
            ]
            if len(matches) != 1 or str(point) not in today:
                return []
            trial = matches[0]
            experiment = today[str(point)]
            names = ["base", *experiment.request.own_code]
            if any(trial.config["fingerprints"].get(n) != experiment.fingerprints.get(n) for n in names):
                return []
            if not has_same_data(trial.folder, trial.config, experiment):
                return []
            found[trial.folder.name] = trial
    return list(found.values())


def _has_flags(trial: Trial, settings: Settings) -> bool:
    values = settings.flat() | {"seed": trial.seed}
    recorded = trial.config["requested"]
    filled_in = [name for name in FILLED_IN if values[name] is None]
    if not any(values[name] for name in LENGTH_SETTINGS):
        filled_in.append("epochs")
    return has_same_flags(trial.config, Settings.of(**values | {name: recorded[name] for name in filled_in}))
