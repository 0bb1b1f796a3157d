"""The training loop."""

from typing import Protocol

from llama_small.data.batches import Batches
from llama_small.errors import DivergedError
from llama_small.execution.compiling import CompileError
from llama_small.training.cadence import Cadence
from llama_small.training.signals import StoppedError, StopRequests
from llama_small.training.step import Check, StepStats, Trainer


class Run(Protocol):
    """What happens around the steps."""

    def record(self, stats: StepStats) -> None: ...

    def log(self) -> None: ...

    def validate(self, check: Check) -> None: ...

    def snapshot(self) -> None: ...

    def checkpoint_is_overdue(self) -> bool: ...

    def save(self) -> None: ...

    def rescue(self) -> None:
        """After an error: save the last whole step, if that can be done."""


def fit(trainer: Trainer, batches: Batches, cadence: Cadence, run: Run) -> None:
    """Train from `trainer.step` to the end. A stop or an error saves the last whole step, then raises."""
    schedule = trainer.experiment.schedule
    with StopRequests(trainer.layout.world) as stop:
        try:
            if cadence.validates(trainer.step):  # Trained first weights, or a validation that was stopped.
                run.validate(stop.check)
            if cadence.snapshots(trainer.step):
                run.snapshot()
            for step in range(trainer.step, trainer.plan.steps):
                run.record(trainer.train_step(batches(step), schedule(step), stop.check))
                if cadence.logs(trainer.step):
                    run.log()
                if cadence.snapshots(trainer.step):
                    run.snapshot()
                if cadence.validates(trainer.step):
                    run.validate(stop.check)
                if cadence.saves(trainer.step) or run.checkpoint_is_overdue():
                    run.save()
        except StoppedError:
            run.save()
            raise
        except DivergedError:
            raise
        except Exception as error:
            run.rescue()
            # Ctrl-C also reaches a compiler that is running for us, which then fails.
            if stop.received and isinstance(error, CompileError):
                raise StoppedError(stop.received) from error
            raise
