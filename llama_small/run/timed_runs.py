"""A command with `--time` measures the machine once. After that, it finds the run that it planned."""

import dataclasses
from pathlib import Path

from llama_small.config.identity import differences, edited_files
from llama_small.run.folder import candidate_runs
from llama_small.run.upgrade import has_same_flags, recorded_settings
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request


def find_timed_run(request: Request, out: Path | None) -> tuple[Path, Experiment] | None:
    for folder, config in candidate_runs(out):
        if has_same_flags(config, request.settings):
            recorded = dataclasses.replace(request, settings=recorded_settings(config, request))
            experiment = Experiment(recorded, recorded.open_data())
            if not (differences(config, experiment.config) or edited_files(config, experiment.config)):
                return folder, experiment
    return None
