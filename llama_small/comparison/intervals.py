"""Which differences between settings are more than seed noise.

Scores are fitted as setting + seed + noise. All intervals hold together, in 95% of studies.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

ERROR_RATE = 0.05
# Of that, what goes to effects averaged over several settings, where there are any. Pairs have the rest.
AVERAGED_SHARE = 0.2
# A setting leaves the pool if its variance is this many times the typical one, and also far beyond chance.
NOISY_RATIO, NOISY_CHANCE = 9, 0.002
# A few seeds seldom prove that. So from this ratio on, a setting's own variance widens its intervals.
DOUBTFUL_RATIO = 4
MOST_SEEDS_WORTH_NAMING = 100


class Interval(NamedTuple):
    estimate: float
    margin: float | None  # None if the noise is unknown

    @property
    def is_real(self) -> bool:
        return self.margin is not None and abs(self.estimate) > self.margin


class Comparison:
    def __init__(self, scores: np.ndarray, averaged_effects: int = 0) -> None:
        """`scores` is (settings, seeds), with NaN for a missing run."""
        self.is_noisy, self._averaged_effects = _far_noisier(scores), averaged_effects
        pooled, counts = ~self.is_noisy, (~np.isnan(scores)).sum(1)
        means, covariance, seed_effects, self.freedom, self.deviation = _fit(scores[pooled])
        self.means, self._covariance = np.empty(len(scores)), np.zeros((len(scores), len(scores)))
        self.means[pooled], self._covariance[np.ix_(pooled, pooled)] = means, covariance
        self._own_variances, self._own_freedom = np.zeros(len(scores)), np.maximum(1, counts - 1)
        for row in np.flatnonzero(counts > 1) if len(scores) > 2 else ():
            paired = scores[row] - seed_effects
            own, shared, freedom = np.nanvar(paired, ddof=1), self.deviation**2, counts[row] - 1
            of_the_others = (shared * self.freedom - own * freedom) / max(1, self.freedom - freedom)
            if self.is_noisy[row]:
                self.means[row], self._own_variances[row] = np.nanmean(paired), own / counts[row]
            elif own > max(shared, DOUBTFUL_RATIO * of_the_others):
                self._own_variances[row] = (own - shared) / counts[row]

    def difference(self, pairs: list[tuple[int, int]]) -> Interval:
        """The mean of first minus second. One pair gets Tukey's interval, and an average Bonferroni's."""
        estimate, error, freedom = self._contrast(pairs)
        return Interval(estimate, self._multiple(pairs, freedom) * error if freedom else None)

    def seeds_to_resolve(self, pairs: list[tuple[int, int]], seeds: int) -> int | None:
        """With how many the margin would shrink to the difference seen so far."""
        estimate, error, freedom = self._contrast(pairs)
        if not freedom:
            return None
        counts = np.arange(seeds + 1, MOST_SEEDS_WORTH_NAMING + 1)
        tail = special.stdtr(freedom, -self._multiple(pairs, freedom))
        # More seeds also pin the noise down. Student's t with the same tail stands in for the slow range.
        multiples = -special.stdtrit(freedom * (counts - 1) / max(1, seeds - 1), tail)
        return next(iter(counts[multiples * error * np.sqrt(seeds / counts) <= abs(estimate)].tolist()), None)

    def _contrast(self, pairs: list[tuple[int, int]]) -> tuple[float, float, int]:
        """Its estimate, its standard error, and the degrees of freedom of that."""
        weights = np.zeros(len(self.means))
        for first, second in pairs:
            weights[[first, second]] += [1 / len(pairs), -1 / len(pairs)]
        pooled, own = float(weights @ self._covariance @ weights), weights**2 * self._own_variances
        variance, freedom = max(0.0, pooled + own.sum()), self.freedom
        if freedom and own.any():  # Welch and Satterthwaite's.
            uncertainty = pooled**2 / freedom + (own**2 / self._own_freedom).sum()
            freedom = max(1, min(freedom, int(variance**2 / uncertainty)))
        return float(weights @ self.means), math.sqrt(variance), freedom

    def _multiple(self, pairs: list[tuple[int, int]], freedom: int) -> float:
        averaged_rate = ERROR_RATE * AVERAGED_SHARE * bool(self._averaged_effects)
        if len(pairs) == 1:
            return _tukey(ERROR_RATE - averaged_rate, len(self.means), freedom)
        return _student(averaged_rate / self._averaged_effects, freedom)


def _fit(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, float]:
    """Least squares: the settings' means, their covariance, the seeds' effects, the freedom and the noise."""
    rows, columns = np.nonzero(~np.isnan(scores))
    settings, used = np.eye(len(scores))[rows], np.unique(columns)
    # Seed effects sum to zero, so that a setting's coefficient is its mean.
    coding = np.zeros((scores.shape[1], len(used) - 1))
    coding[used] = np.vstack([np.eye(len(used) - 1), -np.ones(len(used) - 1)])
    design = np.hstack([settings, coding[columns]])
    if len(rows) <= design.shape[1] or np.linalg.matrix_rank(design) < design.shape[1]:
        design, coding = settings, coding[:, :0]  # The settings share too few seeds to pair them.
    inverse = np.linalg.inv(design.T @ design)
    fitted, freedom, count = inverse @ design.T @ scores[rows, columns], len(rows) - len(inverse), len(scores)
    variance = ((scores[rows, columns] - design @ fitted) ** 2).sum() / freedom if freedom else 0.0
    variance = max(variance, 1e-18)  # Rounding is no difference.
    means, seed_effects = fitted[:count], coding @ fitted[count:]
    return means, variance * inverse[:count, :count], seed_effects, freedom, math.sqrt(variance)


def _far_noisier(scores: np.ndarray) -> np.ndarray:
    is_noisy, repeated = np.zeros(len(scores), bool), (~np.isnan(scores)).sum(1) > 1
    if repeated.sum() < 3:
        return is_noisy
    residuals = np.ma.masked_invalid(scores[repeated])
    if repeated.sum() > 3:  # Medians, so that the noisy settings have no say in the seeds' effects.
        residuals = residuals - np.ma.median(residuals - residuals.mean(1, keepdims=True), axis=0)
    variances, freedom = residuals.var(1, ddof=1).filled(0), residuals.count(1) - 1
    typical = np.sort(variances)[(len(variances) - 1) // 2]
    ratios = np.maximum(NOISY_RATIO, stats.f.isf(NOISY_CHANCE, freedom, freedom.sum() / 4))
    is_noisy[repeated] = (variances > ratios * typical) & (typical > 0)
    return is_noisy


@cache
def _tukey(rate: float, settings: int, freedom: int) -> float:
    return float(stats.studentized_range.isf(rate, settings, freedom)) / math.sqrt(2)


@cache
def _student(rate: float, freedom: int) -> float:
    return float(stats.t.isf(rate / 2, freedom))
