"""The model and its loss as one module, which is what DDP and FSDP2 wrap."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llama_small.model.loss import HeadLoss
from llama_small.model.transformer import Llama
from llama_small.parallel.layout import Layout
from llama_small.training.hardware import Hardware


class Objective(nn.Module):
    def __init__(self, model: Llama, hardware: Hardware, layout: Layout) -> None:
        super().__init__()
        self.model, self._hardware, self._layout = model, hardware, layout
        self._head_loss = HeadLoss(hardware.dtype, partial(hardware.compiled, dynamic=True))

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor,
        dropout_keys: Tensor | None = None,
        candidates: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """This rank's part of the summed loss. In eval mode, also of the number of right guesses."""
        with self._hardware.autocast():
            hidden = self.model(inputs, dropout_keys=dropout_keys).flatten(0, 1)
        head = self.model.head
        if candidates is not None:
            head = F.embedding(candidates, head, sparse=self._layout.sparse_gradients)
        work = self._layout.head_work(hidden, head, targets.flatten())
        return self._head_loss(*work, offsets) if self.training else self._head_loss.score(*work)


def build_objective(model: Llama, hardware: Hardware, layout: Layout, recompute: bool) -> nn.Module:
    """Apply, in this order: the layout's split, compile, recomputation, and DDP or FSDP2."""
    layout.place(model)
    # One block is compiled, and the others reuse its code.
    model.norm.forward = hardware.compiled(model.norm.forward)  # type: ignore[method-assign]
    for block in model.layers:
        block.forward = hardware.compiled(block.forward)
        if recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    wrapped = layout.wrap(Objective(model, hardware, layout))
    # Set last, or DDP would expect .grad itself to be sparse. Only what is added to it is.
    model.embed_tokens.sparse = layout.sparse_gradients
    return wrapped
