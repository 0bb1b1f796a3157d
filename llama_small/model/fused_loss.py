"""A linear head and the cross-entropy as one operation, a chunk of tokens at a time.

Logits are the largest tensor of a small model. Here one chunk's exist, in one reused buffer, and its
gradient is taken before the next chunk overwrites them. Negative targets are not scored. To change the
loss, edit `loss.py`: the gradient here is derived by hand, and an added term would never reach it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.model.argmax import best_tokens

# Enough tokens for efficient matrix products, within a bound on the buffer.
CPU_CHUNK_LOGITS = 1 << 25
CUDA_CHUNK_LOGITS = 1 << 28
OTHER_CHUNK_LOGITS = 1 << 26
CACHED_LOGITS = 1 << 19  # what stays in a CPU's inner cache
CACHED_TOKENS = 256  # whose logits stay in its outer one
ALIGNED_VOCABULARY = 8  # A GPU's fast kernels need a multiple of this.
# fp16 spans 6e-8 to 65,504. A softmax is scaled to this total, and the head's gradient to this many tokens'.
FP16_TOTAL = 64
FP16_TOKENS = 1024


def chunk_logits(device: torch.device) -> int:
    return {"cpu": CPU_CHUNK_LOGITS, "cuda": CUDA_CHUNK_LOGITS}.get(device.type, OTHER_CHUNK_LOGITS)


def exponentiate_(logits: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Turn `logits` into the softmax's numerators. Returns each token's largest logit and its total."""
    scores = logits.float() if offsets is None else logits.float() + offsets
    top = scores.amax(-1, keepdim=True)
    logits.copy_((scores - top).exp())
    # Summing what was stored keeps the compiler from making an fp32 copy of it.
    return top, logits.sum(-1, keepdim=True, dtype=torch.float32)


def score_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy and the number of right guesses."""
    targets = targets.clamp(min=-1)
    right = (best_tokens(logits) == targets).sum()
    loss = torch.zeros((), device=logits.device)
    size = _tokens_in_cache(logits)
    for few_logits, few_targets in zip(logits.split(size), targets.split(size), strict=True):
        loss += F.cross_entropy(few_logits.float(), few_targets, ignore_index=-1, reduction="sum")
    return torch.stack([loss, right])


def _tokens_in_cache(logits: Tensor) -> int:
    """Without a compiler to fuse them, a kernel's passes at least stay in a CPU's cache."""
    return max(1, CACHED_LOGITS // logits.size(1) if logits.is_cpu else len(logits))


def _exponentiate_eagerly_(logits: Tensor, offsets: Tensor | None) -> tuple[Tensor, ...]:
    results = [exponentiate_(few, offsets) for few in logits.split(_tokens_in_cache(logits))]
    return tuple(map(torch.cat, zip(*results, strict=True)))


class FusedLoss:
    """`hidden` is (tokens, dim), `head` is (vocabulary, dim), and products run in `dtype`."""

    def __init__(self, dtype: torch.dtype, compiled: Callable[[Any], Any] | None = None) -> None:
        self.dtype = dtype
        self._buffer = torch.empty(0)
        self._exponentiate_ = compiled(exponentiate_) if compiled else _exponentiate_eagerly_

    def __call__(
        self, hidden: Tensor, head: Tensor, targets: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        """The summed loss, for training. `offsets` are added to every token's logits."""
        if not head.is_cpu and (spare := -len(head) % ALIGNED_VOCABULARY):
            offsets = hidden.new_zeros(len(head)) if offsets is None else offsets
            offsets = F.pad(offsets, (0, spare), value=-torch.inf)
            head = F.pad(head, (0, 0, 0, spare))
        return _PrecomputedGradients.apply(self._with_gradients, hidden, head, targets, offsets)

    @torch.no_grad()
    def score(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """The summed loss and the number of right guesses."""
        if not hidden.is_cpu:
            most_logits = chunk_logits(hidden.device) // 4
        elif self.dtype == torch.bfloat16:
            most_logits = CACHED_TOKENS * len(head)
        else:  # In fp32, products of so few tokens lose more than the cache gains.
            most_logits = CPU_CHUNK_LOGITS
        sums = torch.zeros(2, device=hidden.device)
        for chunk, logits in self._chunks(hidden.to(self.dtype), head.to(self.dtype), most_logits):
            sums += score_logits(logits, targets[chunk])
        return sums

    def _with_gradients(
        self, hidden: Tensor, head: Tensor, targets: Tensor, offsets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        loss = hidden.new_zeros(())
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=self.dtype) if head.requires_grad else None
        head = head.to(self.dtype)
        is_fp16 = self.dtype == torch.float16
        shrinkage = min(1, FP16_TOKENS / max(1, len(hidden))) if is_fp16 else 1
        for chunk, logits in self._chunks(hidden.to(self.dtype), head, chunk_logits(hidden.device)):
            is_scored = targets[chunk, None] >= 0
            target = targets[chunk, None].clamp(min=0)
            target_logit = logits.gather(1, target).float()
            if offsets is not None:
                target_logit += offsets[target]
            top, total = self._exponentiate_(logits, offsets)
            loss += torch.where(is_scored, total.log() + top - target_logit, 0).sum()
            # The buffer becomes total * (softmax - one-hot). Dividing the small operands saves a pass.
            at_target = (target_logit - top).exp() - total
            weight = is_scored / total
            if is_fp16:
                factor = FP16_TOTAL / total
                logits *= factor
                at_target *= factor
                weight /= factor
            tokens = torch.arange(len(logits), device=logits.device)[:, None]
            logits[tokens, target] = at_target.to(self.dtype)
            torch.mul(logits @ head, weight, out=hidden_grad[chunk])
            if head_grad is not None:
                head_grad.addmm_(logits.T, (hidden[chunk] * weight).to(self.dtype), alpha=shrinkage)
        if head_grad is not None and is_fp16:
            head_grad = head_grad.float().div_(shrinkage)
        return loss, hidden_grad, head_grad

    def _chunks(self, hidden: Tensor, head: Tensor, most_logits: int) -> Iterator[tuple[slice, Tensor]]:
        count = max(1, math.ceil(len(hidden) * len(head) / most_logits))
        size = max(1, math.ceil(len(hidden) / count))
        buffer = self._buffer
        if len(buffer) < size * len(head):
            buffer = hidden.new_empty(size * len(head))
        # A GPU's allocator reuses the memory by itself, and a CUDA graph must own what it writes to.
        if hidden.is_cpu:
            self._buffer = buffer
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits = buffer[: len(hidden[chunk]) * len(head)].view(-1, len(head))
            yield chunk, torch.mm(hidden[chunk], head.T, out=logits).detach()


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> Tensor:
        loss, *ctx.gradients = compute(*inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.gradients
        del ctx.gradients  # They are scaled in place, so a second backward pass must fail.
        if head_grad is not None:
            head_grad = head_grad.float().mul_(scale)
        return None, hidden_grad.mul_(scale), head_grad, None, None
