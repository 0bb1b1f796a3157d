"""The likeliest pieces of each row of logits."""

import torch
from torch import Tensor

BLOCK = 64


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A faster `topk`: the maxima of blocks are vectorized, and rule most blocks out."""

    def top(values: Tensor) -> tuple[Tensor, Tensor]:
        return (
            values.max(-1, keepdim=True) if count == 1 else values.topk(count)
        )  # max takes the first of equals.

    if logits.size(1) < 4 * BLOCK * count:
        return top(logits)
    if spare := -logits.size(1) % BLOCK:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, BLOCK))
    _, best_blocks = top(blocks.amax(-1))
    ranked, places = top(blocks.take_along_dim(best_blocks[:, :, None], 1).flatten(1))
    return ranked, best_blocks.gather(1, places // BLOCK) * BLOCK + places % BLOCK
