"""From settings to a finished run: data, plan, folder, model, and then the loop."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.data.dataset import validation_tokens
from llama_small.errors import DivergedError, UserError, require
from llama_small.execution.hardware import Hardware, choose_device, prepare_hardware
from llama_small.execution.memory import choose_micro_batch
from llama_small.model_io.stored_model import StoredModel
from llama_small.parallel.choice import check_layout, choose_layout
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import join_world, launched_size
from llama_small.run.folder import RunFolder, check_usable, default_folder
from llama_small.run.narration import describe_plan, describe_result
from llama_small.run.recorder import Run
from llama_small.training.cadence import Cadence
from llama_small.training.experiment import Experiment, open_data, plan_without_data
from llama_small.training.loop import fit
from llama_small.training.signals import StoppedError
from llama_small.training.step import Trainer


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any]
    description: str


def train(settings: Settings) -> Result:
    """Start, resume or just report the run that `settings` describe."""
    out, execution = Path(settings.run.out).expanduser() if settings.run.out else None, settings.execution
    if out:
        check_usable(out)
    if settings.run.wandb:
        require("wandb", "--wandb")

    with join_world(choose_device(execution.device)) as world:
        base = world.main_first(lambda: StoredModel(settings.base) if settings.base else None)
        provisional = plan_without_data(settings, base)
        check_layout(execution, provisional.architecture, launched_size())
        hardware, layout = prepare_hardware(execution, world.device), choose_layout(execution, world)
        if not settings.tuning:  # There, the examples decide the length of a row.
            choose_micro_batch(provisional, replace(execution, micro_batch_size=None), hardware, layout)
        experiment = Experiment(settings, base, world.main_first(lambda: open_data(settings, base)))
        if world.on_main(lambda: experiment.fingerprints) != experiment.fingerprints:
            raise UserError(f"rank {world.rank} finds other data than rank 0. All nodes need the same files.")
        folder = RunFolder(out or default_folder(experiment), experiment)
        try:
            summary = _train(experiment, folder, hardware, layout)
        except torch.OutOfMemoryError:
            raise UserError(
                "the device ran out of memory. Pass --recompute or a smaller --micro-batch-size."
            ) from None
        finally:
            folder.release()
        description = world.on_main(lambda: describe_result(summary, experiment, folder.path))
        return Result(folder.path, summary, description)


def _train(experiment: Experiment, folder: RunFolder, hardware: Hardware, layout: Layout) -> dict[str, Any]:
    plan, data, world = experiment.plan, experiment.data, layout.world
    execution = experiment.settings.execution
    rows = choose_micro_batch(plan, execution, hardware, layout)
    resolved = {"hardware": str(hardware), "processes": world.size, "micro_batch_size": rows}
    if summary := world.on_main(lambda: folder.claim(resolved)):
        say(f"{folder.path} is already finished.")
        return summary
    say(describe_plan(experiment, hardware, world.size, rows, folder.path))

    model = experiment.first_model(hardware.dtype)
    trainer = Trainer(model, plan, hardware, layout, rows, data.vocabulary, execution.recompute)
    cadence = Cadence.of(plan, experiment.settings, data.size.tokens, validation_tokens(data))
    with closing(Run(trainer, experiment, folder)) as run:
        try:
            fit(trainer, data.batches(plan), cadence, run)
        except StoppedError as stop:
            raise stop.at(f"after step {trainer.step:,}, in {folder.path}") from None
        except DivergedError as error:
            if world.is_main:
                folder.note_divergence(trainer.step, str(error))
            raise
        return run.finish()
