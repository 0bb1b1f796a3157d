"""The likeliest tokens of each row of logits, several times faster on a CPU than `argmax` and `topk`."""

import torch
from torch import Tensor

BLOCK = 64


def best_tokens(logits: Tensor) -> Tensor:
    """The first of equals."""
    if not logits.is_cpu:
        return logits.argmax(1)
    if logits.dtype != torch.bfloat16:
        return torch.from_numpy(logits.numpy().argmax(1))
    # numpy has no bf16. Read as integers, positive numbers keep their order and negative ones reverse it.
    bits = logits.view(torch.int16).numpy()
    places = bits.argmax(1)
    all_negative = bits[range(len(bits)), places] < 0
    places[all_negative] = bits[all_negative].argmin(1)
    return torch.from_numpy(places)


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Values and tokens. The maxima of blocks are vectorized, and rule most blocks out."""
    if logits.size(1) < 4 * BLOCK * count:
        return logits.topk(count)
    if spare := -logits.size(1) % BLOCK:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, BLOCK))
    _, best_blocks = blocks.amax(-1).topk(count)
    ranked, places = blocks.take_along_dim(best_blocks[:, :, None], 1).flatten(1).topk(count)
    return ranked, best_blocks.gather(1, places // BLOCK) * BLOCK + places % BLOCK
