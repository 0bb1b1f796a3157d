"""The pieces that a step's sampled softmax scores.

They are all of the batch's targets, and others drawn without replacement by the square root of their
frequency (priority sampling). Each logit is raised by minus the log of its piece's chance of being
drawn, which makes the softmax's total an unbiased estimate of the one over the whole vocabulary.
"""

from typing import NamedTuple

import numpy as np

SIZE_STEP = 512


class Candidates(NamedTuple):
    pieces: np.ndarray  # ascending ids
    offsets: np.ndarray

    def locate(self, targets: np.ndarray) -> np.ndarray:
        """Targets as positions among the candidates. Ignored ones stay as they are."""
        return np.where(targets < 0, targets, np.searchsorted(self.pieces, targets))


def draw_candidates(
    targets: np.ndarray, frequencies: np.ndarray, count: int, seed: int, step: int
) -> Candidates | None:
    """At least `count` candidates, or None if that would be all pieces anyway."""
    present = np.unique(targets[targets >= 0])
    # Text with unusually many distinct pieces still leaves half of the places to the draw.
    count = max(count, -(-2 * len(present) // SIZE_STEP) * SIZE_STEP)
    if count >= len(frequencies):
        return None
    weights = np.sqrt(frequencies)
    weights[present] = np.inf
    priorities = weights / (1 - np.random.default_rng([seed, step]).random(len(weights)))
    order = np.argpartition(-priorities, count)
    pieces, threshold = np.sort(order[:count]), priorities[order[count]]
    chances = np.minimum(1, weights[pieces] / threshold)
    return Candidates(pieces, -np.log(chances).astype(np.float32))
