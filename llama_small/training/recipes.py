"""Each recipe's optimizers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.config.recipes import TUNED_DIM
from llama_small.model.transformer import EMBEDDING, HEAD
from llama_small.parallel.shards import Shards
from llama_small.training.optimizers import AdamW, Muon, Optimizer, RowAdam

# Rates of `fast` as multiples of --lr, at the width at which they were tuned.
MUON_RATE, EMBEDDING_RATE, HEAD_RATE, TIED_RATE, GAIN_RATE = 10.0, 10.0, 1.0, 1.5, 5.0


def make_optimizers(
    plan: Plan, weights: Mapping[str, Tensor], dtype: torch.dtype, shards: Shards
) -> list[Optimizer]:
    gains = {name: weight for name, weight in weights.items() if weight.ndim == 1}
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
    if plan.recipe == "llama":
        return [
            AdamW(matrices, plan.lr, plan.beta1, plan.beta2, plan.weight_decay),
            AdamW(gains, plan.lr, plan.beta1, plan.beta2, weight_decay=0.0),
        ]
    # The default --lr falls with the root of the width. So the head's rate falls with the width, as
    # its fan-in asks, and the others stay as they are.
    wider = math.sqrt(plan.architecture.dim / TUNED_DIM)
    tables = {EMBEDDING: EMBEDDING_RATE * wider, HEAD: HEAD_RATE / wider}
    if plan.architecture.tie_embeddings:
        tables = {EMBEDDING: TIED_RATE / wider}
    blocks = {name: weight for name, weight in matrices.items() if name not in tables}
    return [
        Muon(blocks, MUON_RATE * wider * plan.lr, plan.beta1, plan.weight_decay, dtype, shards),
        AdamW(gains, GAIN_RATE * wider * plan.lr, plan.beta1, plan.beta2, weight_decay=0.0),
        *(
            RowAdam({name: weights[name]}, rate * plan.lr, plan.beta2, shards)
            for name, rate in tables.items()
        ),
    ]
