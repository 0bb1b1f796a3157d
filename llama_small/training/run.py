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

from llama_small.config.generation import GenerationSettings
from llama_small.console import Progress, say, short
from llama_small.data.corpus import Corpus
from llama_small.errors import DivergedError
from llama_small.generation.decoding import generate_ids
from llama_small.model.transformer import Llama
from llama_small.training.checkpoints import restore, whole_optimizer_state, whole_weights
from llama_small.training.metrics import Metrics
from llama_small.training.run_folder import RunFolder
from llama_small.training.speed import Speedometer
from llama_small.training.trainer import StepStats, Trainer

# Under the promised ten minutes, to leave time for the step in progress.
SECONDS_BETWEEN_CHECKPOINTS = 9 * 60
SAMPLE_TOKENS, LAST_SAMPLE_TOKENS = 48, 120


class Run:
    def __init__(self, trainer: Trainer, corpus: Corpus, folder: RunFolder) -> None:
        """Resumes from the folder's last whole checkpoint, if it has one."""
        self._trainer, self._corpus, self._folder = trainer, corpus, folder
        self._plan, self._world = trainer.plan, trainer.layout.world
        self._state: dict[str, Any] = {"step": 0, "validated_step": 0, "sample": "", "speed": {}}
        if latest := self._world.on_main(folder.latest_checkpoint):
            self._state = latest[1]
            restore(trainer, latest[0], self._state["step"])
            say(f"Resuming from step {trainer.step:,}")
        self._saved_at, self._unlogged = time.monotonic(), list[StepStats]()
        self._speed = Speedometer(**self._state["speed"])
        self._peak_flops = trainer.hardware.peak_flops() * self._world.size
        self._metrics = Metrics(folder.path, trainer.step) if self._world.is_main else None
        self._progress = Progress("step", self._plan.steps, unit="step", start=trainer.step)

    def record(self, stats: StepStats) -> None:
        self._unlogged.append(stats)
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
        rate = self._speed.lap(len(steps) * plan.batch_tokens)
        self._progress.status = f"loss {loss:.3f}{' (estimate)' * is_estimate}, {short(rate)} tokens/s"
        self._record(
            loss=loss,
            loss_is_estimate=is_estimate,
            lr=plan.lr * plan.schedule(step - 1),
            grad_norm=float(values[:, 1].mean()),
            tokens_per_second=rate,
            mfu=rate * plan.architecture.training_flops(plan.scored_pieces(step - 1)) / self._peak_flops,
        )

    def validate(self) -> None:
        step = self._trainer.step
        if self._state["validated_step"] == step:
            return
        with self._between_steps():
            scores = self._trainer.validate(self._corpus.validation)
            # Far worse than a blind guess: the numbers may be finite, but the model is gone.
            if not scores.loss < 3 * math.log(self._plan.architecture.vocab_size):
                raise self._diverged(f"the validation loss at step {step:,} is {scores.loss:.3g}")
            weights = whole_weights(self._trainer)
            self._world.on_main(lambda: self._folder.keep_if_best(weights, step, scores.loss))
            self._record(**{f"val_{name}": value for name, value in vars(scores).items()})
            say(f"step {step:,}: validation {scores}")
            if self._metrics:
                self._state["sample"] = self._sample(weights)
                self._metrics.record_sample(self._state["sample"], step)
            self._state |= {"validated_step": step, "scores": vars(scores)}

    def checkpoint_is_overdue(self) -> bool:
        return bool(self._world.largest(int(time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS)))

    def save(self) -> None:
        if self._state["step"] == self._trainer.step:
            return
        with self._between_steps():
            self._saved_at = time.monotonic()
            weights, optimizer_state = whole_weights(self._trainer), whole_optimizer_state(self._trainer)
            state = self._state | {"step": self._trainer.step, "speed": self._speed.totals()}
            self._world.on_main(lambda: self._folder.save_checkpoint(weights, optimizer_state, state))
            self._state = state

    def finish(self) -> dict[str, Any]:
        """Write `final/` and the summary."""
        weights = whole_weights(self._trainer)

        def write() -> dict[str, Any]:
            best = self._folder.best()
            summary = {
                "steps": self._plan.steps,
                "tokens": self._plan.tokens,
                "best_step": best["step"],
                "best_val_loss": best["val_loss"],
                **{f"final_val_{name}": value for name, value in self._state["scores"].items()},
                "tokens_per_second": self._speed.tokens_per_second,
                "seconds": self._speed.totals()["seconds"],
                "sample": self._state["sample"],
            }
            self._folder.finish(weights, summary)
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
            self._metrics.record(step=step, tokens=step * self._plan.batch_tokens, seconds=seconds, **values)

    def _sample(self, weights: dict[str, Tensor]) -> str:
        tokenizer, prompt = self._corpus.tokenizer, self._corpus.sample_prompt
        length = LAST_SAMPLE_TOKENS if self._trainer.step == self._plan.steps else SAMPLE_TOKENS
        model = Llama.from_weights(self._plan.architecture, weights)
        continuation = generate_ids(
            model, prompt, tokenizer.eos_id, GenerationSettings(max_new_tokens=length)
        )
        return tokenizer.decode([*prompt, *continuation])

    def _diverged(self, cause: str) -> DivergedError:
        return DivergedError(
            f"the run diverged: {cause}. What {self._folder.path} holds is from before that. "
            f"Try a --lr below {self._plan.lr:g}, or a longer --warmup."
        )
