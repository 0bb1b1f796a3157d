"""Which model does best with a given amount of training: a ladder of shapes, and a law fitted along it.

experiments/scaling_law.py reruns the sweep and prints the constants.
"""

import math
from typing import NamedTuple


class Rung(NamedTuple):
    dim: int
    layers: int
    heads: int
    hidden_dim: int
    seq_len: int
    vocab_size: int


# The sampled softmax makes a large vocabulary cheap, and each of its tokens covers more text.
# From 512 on, these are the usual shapes of published models.
LADDER = [
    Rung(32, 2, 1, 96, 128, 4096),
    Rung(48, 2, 2, 128, 128, 8192),
    Rung(64, 2, 2, 176, 128, 8192),
    Rung(96, 3, 3, 256, 128, 16384),
    Rung(128, 4, 4, 352, 128, 16384),
    Rung(192, 4, 6, 512, 256, 16384),
    Rung(256, 6, 4, 704, 256, 16384),
    Rung(384, 6, 6, 1024, 512, 16384),
    Rung(512, 8, 8, 1408, 512, 16384),
    Rung(768, 12, 12, 2048, 1024, 32768),
    Rung(1024, 16, 16, 2816, 1024, 32768),
    Rung(1536, 20, 12, 4096, 2048, 32768),
    Rung(2048, 24, 16, 5632, 2048, 32768),
]


class Law(NamedTuple):
    """Hoffmann et al. (2022), with repeated text counted as Muennighoff et al. (2023) do.

    Size and length share one exponent, since a few small runs can't tell two apart.
    """

    floor: float
    size_term: float
    length_term: float
    exponent: float
    useful_repeats: float  # All repeats of a text are worth this many more copies of it. Chosen, not fitted.

    def bits_per_byte(self, parameters: float, tokens: float, corpus_tokens: float) -> float:
        """On fiction. Other text gives other values, but much the same order of the shapes."""
        fresh = min(tokens, corpus_tokens)
        repeats = tokens / fresh - 1
        effective = fresh * (1 + self.useful_repeats * (1 - math.exp(-repeats / self.useful_repeats)))
        size = self.size_term * (parameters / 1e6) ** -self.exponent
        length = self.length_term * (effective / 1e6) ** -self.exponent
        return float(self.floor + size + length)

    @property
    def most_epochs(self) -> float:
        """By then, repeats have given 95% of what they can."""
        return 1 + 3 * self.useful_repeats


LAW = Law(floor=1.22, size_term=0.267, length_term=0.279, exponent=0.232, useful_repeats=5.0)
LARGEST_MEASURED = 5e6  # parameters


def fewest_tokens(parameters: int) -> float:
    """What a model that is larger than the measured ones must be trained on, whatever the law says.

    The law was fitted on short runs, where about 1 token a parameter is best. Large runs are best at about
    20. A floor of 10 gives about that, since each rung takes several times the arithmetic of the last.
    """
    tokens_per_parameter = min(10, max(0, parameters / LARGEST_MEASURED - 1))
    return tokens_per_parameter * parameters
