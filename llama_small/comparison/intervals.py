"""Which differences between settings are more than seed noise.

Each is a paired t interval, with Bonferroni's allowance for the number of claims. All of them hold together
in 95% of studies, however many seeds are added. tests/comparison/simulation.py measures that.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

# The chance of a false claim that a report on n seeds may take is this over n - 2. Reports that share most of
# their seeds mostly err together, so all of them stay under 5%.
ERROR_RATE = 0.018
ERROR_RATE_OF_TWO_SEEDS = 0.003
# Intervals that borrow the grid's noise get that rate in a grid of this many settings. In a larger grid they
# get less in proportion, since each setting is one more that may be noisy and look quiet by chance.
SETTINGS_AT_THE_FULL_RATE = 4.4
# Intervals that use a pair's noise alone get this share of it.
ALONE_SHARE = 0.1
# A setting with this many times the median variance says nothing about the noise of the others.
MOST_POOLED_RATIO = 20
POWER = 0.8
MOST_SEEDS_WORTH_NAMING = 100
ROUNDING = 1e-6

Pairs = list[tuple[int, int]]


class Interval(NamedTuple):
    estimate: float
    margin: float | None  # None if the noise is unknown

    @property
    def is_real(self) -> bool:
        return self.margin is not None and abs(self.estimate) > self.margin


class Noise:
    """Of scores (..., settings, seeds) with none missing. Variances are those of one seed's difference."""

    def __init__(self, scores: np.ndarray, resolution: float = ROUNDING) -> None:
        """Scores that are closer than `resolution` may be equal by chance."""
        self._scores = scores
        self._resolution = resolution
        *_, settings, self._seeds = scores.shape
        residuals = scores - scores.mean(-1, keepdims=True)
        residuals -= residuals.mean(-2, keepdims=True)  # What a seed does to all settings is no noise.
        covariance = residuals @ residuals.swapaxes(-1, -2) / (self._seeds - 1)
        variances = covariance.diagonal(0, -1, -2)
        of_pairs = np.maximum(variances[..., None] + variances[..., None, :] - 2 * covariance, resolution**2)

        # A setting's own noise is that of its difference from a typical other. The first is from itself.
        self.own = 1 / np.median(1 / np.sort(of_pairs)[..., 1:], -1)
        is_pooled = self.own <= MOST_POOLED_RATIO * np.median(self.own, -1, keepdims=True)
        self.pooled = self.own.mean(-1, where=is_pooled)

        # The pool is worth fewer settings if a few carry most of the noise (Box), or if the seeds move them
        # in groups (Huynh and Feldt).
        by_size = self.own.sum(-1) ** 2 / (self.own**2).sum(-1) - 1
        rank = variances.sum(-1) ** 2 / np.maximum((covariance**2).sum((-1, -2)), 1e-300)
        by_groups = (self._seeds * rank - 2) / np.maximum(self._seeds - 1 - rank, 1e-9)
        worth = np.clip(np.minimum(by_size, by_groups), min(2, (settings - 1) / 2), settings - 1)
        self._pooled_freedom = np.maximum(worth, 1) * (self._seeds - 1)

    def margin(self, pairs: Pairs, claims: int, planned: np.ndarray | None = None) -> np.ndarray:
        """Of the mean of first minus second. For `planned` numbers of seeds, what they would likely show."""
        first, second = np.transpose(pairs)
        differences = (self._scores[..., first, :] - self._scores[..., second, :]).mean(-2)
        alone = np.maximum(differences.var(-1, ddof=1), self._resolution**2)
        variance, freedom = self._with_pool(pairs, alone)
        seeds = self._seeds if planned is None else planned
        if planned is None and seeds == 2:  # Two seeds can't show which setting is noisy, so any may be.
            return np.asarray(-special.stdtrit(1, ERROR_RATE_OF_TWO_SEEDS / 2) * np.sqrt(variance / 2))

        def width(variance: np.ndarray, freedom: np.ndarray | int, share: float) -> np.ndarray:
            tail = share * ERROR_RATE / (seeds - 2) / claims / 2
            if planned is None:
                return np.asarray(-special.stdtrit(freedom, tail) * np.sqrt(variance / seeds))
            # A variance from few seeds is more often too low than too high.
            variance = variance * freedom / special.chdtri(freedom, 0.5)
            later_freedom = freedom * (seeds - 1) / (self._seeds - 1)
            multiple = -special.stdtrit(later_freedom, tail)
            scatter = np.sqrt(1 + multiple**2 / (2 * later_freedom))  # of the difference and of its margin
            return np.asarray((multiple + special.ndtri(POWER) * scatter) * np.sqrt(variance / seeds))

        settings = self.own.shape[-1]
        if settings == 2:  # There is nothing to borrow from.
            return width(alone, self._seeds - 1, 1)
        borrowing = width(variance, freedom, SETTINGS_AT_THE_FULL_RATE / settings)
        return np.minimum(borrowing, width(alone, self._seeds - 1, ALONE_SHARE))

    def _with_pool(self, pairs: Pairs, alone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A variance that is never below the pool's, and its degrees of freedom."""
        first, second = np.transpose(pairs)
        own = np.maximum(self.own[..., first], self.own[..., second])
        variance = np.maximum(own, self.pooled[..., None]).mean(-1)
        # What averaging leaves of independent noise. Pairs may share a setting.
        weights = np.bincount([*first, *second], [1] * len(pairs) + [-1] * len(pairs)) / len(pairs)
        left = max((weights**2).sum() / 2, ROUNDING)
        if len(pairs) > 1:  # A seed may move all of the pairs alike.
            variance = np.maximum(variance, alone / left)
        # Welch and Satterthwaite's: what exceeds the pool is known from these seeds alone.
        own_freedom = self._seeds - 1
        doubt = self.pooled**2 / self._pooled_freedom + (variance - self.pooled) ** 2 / own_freedom
        freedom = np.clip(variance**2 / doubt, own_freedom, self._pooled_freedom)
        return np.maximum(left * variance, alone), freedom  # Both of a pair may be noisy.


def comparable_means(scores: list[list[float]]) -> list[float]:
    """Each setting's mean, with an estimate in place of each seed that only other settings have."""
    filled = _padded(scores)
    for seed in range(1, filled.shape[1]):
        so_far = filled[:, :seed].mean(1)
        is_missing = np.isnan(filled[:, seed])
        seed_effect = (filled[:, seed] - so_far)[~is_missing].mean()
        filled[is_missing, seed] = so_far[is_missing] + seed_effect
    return list(filled.mean(1).tolist())


def _padded(scores: list[list[float]]) -> np.ndarray:
    seeds = max(map(len, scores))
    return np.array([row + [np.nan] * (seeds - len(row)) for row in scores])


class Comparison:
    """Settings may have different numbers of seeds. Two are compared on the first seeds that both have."""

    def __init__(
        self, scores: list[list[float]], averaged_effects: int = 0, resolution: float = ROUNDING
    ) -> None:
        self._counts = np.array([len(row) for row in scores])
        self._scores = _padded(scores)
        self._claims = len(scores) * (len(scores) - 1) // 2 + averaged_effects
        self._noises = {
            seeds: Noise(self._scores[self._counts >= seeds, :seeds], resolution)
            for seeds in sorted(set(self._counts.tolist()))
            if seeds > 1 and (self._counts >= seeds).sum() > 1
        }

    @property
    def deviation(self) -> float | None:
        """Of one run of a typical setting."""
        return next((float(np.sqrt(noise.pooled / 2)) for noise in self._noises.values()), None)

    def own_deviation(self, setting: int) -> float | None:
        seeds = min(self._noises, default=np.inf)
        if self._counts[setting] < seeds:
            return None
        noise = self._noises[int(seeds)]
        own = noise.own[(self._counts[:setting] >= seeds).sum()]
        return float(np.sqrt(max(own, noise.pooled) - noise.pooled / 2))

    def shared_seeds(self, pairs: Pairs) -> int:
        return int(self._counts[np.ravel(pairs)].min())

    def difference(self, pairs: Pairs) -> Interval:
        """The mean of first minus second."""
        seeds = self.shared_seeds(pairs)
        first, second = np.transpose(pairs)
        estimate = float((self._scores[first, :seeds] - self._scores[second, :seeds]).mean())
        return Interval(estimate, float(self._margin(pairs)) if seeds > 1 else None)

    def seeds_to_resolve(self, pairs: Pairs) -> int | None:
        """With how many a difference of the size seen so far would be found in 80% of studies."""
        estimate, margin = self.difference(pairs)
        if margin is None:
            return None
        counts = np.arange(self.shared_seeds(pairs) + 1, MOST_SEEDS_WORTH_NAMING + 1)
        return next(iter(counts[self._margin(pairs, counts) <= abs(estimate)].tolist()), None)

    def _margin(self, pairs: Pairs, planned_seeds: np.ndarray | None = None) -> np.ndarray:
        seeds = self.shared_seeds(pairs)
        rows = (np.cumsum(self._counts >= seeds) - 1).tolist()
        return self._noises[seeds].margin([(rows[a], rows[b]) for a, b in pairs], self._claims, planned_seeds)
