"""The head and the cross-entropy as one operation, a chunk of tokens at a time.

Logits are the largest tensor of a small model. Here one chunk's exist, in one reused buffer, and
its gradient is taken before the next chunk overwrites them. Negative targets are not scored.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.model.argmax import best_pieces

# Enough tokens for efficient matrix products, within a bound on the buffer.
CHUNK_LOGITS = {"cpu": 1 << 25, "mps": 1 << 26, "cuda": 1 << 28}
# What stays in a CPU's inner cache, and the tokens whose logits stay in its outer one.
CACHED_LOGITS, CACHED_TOKENS = 1 << 19, 256


def exponentiate_(logits: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Turn `logits` into the softmax's numerators. Returns each row's largest logit and its total."""
    scores = logits.float() if offsets is None else logits.float() + offsets
    top = scores.amax(-1, keepdim=True)
    logits.copy_((scores - top).exp())
    # Summing what was stored keeps the compiler from making an fp32 copy of it.
    return top, logits.sum(-1, keepdim=True, dtype=torch.float32)


def _a_few_rows(logits: Tensor) -> int:
    """Without a compiler to fuse them, a kernel's passes at least stay in a CPU's cache."""
    return max(1, CACHED_LOGITS // logits.size(1)) if logits.is_cpu else len(logits)


def _exponentiate_eagerly_(logits: Tensor, offsets: Tensor | None) -> tuple[Tensor, ...]:
    results = [exponentiate_(rows, offsets) for rows in logits.split(_a_few_rows(logits))]
    return tuple(map(torch.cat, zip(*results, strict=True)))


class HeadLoss:
    """`hidden` is (tokens, dim), `head` is (pieces, dim), and products run in `dtype`."""

    def __init__(self, dtype: torch.dtype, compiled: Callable[[Any], Any] | None = None) -> None:
        self.dtype, self._buffer = dtype, torch.empty(0)
        self._exponentiate_ = compiled(exponentiate_) if compiled else _exponentiate_eagerly_

    def __call__(
        self, hidden: Tensor, head: Tensor, targets: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        """The summed loss, for training. `offsets` are added to every token's logits."""
        return _PrecomputedGradients.apply(self._with_gradients, hidden, head, targets, offsets)

    @torch.no_grad()
    def score(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """The summed loss and the number of right guesses."""
        loss, right = torch.zeros(2, device=hidden.device)
        targets = targets.clamp(min=-1)
        most = CHUNK_LOGITS[hidden.device.type] // (1 if hidden.is_cpu else 4)
        # In fp32, products of so few tokens lose more than the cache gains.
        if hidden.is_cpu and self.dtype == torch.bfloat16:
            most = CACHED_TOKENS * len(head)
        for rows, logits in self._chunks(hidden.to(self.dtype), head.to(self.dtype), most):
            right += (best_pieces(logits) == targets[rows]).sum()
            size = _a_few_rows(logits)
            for few, theirs in zip(logits.split(size), targets[rows].split(size), strict=True):
                loss += F.cross_entropy(few.float(), theirs, ignore_index=-1, reduction="sum")
        return torch.stack([loss, right])

    def _with_gradients(
        self, hidden: Tensor, head: Tensor, targets: Tensor, offsets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        head_grad = torch.zeros_like(head, dtype=self.dtype) if head.requires_grad else None
        head, loss, hidden_grad = head.to(self.dtype), hidden.new_zeros(()), torch.empty_like(hidden)
        for rows, logits in self._chunks(hidden.to(self.dtype), head, CHUNK_LOGITS[hidden.device.type]):
            is_scored, target = targets[rows, None] >= 0, targets[rows, None].clamp(min=0)
            target_logit = logits.gather(1, target).float() + (0 if offsets is None else offsets[target])
            top, total = self._exponentiate_(logits, offsets)
            loss += torch.where(is_scored, total.log() + top - target_logit, 0).sum()
            # The buffer becomes total * (softmax - one-hot). Dividing the small operands saves a pass.
            tokens = torch.arange(len(logits), device=logits.device)[:, None]
            logits[tokens, target] = ((target_logit - top).exp() - total).to(self.dtype)
            weight = is_scored / total
            torch.mul(logits @ head, weight, out=hidden_grad[rows])
            if head_grad is not None:
                head_grad.addmm_(logits.T, (hidden[rows] * weight).to(self.dtype))
        return loss, hidden_grad, head_grad

    def _chunks(self, hidden: Tensor, head: Tensor, most_logits: int) -> Iterator[tuple[slice, Tensor]]:
        count = max(1, -(-len(hidden) * len(head) // most_logits))
        size = max(1, -(-len(hidden) // count))
        # A GPU's allocator reuses the memory by itself, and a CUDA graph must own what it writes to.
        if not hidden.is_cpu or len(self._buffer) < size * len(head):
            self._buffer = hidden.new_empty(size * len(head))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = self._buffer[: len(hidden[rows]) * len(head)].view(-1, len(head))
            yield rows, torch.mm(hidden[rows], head.T, out=logits).detach()


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> Tensor:
        loss, *ctx.gradients = compute(*inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.gradients
        del ctx.gradients  # They are scaled in place, so a second backward pass must fail.
        head_grad = None if head_grad is None else head_grad.float().mul_(scale)
        return None, hidden_grad.mul_(scale), head_grad, None, None
