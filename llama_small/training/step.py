"""One optimizer step: the global batch first, then this rank's slice of it, a micro-batch at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.data.batches import IGNORED, Batch
from llama_small.data.dataset import Dataset
from llama_small.data.shuffle import keyed
from llama_small.data.vocabulary import Vocabulary
from llama_small.evaluation.likelihood import Likelihood, score_batches
from llama_small.execution.cuda_graphs import Replayed
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import my_passes
from llama_small.execution.objective import build_objective, on_device
from llama_small.model.llama import Llama
from llama_small.parallel.layout import Layout
from llama_small.recipes.fast import make_optimizers
from llama_small.training.sampled_softmax import draw_candidates

# A GPU finishes a pass of fewer FLOP than this for each block sooner than Python can launch it.
LAUNCH_BOUND_FLOPS = 5e11


class StepStats(NamedTuple):
    """Tensors on the device: reading one waits for it."""

    loss: Tensor
    grad_norm: Tensor
    is_sampled: bool
    tokens: int


class Trainer:
    def __init__(
        self,
        model: Llama,
        plan: Plan,
        hardware: Hardware,
        layout: Layout,
        micro_batch_size: int,
        pieces: Vocabulary,
        recompute: bool = False,
    ) -> None:
        self.plan, self.hardware, self.layout = plan, hardware, layout
        self._pass_tokens, is_packed = (
            round(micro_batch_size * plan.sequence_tokens),
            bool(plan.example_tokens),
        )
        self._piece_frequencies = pieces.frequencies
        self._objective = build_objective(model, hardware, layout, recompute, is_packed)
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.weights = {name: layout.local(parameter) for name, parameter in self._parameters.items()}
        self.optimizers = make_optimizers(plan, self.weights, pieces, hardware.dtype, layout.shards)
        self.step = 0
        # Becomes 1 at a non-finite loss or gradient. From then on, no step changes the weights.
        self.failed = torch.zeros((), device=hardware.device)
        self.between_passes: Callable[[], None] = lambda: None

        self._pass: Callable[..., Tensor] = self._forward_backward
        block_flops = 6 * plan.architecture.block_weights * self._pass_tokens
        can_replay = hardware.device.type == "cuda" and hardware.compiles and layout.world.size == 1
        if can_replay and not (recompute or is_packed) and block_flops < LAUNCH_BOUND_FLOPS:
            self._pass = Replayed(self._forward_backward)

    def train_step(self, batch: Batch, lr_scale: float) -> StepStats:
        loss, is_sampled = self.accumulate_gradients(batch)
        gradients = self.gradients()
        norm = self.layout.shards.norm(gradients)
        self.failed = torch.maximum(self.failed, (~(loss + norm).isfinite()).float())
        if self.plan.clip:
            torch._foreach_mul_(list(gradients.values()), (self.plan.clip / (norm + 1e-6)).clamp(max=1))
        # MPS's fused AdamW can't skip a step by itself.
        if not (self.failed.is_mps and self.failed):
            for optimizer in self.optimizers:
                optimizer.step(gradients, self.step, lr_scale, self.failed)
        self.step += 1
        return StepStats(loss, norm, is_sampled, batch.tokens)

    def accumulate_gradients(self, batch: Batch) -> tuple[Tensor, bool]:
        """Add the gradient of the batch's mean loss. Returns that loss, and whether it is an estimate."""
        plan, layout = self.plan, self.layout
        count = plan.scored_pieces(self.step)
        candidates = draw_candidates(batch.targets, self._piece_frequencies, count, plan.seed, self.step)
        targets = candidates.locate(batch.targets) if candidates else batch.targets
        sampling = [self.hardware.to_device(array) for array in candidates] if candidates else [None, None]
        # Divide by the step's targets over all ranks: a mean of micro-batch means overweights short examples.
        scored = max(1, int((targets != IGNORED).sum()))
        scale = torch.full((), layout.data_size / scored, device=self.hardware.device)

        total = torch.zeros_like(scale)
        passes = my_passes(
            batch._replace(targets=targets), self._pass_tokens, layout.data_rank, layout.data_size
        )
        for part in passes:
            self.between_passes()
            keys = self._dropout_keys(part.places)
            with nullcontext() if part is passes[-1] else layout.accumulating(self._objective):
                total += self._pass(scale, *on_device(part, self.hardware), keys, *sampling)
        return layout.world.sum(total) / scored, candidates is not None

    def gradients(self) -> dict[str, Tensor]:
        return {name: self.layout.local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def validate(self, data: Dataset) -> Likelihood:
        tokens = self._pass_tokens
        sizes = self.plan.architecture.seq_len, tokens * self.layout.data_size
        batches = (batch for validation in data.validation_sets for batch in validation.batches(*sizes))
        sums = score_batches(
            self._objective, batches, tokens, self.hardware, self.layout, self.between_passes
        )
        return sums.likelihood(sum(validation.text_bytes for validation in data.validation_sets))

    def _forward_backward(self, scale: Tensor, *micro_batch: object) -> Tensor:
        loss: Tensor = self._objective(*micro_batch)
        (loss * scale).backward()
        return loss.detach()

    def _dropout_keys(self, places: np.ndarray) -> Tensor | None:
        plan = self.plan
        if not (plan.dropout or (plan.lora and plan.lora.dropout)):
            return None
        sites = np.arange(2 * plan.architecture.layers).reshape(-1, 2)
        return self.hardware.to_device(
            keyed(plan.seed, self.step, places[..., None, None], sites).astype(np.int32)
        )
