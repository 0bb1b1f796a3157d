"""What happens around the steps: logging, validation, `best/` and checkpoints.

Every rank calls every method, since most of them gather something. The first rank writes.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from llama_small.config.generation_settings import GenerationSettings
from llama_small.console import Progress, say, short
from llama_small.errors import DivergedError
from llama_small.file_names import BEST
from llama_small.generation.batching import generate
from llama_small.generation.decoder import Predictor, checked_predictor
from llama_small.model.building import model_with
from llama_small.run.checkpoints import RunState, whole_optimizer_state, whole_weights
from llama_small.run.folder import RunFolder
from llama_small.run.metrics import Metrics
from llama_small.run.speedometer import Speedometer
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Check, StepStats, Trainer

# Under the promised ten minutes, to leave time for the step in progress.
SECONDS_BETWEEN_CHECKPOINTS = 9 * 60
SAMPLE_TOKENS = 48
LAST_SAMPLE_TOKENS = 120


class Recorder:
    def __init__(self, trainer: Trainer, folder: RunFolder, state: RunState) -> None:
        """`state` is that of the trainer's step."""
        self._trainer = trainer
        self._folder = folder
        self._state = state
        self._experiment = trainer.experiment
        self._plan = trainer.plan
        self._world = trainer.layout.world

        self._tokens = state.tokens or state.step * self._plan.batch_tokens
        self._unlogged: list[StepStats] = []
        self._saved_at = time.monotonic()
        self._can_sample = True
        self._speed = Speedometer(**state.speed)
        self._peak_flops = trainer.hardware.peak_flops() * self._world.size
        self._metrics = None
        if self._world.is_main:
            self._metrics = Metrics(folder.path, state.step, self._experiment.settings.run.wandb)
        self._progress = Progress("step", self._plan.steps, unit="step", start=state.step)

    def record(self, stats: StepStats) -> None:
        self._unlogged.append(stats)
        self._tokens += stats.tokens
        self._progress.advance(1)
        # Reading the flag is free on a CPU. A GPU is asked at the next log.
        failed = self._trainer.guard.failed
        if failed.is_cpu and failed:
            self.log()

    def log(self) -> None:
        """Log the mean loss of the steps since the last log. Raises if any of them was not finite."""
        steps = self._unlogged
        self._unlogged = []
        if not steps:
            return
        step = self._trainer.step
        values = torch.stack([torch.stack([one.loss, one.grad_norm, one.skipped]) for one in steps]).cpu()
        loss, grad_norm, skipped_share = values.mean(0).tolist()
        if self._trainer.guard.failed:
            last_skipped = int(values[:, 2].flip(0).cumprod(0).sum())
            raise self._diverged(f"the loss or gradient of step {step + 1 - last_skipped:,} is not finite")
        last_loss, last_norm, last_was_skipped = values[-1].tolist()
        # A norm turns activations that overflow into zeros. Then all is finite, and nothing is learned.
        if last_norm == 0 and last_loss > 1 and not last_was_skipped:
            raise self._diverged(f"step {step:,} has a loss of {last_loss:.3g} and no gradient")
        if 0 < skipped_share < 1:  # A step that overflowed in fp16 has no norm.
            grad_norm /= 1 - skipped_share
        occasional = {}
        if logits := [one.attention_logit for one in steps if one.attention_logit is not None]:
            occasional["largest_attention_logit"] = max(logits)
        if self._trainer.guard.state:
            occasional["loss_scale"] = float(self._trainer.guard.loss_scale)
            occasional["skipped_steps"] = round(skipped_share * len(steps))
        is_estimate = any(stats.is_sampled for stats in steps)
        tokens_per_second = self._speed.lap(sum(stats.tokens for stats in steps))
        shown_loss = f"{loss:.3f} (estimate)" if is_estimate else f"{loss:.3f}"
        self._progress.status = f"loss {shown_loss}, {short(tokens_per_second)} tokens/s"
        self._record(
            loss=loss,
            loss_is_estimate=is_estimate,
            lr=self._plan.lr * self._experiment.schedule(step - 1),
            grad_norm=grad_norm,
            tokens_per_second=tokens_per_second,
            mfu=tokens_per_second * flops_per_token(self._plan, step - 1) / self._peak_flops,
            **occasional,
        )

    def validate(self, check: Check) -> None:
        step = self._trainer.step
        if self._state.validated_step == step:
            return
        with self._between_steps():
            validation = self._trainer.validate(check)
            loss = validation.whole.loss
            # Far worse than a blind guess: the numbers may be finite, but the model is gone.
            if step and not loss < 3 * math.log(self._plan.architecture.vocab_size):
                raise self._diverged(f"the validation loss at step {step:,} is {loss:.3g}")
            say(f"step {step:,}: validation {validation}")
            scores = vars(validation.whole)
            if step:
                trained = whole_weights(self._trainer)
                self._world.on_main(lambda: self._keep_and_sample(trained, scores))
            else:  # The first weights are scored for comparison, and are no result of the run.
                self._state.first = {"first_val_loss": loss}
            self._record(**validation.as_event())
            self._state.validated_step = step
            self._state.scores = scores

    def snapshot(self) -> None:
        with self._between_steps():
            trained = whole_weights(self._trainer)
            self._world.on_main(lambda: self._folder.save_snapshot(trained, self._trainer.step))

    def checkpoint_is_overdue(self) -> bool:
        return bool(self._world.largest(int(time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS)))

    def save(self) -> None:
        self._save(self._world.on_main)

    def rescue(self) -> None:
        """The other ranks may be gone, so the first one saves alone. That takes the whole model."""
        trainer = self._trainer
        if not self._world.is_main or trainer.is_updating or trainer.layout.shards.split_dims:
            return
        try:
            self._save(lambda write: write())
        except Exception:  # The first error is the one to report.
            return
        if self._state.step:
            say(f"Step {self._state.step:,} is saved. The same command goes on from there.")

    def finish(self) -> dict[str, Any]:
        """Write `final/` and the summary."""
        trained = whole_weights(self._trainer)
        return self._world.on_main(lambda: self._finish(self._experiment.whole_model(trained)))

    def close(self) -> None:
        self._progress.close()
        if self._metrics:
            self._metrics.close(is_finished=bool(self._folder.summary()))

    def _save(self, on_main: Callable[[Callable[[], None]], None]) -> None:
        step = self._trainer.step
        if self._state.step == step:
            return
        with self._between_steps():
            self._saved_at = time.monotonic()
            weights = whole_weights(self._trainer)
            optimizer_state = whole_optimizer_state(self._trainer)
            state = dataclasses.replace(
                self._state, step=step, tokens=self._tokens, speed=self._speed.totals()
            )
            on_main(lambda: self._folder.save_checkpoint(weights, optimizer_state, state))
            self._state = state

    def _finish(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        state = self._state
        # Someone may have removed it, or had it open at the last validation.
        if state.scores["loss"] < self._folder.best().get("val_loss", math.inf):
            self._keep_if_best(weights, self._plan.steps, state.scores)
        best = self._folder.best()
        summary = {
            "steps": self._plan.steps,
            "tokens": self._tokens,
            **state.first,
            "best_step": best["step"],
            "best_val_loss": best["val_loss"],
            **{f"final_val_{name}": value for name, value in state.scores.items()},
            "tokens_per_second": self._speed.tokens_per_second,
            "seconds": self._speed.totals()["seconds"],
            "sample": state.sample,
        }
        self._folder.finish(weights, summary)
        return summary

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Work that must not see a failed step, and that doesn't count as training time."""
        self.log()
        yield
        self._speed.skip()

    def _record(self, **values: Any) -> None:
        if self._metrics:
            seconds = self._speed.totals()["seconds"]
            self._metrics.record(step=self._trainer.step, tokens=self._tokens, seconds=seconds, **values)

    def _keep_and_sample(self, trained: dict[str, Tensor], scores: dict[str, float]) -> None:
        step = self._trainer.step
        weights = self._experiment.whole_model(trained)
        self._keep_if_best(weights, step, scores)
        if not self._can_sample:
            return
        try:
            length = LAST_SAMPLE_TOKENS if step == self._plan.steps else SAMPLE_TOKENS
            self._state.sample = self._sample(weights, length)
        except Exception as error:  # No sample is worth a run.
            self._can_sample = False
            say(f"This run goes on without samples, since generating failed: {error!r:.200}")
            return
        if self._metrics:
            self._metrics.record_sample(self._state.sample, step)

    def _keep_if_best(self, weights: dict[str, Tensor], step: int, scores: dict[str, float]) -> None:
        try:
            self._folder.keep_if_best(weights, step, scores)
        except PermissionError as error:  # Windows can't replace a file that another program has open.
            say(f"{self._folder.path / BEST} can't take step {step:,} ({error}). Close what is using it.")

    def _sample(self, weights: dict[str, Tensor], length: int) -> str:
        data = self._experiment.data
        model = model_with(self._plan.architecture, weights, self._experiment.variant)
        predictor = checked_predictor(model) if self._experiment.changes else Predictor(model)
        updates = generate(predictor, data.tokenizer, [data.sample_prompt], GenerationSettings(length))
        return data.tokenizer.decode([*data.sample_prompt, *(update.token for update in updates)])

    def _diverged(self, cause: str) -> DivergedError:
        advice = f"Try a --lr below {self._plan.lr:g}, or a longer --warmup."
        if self._trainer.hardware.dtype == torch.float16:
            advice += " If the model's values are too large for fp16, --precision fp32 helps."
        return DivergedError(
            f"the run diverged: {cause}", f"What {self._folder.path} holds is from before that. {advice}"
        )
