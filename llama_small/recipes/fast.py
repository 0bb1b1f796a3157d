"""Each recipe's optimizers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from llama_small.config.plan import Plan
from llama_small.config.recipes import TUNED_DIM
from llama_small.data.vocabulary import Vocabulary
from llama_small.model.llama import EMBEDDING, HEAD, LAST_GAIN
from llama_small.parallel.shards import Shards
from llama_small.recipes.first_weights import tied_gain
from llama_small.recipes.optimizers import AdamW, Muon, Optimizer, RowAdam

# Rates of `fast` as multiples of --lr, at the width at which they were tuned.
MUON_RATE, EMBEDDING_RATE, GAIN_RATE = 12.0, 10.0, 8.0
HEAD_RATE, TIED_RATE = 0.65, 4.0
GROUP_SHARE = 0.5  # of the head's rate


def make_optimizers(
    plan: Plan, weights: Mapping[str, Tensor], pieces: Vocabulary, dtype: torch.dtype, shards: Shards
) -> list[Optimizer]:
    gains = {name: weight for name, weight in weights.items() if weight.ndim == 1}
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
    if plan.recipe == "llama":
        decays = [(matrices, plan.weight_decay), (gains, 0.0)]
        return [AdamW(group, plan.lr, plan.beta1, plan.beta2, decay) for group, decay in decays if group]
    # The default --lr falls with the root of the width. So the head's rate falls with the width, as
    # its fan-in asks, and the others stay as they are.
    wider = math.sqrt(plan.architecture.dim / TUNED_DIM)
    blocks = {name: weight for name, weight in matrices.items() if name not in (EMBEDDING, HEAD)}
    groups, lr = torch.from_numpy(pieces.ending_groups), plan.lr * wider
    optimizers: list[Optimizer] = [Muon(blocks, MUON_RATE * lr, plan.beta1, plan.weight_decay, dtype, shards)]
    table = {EMBEDDING: weights[EMBEDDING]}
    if plan.architecture.tie_embeddings:
        # The last gain stands between the table's two uses, and moves in proportion to its size.
        last_gain = {LAST_GAIN: gains.pop(LAST_GAIN)}
        last_gain_lr = GAIN_RATE * lr * tied_gain(plan.architecture.dim)
        optimizers.append(AdamW(last_gain, last_gain_lr, plan.beta1, plan.beta2, weight_decay=0.0))
        head_lr = TIED_RATE * lr
    else:
        optimizers.append(RowAdam(table, EMBEDDING_RATE * lr, plan.beta2, shards))
        table, head_lr = {HEAD: weights[HEAD]}, HEAD_RATE * plan.lr / wider
    return [
        *optimizers,
        RowAdam(table, head_lr, plan.beta2, shards, groups, GROUP_SHARE * head_lr),
        AdamW(gains, GAIN_RATE * lr, plan.beta1, plan.beta2, weight_decay=0.0),
    ]
