"""The model and its loss as one module, which is what is compiled, and what DDP and FSDP2 wrap."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import MicroBatch
from llama_small.execution.packed_attention import VariableLengthAttention, packed_attention
from llama_small.model.attention import PackedAttention, Packing
from llama_small.model.dropout import Dropout, set_keys
from llama_small.model.fused_loss import FusedLoss, chunk_logits, score_logits
from llama_small.model.llama import Llama
from llama_small.model.loss import TokenLoss, token_loss
from llama_small.model.probes import has_linear_head, is_cross_entropy, keeps_examples_apart
from llama_small.parallel.layout import Layout


class Objective(nn.Module):
    def __init__(
        self,
        model: Llama,
        hardware: Hardware,
        layout: Layout,
        loss: TokenLoss = token_loss,
        is_packed: bool = False,
        is_plain: bool = True,
    ) -> None:
        """`is_packed` if micro-batches hold examples end to end, and `is_plain` for a plain LLaMA."""
        super().__init__()
        self.model = model
        self._hardware = hardware
        self._layout = layout
        self._is_packed = is_packed
        self._is_plain = is_plain
        self._dropouts = [module for module in model.modules() if isinstance(module, Dropout) and module.rate]

        # Each faster form is used only where it computes what the plain one does.
        self._has_linear_head = has_linear_head(model)
        self.is_fused = self._has_linear_head and is_cross_entropy(loss, model.architecture.vocab_size)
        self._packs = is_packed and (is_plain or keeps_examples_apart(model))

        compiled = partial(hardware.compiled, dynamic=True) if hardware.compiles else None
        self._fused_loss = FusedLoss(hardware.dtype, compiled)
        self._plain_loss = hardware.compiled(partial(_summed, loss), dynamic=is_packed)
        self._packed = PackedAttention()
        if self._packs:
            self._packed = packed_attention(model.architecture, hardware)
        # Lengths change with every micro-batch, so the compiler is kept from seeing them.
        attend = torch.compiler.disable(self._packed.attend) if hardware.compiles else self._packed.attend
        self._packed_attends = [attend] * len(model.layers)

    @property
    def drops_out(self) -> bool:
        return bool(self._dropouts)

    @property
    def has_fixed_work(self) -> bool:
        """Whether micro-batches of one shape always launch the same kernels."""
        ignores_lengths = not self._is_packed or isinstance(self._packed, VariableLengthAttention)
        return self._is_plain and self.is_fused and ignores_lengths

    def prepared(self, recompute: bool = False) -> nn.Module:
        """Apply, in this order: the layout's split, compile, recomputation, and DDP or FSDP2."""
        if self._layout.world.on_main(lambda: self._hardware.dtype) != self._hardware.dtype:
            raise UserError("the processes' devices differ in their precision. Name one with --precision.")
        self._layout.place(self.model)
        # One block is compiled, and the others reuse its code.
        modules: list[Any] = [*self.model.layers, self.model.norm]
        for module in modules:
            module.forward = self._hardware.compiled(module.forward, dynamic=self._is_packed)
        if recompute:
            for block in self.model.layers:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        wrapped = self._layout.wrap(self, self._is_plain)
        # Set last, or DDP would expect .grad itself to be sparse. Only what is added to it is.
        self.model.embed_tokens.sparse = self._layout.sparse_gradients
        return wrapped

    def forward(self, batch: MicroBatch) -> Tensor:
        """This rank's part of the summed loss. In eval mode, also of the number of right guesses."""
        set_keys(self._dropouts, batch.dropout_keys)
        targets = batch.targets.flatten()
        with self._hardware.autocast():
            if batch.packing:
                hidden = self._hidden_of_examples(batch, batch.packing)
            else:
                hidden = self.model(batch.inputs).flatten(0, 1)
        if batch.scored is not None:
            hidden = hidden.index_select(0, batch.scored)
            targets = targets[batch.scored]
        if not self._has_linear_head:
            return self._unfused(hidden, None, targets)

        head = self.model.head_layer.weight
        if batch.candidates is not None:
            head = F.embedding(batch.candidates, head, sparse=self._layout.sparse_gradients and head.is_leaf)
        hidden, head, targets = self._layout.head_work(hidden, head, targets)
        if not self.training:
            return self._fused_loss.score(hidden, head, targets)
        if self.is_fused:
            return self._fused_loss(hidden, head, targets, batch.offsets)
        return self._unfused(hidden, head, targets)

    def _hidden_of_examples(self, batch: MicroBatch, packing: Packing) -> Tensor:
        if self._packs:
            self._packed.expect(packing)
            return self.model(batch.inputs, packing.positions, self._packed_attends)[0]
        hidden = []
        for example in torch.arange(batch.inputs.size(1)).split(list(packing.lengths)):
            # A recomputed block would find the last example's keys, so all examples get masks by position.
            set_keys(self._dropouts, None if batch.dropout_keys is None else batch.dropout_keys[:, 0])
            hidden.append(self.model(batch.inputs[:, example])[0])
        return torch.cat(hidden)

    def _unfused(self, hidden: Tensor, head: Tensor | None, targets: Tensor) -> Tensor:
        """Through the logits and autograd. Where they would be large, a chunk of tokens at a time."""

        def summed(hidden: Tensor, targets: Tensor) -> Tensor:
            with self._hardware.autocast():
                logits = self.model.logits(hidden) if head is None else F.linear(hidden, head)
            return self._plain_loss(logits, targets) if self.training else score_logits(logits, targets)

        # Autograd keeps several fp32 copies of the logits.
        count = math.ceil(4 * len(hidden) * self.model.architecture.vocab_size / chunk_logits(hidden.device))
        if count <= 1:
            return summed(hidden, targets)
        chunks = zip(hidden.chunk(count), targets.chunk(count), strict=True)
        return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum(0)


def _summed(loss: TokenLoss, logits: Tensor, targets: Tensor) -> Tensor:
    """`loss` never sees a negative target."""
    return torch.where(targets >= 0, loss(logits.float(), targets.clamp(min=0)), 0).sum()
