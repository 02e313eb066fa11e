"""Means with 95% intervals."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from fa_torch.arrays import Array

T = TypeVar("T")


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan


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


def mean_and_margin(samples: Array) -> tuple[Array, Array]:
    """Over the last axis, leaving out NaN: the mean, and half the width of its 95% interval."""
    mean, present = mean_of(samples), ~np.isnan(samples)
    count = np.asarray(present.sum(axis=-1))
    with np.errstate(all="ignore"):
        variance = (np.where(present, samples - np.expand_dims(mean, -1), 0) ** 2).sum(axis=-1) / (count - 1)
    return mean, margin_of(variance, count)


def estimates(samples: Array) -> list[Estimate]:
    """One for each row of samples."""
    means, margins = (values.tolist() for values in mean_and_margin(samples))
    return [Estimate(mean, mean - margin, mean + margin) for mean, margin in zip(means, margins, strict=True)]
