"""The training loss. This is its definition: edit it, or pass `--loss FILE.py:NAME`.

While it is plain cross-entropy on a linear head, `fused_loss.py` computes it in less time and memory.
Validation always uses plain cross-entropy, so that runs stay comparable.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

TokenLoss = Callable[[Tensor, Tensor], Tensor]


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """(tokens, vocabulary) in fp32 and (tokens,) to each token's loss."""
    return F.cross_entropy(logits, targets, reduction="none")
