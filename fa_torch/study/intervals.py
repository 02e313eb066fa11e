"""Means and paired differences with 95% intervals."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from fa_torch.arrays import Array

T = TypeVar("T")
_BLOCKS = 100


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan


class Bounds(NamedTuple):
    """The least and the most that a metric can be."""

    low: float = -np.inf
    high: float = np.inf

    def interval(self, mean: Array, margin: Array) -> tuple[Array, Array]:
        """mean ± margin, cut off at the bounds. It still holds a mean that lies outside them, as IPS may."""
        low, high = np.maximum(mean - margin, self.low), np.minimum(mean + margin, self.high)
        return np.minimum(low, mean), np.maximum(high, mean)

    def estimate(self, value: float, margin: float) -> Estimate:
        return Estimate(value, *map(float, self.interval(np.array(value), np.array(margin))))

    def of_differences(self) -> "Bounds":
        return Bounds(self.low - self.high, self.high - self.low)


class PairedScores(NamedTuple):
    """The selecting metric on each of the folds, seeds or blocks of rows that all settings share."""

    values: Array  # (settings, n), NaN where a setting has no score.
    over: str  # Such as "5 folds".
    cross_validated: bool = False

    @property
    def overlap(self) -> float:
        return 1 / max(1, self.values.shape[1] - 1) if self.cross_validated else 0.0


def with_interval(name: str, values: Iterable[T]) -> dict[str, T]:
    """A value and the ends of its interval, by their names in tables and summaries."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def margin_of(variance: Array, count: Array) -> Array:
    """Half the width of Student's 95% interval for the mean of `count` samples with this variance."""
    from scipy.special import stdtrit

    counts, indices = np.unique(count, return_inverse=True)
    with np.errstate(all="ignore"):
        margin: Array = np.sqrt(variance / count) * stdtrit(counts - 1, 0.975)[indices].reshape(count.shape)
    return margin


def mean_of(samples: Array) -> Array:
    """Over the last axis, leaving out NaN."""
    present = ~np.isnan(samples)
    with np.errstate(all="ignore"):
        mean: Array = np.where(present, samples, 0).sum(axis=-1) / present.sum(axis=-1)
    return mean


def _moments(samples: Array) -> tuple[Array, Array, Array]:
    """Over the last axis, leaving out NaN: the mean, the sample variance and the count."""
    mean, present = mean_of(samples), ~np.isnan(samples)
    count = np.asarray(present.sum(axis=-1))
    with np.errstate(all="ignore"):
        variance = (np.where(present, samples - np.expand_dims(mean, -1), 0) ** 2).sum(axis=-1) / (count - 1)
    return mean, variance, count


def mean_and_margin(samples: Array) -> tuple[Array, Array]:
    """Over the last axis, leaving out NaN: the mean, and half the width of its 95% interval."""
    mean, variance, count = _moments(samples)
    return mean, margin_of(variance, count)


def block_sums(values: Array) -> Array:
    """(..., N) -> (..., B): row i goes to block i % B. Blocks stand in for rows, so that few numbers are kept."""
    whole = values.shape[-1] // _BLOCKS * _BLOCKS
    sums: Array = values[..., :whole].reshape(*values.shape[:-1], whole // _BLOCKS, _BLOCKS).sum(axis=-2, dtype=float)
    sums[..., : values.shape[-1] - whole] += values[..., whole:]
    return sums


def block_means(values: Array) -> Array:
    """(..., N) -> (..., min(N, B)), leaving out NaN."""
    present = ~np.isnan(values)
    with np.errstate(all="ignore"):
        means: Array = block_sums(np.where(present, values, 0)) / block_sums(present)
    return means[..., : values.shape[-1]]


def _critical_value(degrees: int, n_candidates: int) -> float:
    """The number of standard errors by which, of equal candidates, 95% of the losers trail the winner at most.

    It is Dunnett's one-sided constant, as in Gupta's subset selection. For two candidates it is Student's.
    """
    from scipy.special import chdtri, ndtr, stdtrit

    if n_candidates <= 2 or degrees < 1:
        return float(stdtrit(degrees, 0.975))
    # The chance that the best of the other standard normals leads a given one by more than √2 t.
    own, weights = np.polynomial.hermite_e.hermegauss(64)
    leads = np.linspace(0, 8, 400)
    beyond = 1 - ndtr(own + np.sqrt(2) * leads[:, None]) ** (n_candidates - 1) @ weights / weights.sum()
    # The standard error is an estimate, so average over its quantiles.
    errors = np.sqrt(chdtri(degrees, (np.arange(1000) + 0.5) / 1000) / degrees)
    values = np.geomspace(200, 1.9, 150)
    missed = np.interp(values[:, None] * errors, leads, beyond).mean(axis=1)
    return float(np.interp(0.05 * (1 - 1 / n_candidates), missed, values))


def paired_difference(
    samples: Array, reference: Array, overlap: float = 0.0, n_candidates: int = 2
) -> tuple[Array, Array]:
    """The mean of samples - reference over the last axis, and half the width of its 95% interval.

    Both hold scores on the same n folds, seeds or rows. A pair with a NaN is left out, and one pair gives no interval.
    overlap: for folds, validation rows over training rows, which is 1 / (n - 1) in cross-validation. Folds share
        training rows, so the mean's variance is s² (1/n + overlap) and not s²/n (Nadeau and Bengio 2003).
    n_candidates: if the reference was picked for having the best mean, from how many. The interval is then the wider
        of those that the overlap and the picking call for. Each errs on the wide side, and both at once cover 99%.
    """
    with np.errstate(invalid="ignore"):
        mean, variance, count = _moments(samples - reference)
    counts, indices = np.unique(count, return_inverse=True)
    critical = np.array([_critical_value(n - 1, n_candidates) for n in counts.tolist()])[indices].reshape(count.shape)
    with np.errstate(all="ignore"):
        return mean, np.maximum(
            margin_of(variance * (1 + count * overlap), count), critical * np.sqrt(variance / count)
        )
