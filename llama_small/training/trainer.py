"""One optimizer step: the global batch first, then this rank's slice of it, a micro-batch at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.data.batches import IGNORED, Batch
from llama_small.data.candidates import draw_candidates
from llama_small.data.pieces import PieceFacts
from llama_small.data.shuffle import keyed
from llama_small.data.store import TokenStore
from llama_small.evaluation.likelihood import Likelihood, measure_likelihood
from llama_small.model.transformer import Llama
from llama_small.parallel.layout import Layout
from llama_small.training.cuda_graphs import Replayed
from llama_small.training.hardware import Hardware
from llama_small.training.objective import build_objective
from llama_small.training.recipes import make_optimizers

# A GPU finishes a pass of fewer FLOP than this for each block sooner than Python can launch it.
LAUNCH_BOUND_FLOPS = 5e11


class StepStats(NamedTuple):
    """Tensors on the device: reading one waits for it."""

    loss: Tensor
    grad_norm: Tensor
    is_sampled: bool


class Trainer:
    def __init__(
        self,
        model: Llama,
        plan: Plan,
        hardware: Hardware,
        layout: Layout,
        micro_batch_size: int,
        pieces: PieceFacts,
        recompute: bool = False,
    ) -> None:
        self.plan, self.hardware, self.layout, self.micro_batch_size = (
            plan,
            hardware,
            layout,
            micro_batch_size,
        )
        self._piece_frequencies = pieces.frequencies
        self._objective = build_objective(model, hardware, layout, recompute)
        self._parameters = dict(model.named_parameters())
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.weights = {name: layout.local(parameter) for name, parameter in self._parameters.items()}
        self.optimizers = make_optimizers(plan, self.weights, pieces, hardware.dtype, layout.shards)
        self.step = 0
        # Becomes 1 at a non-finite loss or gradient. From then on, no step changes the weights.
        self.failed = torch.zeros((), device=hardware.device)
        self.between_passes: Callable[[], None] = lambda: None

        self._pass: Callable[..., Tensor] = self._forward_backward
        block_flops = 6 * plan.architecture.block_weights * micro_batch_size * plan.architecture.seq_len
        can_replay = hardware.device.type == "cuda" and hardware.compiles and layout.world.size == 1
        if can_replay and not recompute and block_flops < LAUNCH_BOUND_FLOPS:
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
        return StepStats(loss, norm, is_sampled)

    def accumulate_gradients(self, batch: Batch) -> tuple[Tensor, bool]:
        """Add the gradient of the batch's mean loss. Returns that loss, and whether it is an estimate."""
        plan, layout = self.plan, self.layout
        count = plan.scored_pieces(self.step)
        candidates = draw_candidates(batch.targets, self._piece_frequencies, count, plan.seed, self.step)
        targets = candidates.locate(batch.targets) if candidates else batch.targets
        sampling = [self._to_device(array) for array in candidates] if candidates else [None, None]
        # Divide by the step's targets over all ranks: a mean of micro-batch means overweights short examples.
        scored = max(1, int((targets != IGNORED).sum()))
        scale = torch.full((), layout.data_size / scored, device=self.hardware.device)

        total = torch.zeros_like(scale)
        for rows, is_last in self._my_rows(len(targets)):
            self.between_passes()
            inputs = self._to_device(batch.inputs.take(rows, axis=0, mode="clip"))
            mine = np.where(rows[:, None] < len(targets), targets.take(rows, axis=0, mode="clip"), IGNORED)
            with nullcontext() if is_last else layout.accumulating(self._objective):
                total += self._pass(scale, inputs, self._to_device(mine), self._dropout_keys(rows), *sampling)
        return layout.world.sum(total) / scored, candidates is not None

    def gradients(self) -> dict[str, Tensor]:
        return {name: self.layout.local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    @torch.no_grad()
    def validate(self, text: TokenStore) -> Likelihood:
        def score(batch: Batch) -> Tensor:
            self.between_passes()
            return self._objective(*map(self._to_device, batch))

        self._objective.eval()
        try:
            seq_len = self.plan.architecture.seq_len
            return measure_likelihood(score, text, seq_len, self.micro_batch_size, self.layout)
        finally:
            self._objective.train()

    def _forward_backward(self, scale: Tensor, *micro_batch: Tensor | None) -> Tensor:
        loss: Tensor = self._objective(*micro_batch)
        (loss * scale).backward()
        return loss.detach()

    def _my_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Every rank makes the same number of equal passes. Rows past the batch's end are padding."""
        size, ranks = self.micro_batch_size, self.layout.data_size
        passes = math.ceil(batch_size / (size * ranks))
        for index in range(passes):
            yield (index * ranks + self.layout.data_rank) * size + np.arange(size), index == passes - 1

    def _dropout_keys(self, rows: np.ndarray) -> Tensor | None:
        if not self.plan.dropout:
            return None
        sites = np.arange(2 * self.plan.architecture.layers).reshape(-1, 2)
        return self._to_device(keyed(self.plan.seed, self.step, rows[:, None, None], sites).astype(np.int32))

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(np.ascontiguousarray(array)), self.hardware.device
        # From pinned memory the copy is queued, so the host prepares batches ahead of the GPU.
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        )
