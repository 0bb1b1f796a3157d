"""What happens around the steps: logging, validation, `best/` and checkpoints.

Every rank calls every method, since most of them gather something. The first rank writes.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from llama_small.config.generation_settings import GenerationSettings
from llama_small.console import Progress, say, short
from llama_small.errors import DivergedError
from llama_small.generation.batching import generate
from llama_small.model.llama import Llama
from llama_small.run.checkpoints import restore, whole_optimizer_state, whole_weights
from llama_small.run.folder import RunFolder
from llama_small.run.metrics import Metrics
from llama_small.run.speedometer import Speedometer
from llama_small.training.experiment import Experiment
from llama_small.training.step import StepStats, Trainer

# Under the promised ten minutes, to leave time for the step in progress.
SECONDS_BETWEEN_CHECKPOINTS = 9 * 60
SAMPLE_TOKENS, LAST_SAMPLE_TOKENS = 48, 120


class Run:
    def __init__(self, trainer: Trainer, experiment: Experiment, folder: RunFolder) -> None:
        """Resumes from the folder's last whole checkpoint, if it has one."""
        self._trainer, self._experiment, self._folder = trainer, experiment, folder
        self._plan, self._world = trainer.plan, trainer.layout.world
        self._state: dict[str, Any] = {"step": 0, "validated_step": None, "sample": "", "speed": {}}
        if latest := self._world.on_main(folder.latest_checkpoint):
            self._state = latest[1]
            restore(trainer, latest[0], self._state["step"])
            say(f"Resuming from step {trainer.step:,}")
        self._tokens: int = self._state.get("tokens", trainer.step * self._plan.batch_tokens)
        self._saved_at, self._unlogged = time.monotonic(), list[StepStats]()
        self._speed = Speedometer(**self._state["speed"])
        self._peak_flops = trainer.hardware.peak_flops() * self._world.size
        self._metrics = (
            Metrics(folder.path, trainer.step, experiment.settings.run.wandb) if self._world.is_main else None
        )
        self._progress = Progress("step", self._plan.steps, unit="step", start=trainer.step)

    def record(self, stats: StepStats) -> None:
        self._unlogged.append(stats)
        self._tokens += stats.tokens
        self._progress.advance(1)
        # Reading the flag is free on a CPU. A GPU is asked at the next log.
        if self._trainer.failed.is_cpu and self._trainer.failed:
            self.log()

    def log(self) -> None:
        """Log the mean loss of the steps since the last log. Raises if any of them was not finite."""
        steps, self._unlogged = self._unlogged, []
        if not steps:
            return
        plan, step = self._plan, self._trainer.step
        values = torch.stack([torch.stack([stats.loss, stats.grad_norm]) for stats in steps]).cpu()
        if self._trainer.failed:
            first = step - len(steps) + 1 + int(values.isfinite().all(1).int().argmin())
            raise self._diverged(f"the loss or gradient of step {first:,} is not finite")
        loss, is_estimate = float(values[:, 0].mean()), any(stats.is_sampled for stats in steps)
        rate = self._speed.lap(sum(stats.tokens for stats in steps))
        self._progress.status = f"loss {loss:.3f}{' (estimate)' * is_estimate}, {short(rate)} tokens/s"
        self._record(
            loss=loss,
            loss_is_estimate=is_estimate,
            lr=plan.lr * plan.schedule(step - 1),
            grad_norm=float(values[:, 1].mean()),
            tokens_per_second=rate,
            mfu=rate * plan.flops_per_token(step - 1) / self._peak_flops,
        )

    def validate(self) -> None:
        step = self._trainer.step
        if self._state["validated_step"] == step:
            return
        with self._between_steps():
            scores = self._trainer.validate(self._experiment.data)
            # Far worse than a blind guess: the numbers may be finite, but the model is gone.
            if step and not scores.loss < 3 * math.log(self._plan.architecture.vocab_size):
                raise self._diverged(f"the validation loss at step {step:,} is {scores.loss:.3g}")
            say(f"step {step:,}: validation {scores}")
            if step:  # The first weights are scored for comparison, and are no result of the run.
                trained = whole_weights(self._trainer)
                self._world.on_main(lambda: self._keep_and_sample(trained, vars(scores)))
            self._record(**{f"val_{name}": value for name, value in vars(scores).items()})
            self._state |= {"validated_step": step, "scores": vars(scores)}
            self._state |= {} if step else {"first": {"first_val_loss": scores.loss}}

    def checkpoint_is_overdue(self) -> bool:
        return bool(self._world.largest(int(time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS)))

    def save(self) -> None:
        if self._state["step"] == self._trainer.step:
            return
        with self._between_steps():
            self._saved_at = time.monotonic()
            weights, optimizer_state = whole_weights(self._trainer), whole_optimizer_state(self._trainer)
            state = self._state | {
                "step": self._trainer.step,
                "tokens": self._tokens,
                "speed": self._speed.totals(),
            }
            self._world.on_main(lambda: self._folder.save_checkpoint(weights, optimizer_state, state))
            self._state = state

    def finish(self) -> dict[str, Any]:
        """Write `final/` and the summary."""
        weights = whole_weights(self._trainer)

        def write() -> dict[str, Any]:
            best = self._folder.best()
            summary = {
                "steps": self._plan.steps,
                "tokens": self._tokens,
                **self._state.get("first", {}),
                "best_step": best["step"],
                "best_val_loss": best["val_loss"],
                **{f"final_val_{name}": value for name, value in self._state["scores"].items()},
                "tokens_per_second": self._speed.tokens_per_second,
                "seconds": self._speed.totals()["seconds"],
                "sample": self._state["sample"],
            }
            self._folder.finish(self._experiment.whole_model(weights), summary)
            return summary

        return self._world.on_main(write)

    def close(self) -> None:
        self._progress.close()
        if self._metrics:
            self._metrics.close()

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Work that must not see a failed step, and that doesn't count as training time."""
        self.log()
        yield
        self._speed.skip()

    def _record(self, **values: Any) -> None:
        if self._metrics:
            step, seconds = self._trainer.step, self._speed.totals()["seconds"]
            self._metrics.record(step=step, tokens=self._tokens, seconds=seconds, **values)

    def _keep_and_sample(self, trained: dict[str, Tensor], scores: dict[str, float]) -> None:
        step, data, weights = self._trainer.step, self._experiment.data, self._experiment.whole_model(trained)
        self._folder.keep_if_best(weights, step, scores)
        length = LAST_SAMPLE_TOKENS if step == self._plan.steps else SAMPLE_TOKENS
        model, settings = Llama.from_weights(self._plan.architecture, weights), GenerationSettings(length)
        continuation = [
            update.piece for update in generate(model, data.tokenizer, [data.sample_prompt], settings)
        ]
        self._state["sample"] = data.tokenizer.decode([*data.sample_prompt, *continuation])
        if self._metrics:
            self._metrics.record_sample(self._state["sample"], step)

    def _diverged(self, cause: str) -> DivergedError:
        return DivergedError(
            f"the run diverged: {cause}. What {self._folder.path} holds is from before that. "
            f"Try a --lr below {self._plan.lr:g}, or a longer --warmup."
        )
