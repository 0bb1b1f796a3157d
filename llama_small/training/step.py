"""One optimizer step: the global batch first, then this rank's slice of it, a micro-batch at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llama_small.console import say
from llama_small.data.batches import IGNORED, Batch
from llama_small.data.shuffle import keyed
from llama_small.errors import UserError
from llama_small.evaluation.likelihood import Validation, validate
from llama_small.execution.compiling import compile_failures_named
from llama_small.execution.cuda_graphs import Replayed, is_worth_replaying
from llama_small.execution.foreach import each
from llama_small.execution.guard import make_guard
from llama_small.execution.hardware import Hardware
from llama_small.execution.memory import MicroBatchSize
from llama_small.execution.micro_batches import (
    MicroBatch,
    Padding,
    least_padding,
    my_micro_batches,
    padding_for_graphs,
)
from llama_small.execution.objective import Objective
from llama_small.model.building import weights_of
from llama_small.parallel.layout import Layout
from llama_small.recipes import OPTIMIZERS
from llama_small.recipes.optimizers import Optimizer, Trained
from llama_small.recipes.torch_optimizer import TorchOptimizer
from llama_small.training.attention_logits import STEPS_BETWEEN_CHECKS, clip_queries, largest_logits
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import Candidates, candidate_count, draw_candidates

Check = Callable[[], None]  # called before each micro-batch; it may raise to stop the run


class StepStats(NamedTuple):
    """Tensors on the device: reading one waits for it."""

    loss: Tensor
    grad_norm: Tensor
    skipped: Tensor  # 1 if the step left the weights as they were
    is_sampled: bool
    tokens: int
    attention_logit: float | None = None  # the largest, at the steps that measure it


class Trainer:
    def __init__(
        self, experiment: Experiment, hardware: Hardware, layout: Layout, micro_batch_size: int
    ) -> None:
        self.experiment = experiment
        self.plan = plan = experiment.plan
        self.hardware = hardware
        self.layout = layout
        self._micro_batch = MicroBatchSize(micro_batch_size, plan, layout.world)

        self._model = model = experiment.first_model(hardware.dtype)
        is_packed = bool(plan.example_tokens)
        is_plain = not experiment.changes
        recompute = experiment.settings.execution.recompute
        self._objective = Objective(model, hardware, layout, experiment.loss, is_packed, is_plain)
        self._wrapped = self._objective.prepared(recompute)
        self._samples = plan.loss == "sampled" and self._objective.is_fused
        if plan.loss == "sampled" and not self._samples:
            say("The head or the loss is not the plain one, so the softmax is exact, not sampled.")

        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self._has_buffers = any(not isinstance(one, torch.nn.Parameter) for one in weights_of(model).values())
        self.optimizers = self._make_optimizers()

        self.step = 0
        self.is_updating = False  # Meanwhile, the weights are those of no step.
        self.guard = make_guard(hardware)

        self._forward_backward: Callable[[MicroBatch, Tensor], Tensor] = partial(
            _backpropagate, self._wrapped
        )
        self._padding: Padding = least_padding
        can_replay = self._objective.has_fixed_work and not recompute and layout.world.size == 1
        block_flops = 6 * plan.architecture.block_weights * min(self._micro_batch.tokens, plan.batch_tokens)
        if can_replay and is_worth_replaying(hardware, block_flops):
            self._forward_backward = Replayed(self._forward_backward)
            self._padding = partial(padding_for_graphs, seq_len=plan.architecture.seq_len)

    @property
    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds: all but the weights that LoRA leaves as they are."""
        return {
            name: self.layout.local(weight)
            for name, weight in weights_of(self._model).items()
            if weight.requires_grad or not (self.plan.lora and isinstance(weight, torch.nn.Parameter))
        }

    def train_step(self, batch: Batch, lr_scale: float, check: Check = lambda: None) -> StepStats:
        loss, is_sampled = self._micro_batch.halved_until_it_fits(
            lambda: self.accumulate_gradients(batch, check), undo=self._zero_gradients
        )
        gradients = self.gradients()
        norm, skip = self.guard.inspect(loss, self.layout.shards.norm(gradients), list(gradients.values()))
        if self.plan.clip:
            each("mul_", list(gradients.values()), (self.plan.clip / (norm + 1e-6)).clamp(max=1))

        self.is_updating = True
        for optimizer in self.optimizers:
            optimizer.step(gradients, self.step, lr_scale, skip)
        attention_logit = self._watch_attention(batch)
        self.step += 1
        self.is_updating = False
        return StepStats(loss, norm, skip, is_sampled, batch.tokens, attention_logit)

    def accumulate_gradients(self, batch: Batch, check: Check = lambda: None) -> tuple[Tensor, bool]:
        """Add the gradient of the batch's mean loss. Returns that loss, and whether it is an estimate."""
        self._seed_torch()
        layout = self.layout
        sampling: dict[str, Any] = {}
        if candidates := self._draw_candidates(batch):
            batch = batch._replace(targets=candidates.locate(batch.targets))
            sampling["candidates"] = self.hardware.to_device(candidates.tokens)
            sampling["offsets"] = self.hardware.to_device(candidates.offsets)
        # Divide by the step's targets over all ranks: a mean of micro-batch means overweights short examples.
        scored = max(1, int((batch.targets != IGNORED).sum()))
        scale = self.guard.loss_scale * (layout.data_size / scored)

        total = torch.zeros_like(scale)
        tokens = self._micro_batch.tokens
        slices = my_micro_batches(batch, tokens, layout.data_rank, layout.data_size, self._padding)
        for part in slices:
            if part is slices[0] or not self._has_buffers:  # A variant's may change with each micro-batch.
                check()
            keys = self._dropout_keys(part.places)
            micro_batch = part.on_device(self.hardware)._replace(dropout_keys=keys, **sampling)
            with nullcontext() if part is slices[-1] else layout.accumulating(self._wrapped):
                total += self._forward_backward(micro_batch, scale)
        return layout.world.sum(total) / scored, candidates is not None

    def gradients(self) -> dict[str, Tensor]:
        return {name: self.layout.local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def validate(self, check: Check = lambda: None) -> Validation:
        data = self.experiment.data
        seq_len = self.plan.architecture.seq_len
        size = self._micro_batch
        return size.halved_until_it_fits(
            lambda: validate(self._wrapped, data, seq_len, size.tokens, self.hardware, self.layout, check)
        )

    def _watch_attention(self, batch: Batch) -> float | None:
        """A trained base may rely on large logits, and a variant may have none."""
        if (self.step + 1) % STEPS_BETWEEN_CHECKS or self.experiment.base or self.experiment.changes:
            return None
        sequence = self.hardware.to_device(batch.inputs[0])
        logits = largest_logits(self.plan.architecture, self.weights, self.layout, sequence)
        if self.plan.optimizer == "muon":
            clip_queries(logits, self.weights, self.layout)
        return float(logits.max())

    def _zero_gradients(self) -> None:
        each("zero_", list(self.gradients().values()))

    def _make_optimizers(self) -> list[Optimizer]:
        weights = {name: self.layout.local(weight) for name, weight in self._parameters.items()}
        optimizers: list[Optimizer]
        if own := self.experiment.request.own_code.get("optimizer"):
            optimizers = [TorchOptimizer(weights, self.plan.lr, own.function)]
        else:
            trained = Trained(
                weights, self.layout.shards, self.experiment.data.vocabulary, self.hardware.dtype
            )
            optimizers = OPTIMIZERS[self.plan.optimizer](trained, self.plan)
        if unowned := [name for name in weights if not any(name in one.weights for one in optimizers)]:
            raise UserError(
                f"no optimizer owns the parameter {unowned[0]}, so it would never be trained. "
                "Give it to one, or freeze it with requires_grad_(False)."
            )
        return [optimizer for optimizer in optimizers if optimizer.weights]

    def _draw_candidates(self, batch: Batch) -> Candidates | None:
        if not self._samples:
            return None
        count = candidate_count(self.plan, self.step)
        frequencies = self.experiment.data.vocabulary.frequencies
        return draw_candidates(batch.targets, frequencies, count, self.plan.seed, self.step)

    def _dropout_keys(self, places: np.ndarray) -> Tensor | None:
        if not self._objective.drops_out:
            return None
        return self.hardware.to_device(keyed(self.plan.seed, self.step, places).astype(np.int32))

    def _seed_torch(self) -> None:
        """Our own draws are keyed. This makes those of a researcher's code a function of the step too."""
        seed = int(keyed(self.plan.seed, self.step)[0])
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type != "cpu":
            torch.get_device_module(self.hardware.device).manual_seed(seed)


def _backpropagate(objective: torch.nn.Module, micro_batch: MicroBatch, scale: Tensor) -> Tensor:
    loss: Tensor = objective(micro_batch)
    with compile_failures_named():  # The backward pass is compiled when it first runs.
        (loss * scale).backward()
    return loss.detach()
