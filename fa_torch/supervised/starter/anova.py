"""Analysis of variance: how alike the rows are that share a value of some column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.encoding import standardiser
from fa_torch.supervised.starter.columns import Column

_MOST_LEVELS = 10  # Of a category, that are compared.


def standard_scores(columns: Sequence[Column]) -> Array:
    """(N, K), each with mean 0 and variance 1 or 0: the ranks of numbers, and flags for common levels."""
    found = []
    for column in columns:
        if column.kind == "category" and column.n_distinct > 2:
            found += [column.codes == code for code in np.argsort(-column.sizes, kind="stable")[:_MOST_LEVELS]]
        else:
            found.append(np.nan_to_num(column.ranks, nan=len(column.filled) / 2))
    values = np.array(found, dtype=np.float64).T
    centre, gain = standardiser(values.copy(), centred=True)
    return np.asarray((values - centre) * gain)


class Anova(NamedTuple):
    """A one-way analysis of variance of some scores, over the values of a column. Each field is (K,) or its mean."""

    shared: Array  # The share of the variance that rows with one value have in common: the intraclass correlation.
    rough: Array  # The part of that which the next value does not have too. A quantity has none, and a label all.
    shared_z: Array  # How many standard errors each lies above chance.
    rough_z: Array
    trend: Array  # The share of the differences between values that their order explains.

    def mean(self) -> "Anova":
        return Anova(*(values.mean() for values in self))


def anova(codes: Array, values: Array) -> Anova:
    """codes: (N,) in the order of the column's values, -1 where missing. values: (N, K)."""
    values, codes = values[codes >= 0], np.unique(codes[codes >= 0], return_inverse=True)[1]
    sizes = np.bincount(codes)
    n_rows, n_levels = len(codes), len(sizes)
    if not 1 < n_levels < n_rows:
        return Anova(*np.zeros((5, values.shape[1])))
    values = values - values.mean(axis=0)
    means = np.column_stack([np.bincount(codes, column) for column in values.T]) / sizes[:, None]
    within = np.square(values - means[codes]).sum(axis=0) / (n_rows - n_levels) + 1e-12
    between = sizes @ np.square(means) / (n_levels - 1) + 1e-12
    effect = (between - within) * (n_levels - 1) / (n_rows - sizes @ sizes / n_rows)
    total = np.maximum(effect, 0) + within
    # Without an effect, a step between neighbours' means has variance within / weight.
    weights = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    steps = weights @ np.square(np.diff(means, axis=0)) / (n_levels - 1) + 1e-12
    rough = (steps - within) / (2 * weights.mean())

    def z(mean_square: Array, variance: float) -> Array:
        """By Wilson and Hilferty's cube root, which makes a ratio of mean squares nearly normal."""
        root = np.cbrt(mean_square / np.maximum(within, total / 100))
        found: Array = 3 * (root - 1) / np.sqrt(variance / (n_levels - 1) + 2 * root**2 / (n_rows - n_levels))
        return found

    # A few pairs can agree exactly by chance, above all in a rare class. Their products show how little that says.
    products = sizes**2 @ np.square(means) - np.square(values).sum(axis=0)
    pairs_z = products / (values.var(axis=0) + 1e-12) / np.sqrt(2 * sizes @ (sizes - 1))
    ranks = np.cumsum(sizes) - sizes / 2 - n_rows / 2
    trend = np.square((sizes * ranks) @ means) / (sizes @ ranks**2 * between * (n_levels - 1))
    return Anova(effect / total, rough / total, np.minimum(z(between, 2), pairs_z), z(steps, 3), trend)


def one_row_each(*keys: Array) -> Array:
    """The first row of each combination of these codes, in the rows' order."""
    combined = np.zeros(len(keys[0]), dtype=np.int64)
    for codes in keys:
        combined = np.unique(combined * (codes.max() + 2) + codes + 1, return_inverse=True)[1]
    return np.sort(np.unique(combined, return_index=True)[1])
