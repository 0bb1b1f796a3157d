"""What a plan does to a text's batches before the model sees them. It is a function of the step."""

import numpy as np

from llama_small.config.plan import Plan
from llama_small.data.batches import Batch, Batches
from llama_small.data.shuffle import keyed
from llama_small.data.vocabulary import Vocabulary


def augmented(batches: Batches, plan: Plan, vocabulary: Vocabulary) -> Batches:
    noise = InputNoise(vocabulary.pairs, plan.input_noise) if plan.input_noise else None

    def at(step: int) -> Batch:
        inputs, targets, _ = batches(step)
        if noise:
            inputs = noise.applied(inputs, np.random.default_rng(keyed(plan.seed, step)))
        seq_len = plan.seq_len_at(step)
        return Batch(inputs.reshape(-1, seq_len), targets.reshape(-1, seq_len))

    return at


class InputNoise:
    """Replaces tokens with others that follow the same token somewhere in the corpus.

    The model can't tell which ones, so it can't recite a passage from its exact start.
    """

    def __init__(self, pairs: np.ndarray, share: float) -> None:
        order = np.argsort(pairs[:, 0], kind="stable")
        self._tokens = pairs[order, 0]
        self._successors = pairs[order, 1]
        self._share = share

    def applied(self, inputs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        previous = inputs[:, :-1].astype(self._tokens.dtype)
        starts = self._tokens.searchsorted(previous, "left")
        ends = self._tokens.searchsorted(previous, "right")
        is_replaced = (random.random(previous.shape) < self._share) & (starts < ends)
        noisy = inputs.copy()
        noisy[:, 1:][is_replaced] = self._successors[random.integers(starts[is_replaced], ends[is_replaced])]
        return noisy
