"""The sampled softmax: a step scores only some of the vocabulary, which spares most of the head's work.

The candidates are all of the batch's targets, and others drawn without replacement by the square root of
their frequency (priority sampling). Each logit is raised by minus the log of its token's chance of being
drawn, which makes the softmax's total an unbiased estimate of the one over the whole vocabulary.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from llama_small.config.architecture import Architecture
from llama_small.config.plan import Plan

SIZE_STEP = 256
# Below this share of a step's arithmetic, the saving isn't worth an estimated loss.
SMALLEST_GAIN = 0.1
# A run ends on more candidates, which removes most of the bias for little time.
FINISH_SHARE = 0.2
FINISH_FACTOR = 4


class Candidates(NamedTuple):
    tokens: np.ndarray  # ascending ids
    offsets: np.ndarray

    def locate(self, targets: np.ndarray) -> np.ndarray:
        """Targets as positions among the candidates. Ignored ones stay as they are."""
        return np.where(targets < 0, targets, np.searchsorted(self.tokens, targets))


def is_worth_sampling(architecture: Architecture, batch_tokens: int) -> bool:
    count = _usual_count(batch_tokens, architecture.vocab_size)
    share = architecture.training_flops(count) / architecture.training_flops()
    return 1 - share >= SMALLEST_GAIN


def candidate_count(plan: Plan, step: int) -> int:
    """How many tokens of the vocabulary the softmax scores at this step."""
    if plan.loss != "sampled":
        return plan.architecture.vocab_size
    count = _usual_count(plan.batch_tokens, plan.architecture.vocab_size)
    if step >= (1 - FINISH_SHARE) * plan.steps:
        count *= FINISH_FACTOR
    return min(count, plan.architecture.vocab_size)


def flops_per_token(plan: Plan, step: int) -> float:
    """In training's matrix products. Frozen weights need no gradient, which saves a third."""
    model = dataclasses.replace(
        plan.architecture, seq_len=round(plan.example_tokens or plan.seq_len_at(step))
    )
    return model.training_flops(candidate_count(plan, step)) * (2 / 3 if plan.lora else 1)


def draw_candidates(
    targets: np.ndarray, frequencies: np.ndarray, count: int, seed: int, step: int
) -> Candidates | None:
    """At least `count` candidates, or None if that would be the whole vocabulary anyway."""
    present = np.unique(targets[targets >= 0])
    # Text with unusually many distinct tokens still leaves a fifth of the places to the draw.
    count = max(count, SIZE_STEP * math.ceil(1.25 * len(present) / SIZE_STEP))
    if count >= len(frequencies):
        return None
    weights = np.sqrt(frequencies)
    weights[present] = np.inf
    priorities = weights / (1 - np.random.default_rng([seed, step]).random(len(weights)))
    order = np.argpartition(-priorities, count)
    tokens = np.sort(order[:count])
    threshold = priorities[order[count]]
    chances = np.minimum(1, weights[tokens] / threshold)
    return Candidates(tokens, -np.log(chances).astype(np.float32))


def _usual_count(batch_tokens: int, vocab_size: int) -> int:
    # The distinct tokens in a text grow at about this power of its length (Heaps' law).
    most = 2 * SIZE_STEP * max(2, round(4 * (batch_tokens / 2048) ** 0.6))
    # Of a small vocabulary, little is left beside the targets, and fewer draws estimate it as well.
    return min(most, max(most // 2, SIZE_STEP * round(3 / 8 * vocab_size / SIZE_STEP)))
