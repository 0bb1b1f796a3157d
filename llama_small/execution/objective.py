"""The model and its loss as one module, which is what DDP and FSDP2 wrap."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import Pass
from llama_small.model.attention import PackedAttention
from llama_small.model.llama import Llama
from llama_small.model.lora import LoraLinear, set_dropout_keys
from llama_small.model.loss import HeadLoss
from llama_small.parallel.layout import Layout


class Packing(NamedTuple):
    lengths: tuple[int, ...]
    positions: Tensor  # of each token in its example
    scored: Tensor  # the tokens that have a target


class Objective(nn.Module):
    def __init__(self, model: Llama, hardware: Hardware, layout: Layout) -> None:
        super().__init__()
        self.model, self._hardware, self._layout = model, hardware, layout
        self._head_loss = HeadLoss(
            hardware.dtype, partial(hardware.compiled, dynamic=True) if hardware.compiles else None
        )
        self._dropping = [m for m in model.modules() if isinstance(m, LoraLinear) and m.dropout_rate]
        self._packed = PackedAttention()
        # Lengths change with every pass, so the compiler is kept from seeing them.
        attend = torch.compiler.disable(self._packed.attend) if hardware.compiles else self._packed.attend
        self._packed_attends = [attend] * len(model.layers)

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor,
        packing: Packing | None = None,
        dropout_keys: Tensor | None = None,
        candidates: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """This rank's part of the summed loss. In eval mode, also of the number of right guesses."""
        set_dropout_keys(self._dropping, None if dropout_keys is None else dropout_keys[..., 0, 0])
        with self._hardware.autocast():
            if packing:
                self._packed.lengths = packing.lengths
                hidden = self.model(inputs, packing.positions, self._packed_attends, dropout_keys)
                hidden, targets = hidden[0].index_select(0, packing.scored), targets[0, packing.scored]
            else:
                hidden = self.model(inputs, dropout_keys=dropout_keys).flatten(0, 1)
        head = self.model.head
        if candidates is not None:
            head = F.embedding(candidates, head, sparse=self._layout.sparse_gradients and head.is_leaf)
        work = self._layout.head_work(hidden, head, targets.flatten())
        return self._head_loss(*work, offsets) if self.training else self._head_loss.score(*work)


def on_device(part: Pass, hardware: Hardware) -> tuple[Tensor, Tensor, Packing | None]:
    """The objective's first arguments."""
    packing = None
    if part.lengths:
        positions = np.concatenate([np.arange(length) for length in part.lengths])[None]
        scored = np.flatnonzero(part.targets >= 0)
        packing = Packing(part.lengths, hardware.to_device(positions), hardware.to_device(scored))
    return hardware.to_device(part.inputs), hardware.to_device(part.targets), packing


def build_objective(
    model: Llama, hardware: Hardware, layout: Layout, recompute: bool = False, is_packed: bool = False
) -> nn.Module:
    """Apply, in this order: the layout's split, compile, recomputation, and DDP or FSDP2."""
    layout.place(model)
    # One block is compiled, and the others reuse its code.
    model.norm.forward = hardware.compiled(model.norm.forward, is_packed)  # type: ignore[method-assign]
    for block in model.layers:
        block.forward = hardware.compiled(block.forward, dynamic=is_packed)
        if recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    wrapped = layout.wrap(Objective(model, hardware, layout))
    # Set last, or DDP would expect .grad itself to be sparse. Only what is added to it is.
    model.embed_tokens.sparse = layout.sparse_gradients
    return wrapped
