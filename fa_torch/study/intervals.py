"""Means with 95% intervals."""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan


def mean_and_margin(samples: Array) -> tuple[Array, Array]:
    """Over the last axis, leaving out NaN: the mean, and half the width of Student's 95% interval."""
    from scipy.special import stdtrit

    present = ~np.isnan(samples)
    count = present.sum(axis=-1)
    with np.errstate(all="ignore"):
        mean = np.where(present, samples, 0).sum(axis=-1) / count
        squares = np.where(present, samples - mean[..., None], 0) ** 2
        error = np.sqrt(squares.sum(axis=-1) / (count - 1) / count)
    counts, places = np.unique(count, return_inverse=True)
    return mean, error * stdtrit(counts - 1, 0.975)[places].reshape(count.shape)


def estimates(samples: Array) -> list[Estimate]:
    """One for each row of samples."""
    means, margins = (values.tolist() for values in mean_and_margin(samples))
    return [Estimate(mean, mean - margin, mean + margin) for mean, margin in zip(means, margins, strict=True)]
