"""Watching the attention logits. Muon can make them grow without bound, and LLaMA has no norm to stop it."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from llama_small.config.architecture import Architecture
from llama_small.model.attention import attend_causally
from llama_small.model.building import seeded
from llama_small.model.llama import EMBEDDING, Block, rope_at, rope_frequencies
from llama_small.parallel.layout import Layout

STEPS_BETWEEN_CHECKS = 100
MOST_TOKENS = 512
LARGEST_LOGIT = 100.0


@torch.no_grad()
def largest_logits(
    architecture: Architecture, weights: dict[str, Tensor], layout: Layout, sequence: Tensor
) -> Tensor:
    """(layers, heads), on the start of one sequence. All ranks call this together, with their own parts."""
    tokens = sequence[None, :MOST_TOKENS]
    largest = []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = k.repeat_interleave(q.size(1) // k.size(1), dim=1)
        largest.append((q @ keys.mT).tril_().amax((0, 2, 3)) * q.size(3) ** -0.5)
        return attend_causally(q, k, v)

    with seeded(0):
        block = Block(architecture)
    positions = torch.arange(tokens.size(1), device=tokens.device)[None]
    rope = rope_at(positions, rope_frequencies(architecture).to(tokens.device))
    x = F.embedding(tokens, layout.shards.whole(EMBEDDING, weights[EMBEDDING]))
    for layer in range(architecture.layers):  # Only one block is whole at a time.
        names = {name: f"layers.{layer}.{name}" for name, _ in block.named_parameters()}
        whole = {short: layout.shards.whole(name, weights[name]) for short, name in names.items()}
        x = functional_call(block, whole, (x, rope, attend))
    # The ranks must agree to the last bit, or clipping would part their weights.
    return layout.world.on_main(torch.stack(largest).cpu)


def clip_queries(logits: Tensor, weights: dict[str, Tensor], layout: Layout) -> None:
    """QK-clip (Kimi K2, 2025), on the queries alone, since several heads may share their keys."""
    for layer, of_each_head in enumerate(logits):
        if of_each_head.max() > LARGEST_LOGIT:
            name = f"layers.{layer}.self_attn.q_proj.weight"
            shape = layout.shards.whole_shape(name, weights[name])
            factors = LARGEST_LOGIT / of_each_head.clamp(min=LARGEST_LOGIT)
            of_each_row = factors.repeat_interleave(shape[0] // len(factors)).to(weights[name].device)
            weights[name].mul_(layout.shards.part(name, of_each_row[:, None].expand(shape)))
