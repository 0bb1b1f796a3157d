"""From settings to a finished run: data, plan, folder, model, and then the loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from llama_small.config.settings import Settings
from llama_small.console import duration, each_message_once, printable, say, short
from llama_small.data.dataset import validation_tokens
from llama_small.errors import DivergedError, UserError, require
from llama_small.execution.hardware import Hardware, choose_device, prepare_hardware
from llama_small.execution.memory import (
    choose_micro_batch,
    memory_needed,
    out_of_memory_named,
    say_if_memory_is_taken,
)
from llama_small.file_names import METRICS_FILE, snapshots_of
from llama_small.parallel.choice import check_layout, choose_layout
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import join_world, launched_size
from llama_small.run.checkpoints import RunState, read_state, restore
from llama_small.run.folder import RunFolder, check_same_experiment, check_usable, default_folder
from llama_small.run.metrics import read_events
from llama_small.run.narration import describe_plan, describe_result
from llama_small.run.recorder import Recorder
from llama_small.run.timed_runs import find_timed_run
from llama_small.run.upgrade import find_earlier_run, migrate
from llama_small.training.cadence import Cadence
from llama_small.training.experiment import Experiment
from llama_small.training.loop import fit
from llama_small.training.rehearsal import rehearse
from llama_small.training.request import Request
from llama_small.training.signals import StoppedError
from llama_small.training.step import Trainer
from llama_small.training.time_budget import fit_to_time, smallest_plan
from llama_small.training.timing import measure_pace


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any]
    description: str

    @property
    def history(self) -> list[dict[str, Any]]:
        """The run's curves, as one record for each logged step, which `pandas.DataFrame` takes."""
        by_step: dict[int, dict[str, Any]] = {}
        for event in read_events(self.folder / METRICS_FILE):
            by_step.setdefault(event["step"], {}).update(event)
        return list(by_step.values())

    def __fspath__(self) -> str:
        return str(self.folder)


class Launch(NamedTuple):
    """A run that is ready to begin."""

    experiment: Experiment
    path: Path
    is_earlier: bool  # Another release began it.
    hardware: Hardware
    layout: Layout
    micro_batch_size: int

    def memory_bytes(self) -> float:
        execution = self.experiment.settings.execution
        ranks = self.layout.world.size
        return memory_needed(self.experiment.plan, execution, self.hardware, ranks, self.micro_batch_size)

    def describe(self) -> str:
        ranks = self.layout.world.size
        return describe_plan(self.experiment, self.hardware, ranks, self.micro_batch_size, self.path)


def train(
    settings: Settings, began: float | None = None, check: Callable[[Experiment], None] | None = None
) -> Result:
    """Start, resume or just report the run that `settings` describe.

    --time counts from `began`. `check` may refuse the experiment before anything is written.
    """
    with _launched(settings, began or time.monotonic()) as launch:
        if check:
            check(launch.experiment)
        folder = RunFolder(launch.path, launch.experiment)
        try:
            summary = _train(launch, folder)
        finally:
            folder.release()
        description = describe_result(summary, launch.experiment, launch.path)
        return Result(launch.path, summary, description)


def dry_run(settings: Settings, began: float | None = None) -> Result:
    """The plan, with its time and memory. It fills the token cache, and writes nothing else."""
    with _launched(settings, began or time.monotonic()) as launch:
        experiment, path, is_earlier, hardware, layout, micro_batch_size = launch
        if not is_earlier:
            check_same_experiment(path, experiment)
        plan = experiment.plan
        seconds = measure_pace(experiment, hardware, layout, micro_batch_size).run_seconds(experiment)
        memory = launch.memory_bytes()
        facts = {
            "steps": plan.steps,
            "tokens": plan.tokens,
            "seconds": seconds,
            "memory_bytes": round(memory),
        }
        costs = f"time      about {duration(seconds)}\nmemory    about {short(memory, 'B')} for each process"
        return Result(
            path, facts | {"settings": plan.as_settings()}, printable(f"{launch.describe()}\n{costs}")
        )


@contextmanager
def _launched(settings: Settings, began: float) -> Iterator[Launch]:
    out = Path(settings.run.out).expanduser() if settings.run.out else None
    execution = settings.execution
    asked_time = (settings.repeats or settings).length.time
    if out:
        check_usable(out)
    if settings.run.wandb:
        require("wandb", "--wandb")

    with join_world(choose_device(execution.device)) as world, torch.random.fork_rng(devices=[]):
        request = world.main_first(lambda: Request.of(settings))
        provisional = smallest_plan(request) if settings.length.time else request.provisional_plan()
        check_layout(execution, provisional, launched_size())
        said: set[str] = set()
        with each_message_once(said):
            hardware = prepare_hardware(execution, world.device, time=asked_time)
        layout = choose_layout(execution, world)
        if not settings.tuning:  # There, the examples decide the length of a sequence.
            leanest = replace(hardware, compiles=execution.compile is not False)
            choose_micro_batch(provisional, replace(execution, micro_batch_size=None), leanest, layout)
        world.on_main(lambda: rehearse(request, provisional))

        with each_message_once(said):
            found = earlier = world.main_first(lambda: find_earlier_run(request, out))
            if settings.length.time and not found:
                found = world.main_first(lambda: find_timed_run(request, out))
            if found:
                experiment = found[1]
            elif settings.length.time:
                experiment = fit_to_time(request, hardware, layout, began)
            else:
                experiment = Experiment(request, world.main_first(request.open_data))
            hardware = prepare_hardware(execution, world.device, experiment.plan, asked_time)
        if world.on_main(lambda: experiment.identity) != experiment.identity:
            raise UserError(
                f"rank {world.rank} finds other data or code than rank 0. All nodes need the same."
            )
        if request.extended:
            request.extended.check(experiment.config, experiment.changes)
        path = found[0] if found else out or world.on_main(lambda: default_folder(experiment))
        micro_batch_size = choose_micro_batch(experiment.plan, execution, hardware, layout)
        with out_of_memory_named():
            yield Launch(experiment, path, bool(earlier), hardware, layout, micro_batch_size)


def _train(launch: Launch, folder: RunFolder) -> dict[str, Any]:
    experiment, _, is_earlier, hardware, layout, micro_batch_size = launch
    plan = experiment.plan
    data = experiment.data
    world = layout.world

    def claim() -> dict[str, Any] | None:
        """Returns the summary, if the run is finished."""
        if not folder.summary():
            folder.lock()
        if not is_earlier:
            check_same_experiment(folder.path, experiment)
        if summary := folder.summary():
            return summary
        if is_earlier:
            migrate(folder, experiment, hardware)
        folder.begin(
            {"hardware": str(hardware), "processes": world.size, "micro_batch_size": micro_batch_size}
        )
        return None

    if summary := world.on_main(claim):
        by_whom = ", by an earlier release. Pass another --out to train it anew" if is_earlier else ""
        say(f"{folder.path} is already finished{by_whom}.")
        if experiment.settings.run.snapshots and not snapshots_of(folder.path):
            say("It kept no snapshots. Pass another --out to train it again with them.")
        return summary
    say(launch.describe())
    say_if_memory_is_taken(launch.memory_bytes(), hardware.device)

    trainer = Trainer(experiment, hardware, layout, micro_batch_size)
    state = RunState()
    if latest := world.on_main(folder.latest_checkpoint):
        checkpoint, state = latest
        restore(trainer, checkpoint, state.step)
        say(f"Resuming from step {state.step:,}")
    elif extended := experiment.request.extended:
        if not (last := read_state(extended.checkpoint)):
            raise UserError(f"--extend: {extended.checkpoint} is damaged.")
        restore(trainer, extended.checkpoint, last.step)
        first = {"first_val_loss": extended.summary["final_val_loss"]}
        state = RunState(last.step, last.tokens, first=first, speed=last.speed)

    cadence = Cadence.of(plan, experiment.settings, data.size.tokens, validation_tokens(data))
    with closing(Recorder(trainer, folder, state)) as recorder:
        try:
            fit(trainer, data.batches(plan), cadence, recorder)
        except StoppedError as stop:
            raise stop.at(f"after step {trainer.step:,}, in {folder.path}") from None
        except DivergedError as error:
            if world.is_main:
                folder.note_divergence(trainer.step, error)
            raise
        return recorder.finish()
