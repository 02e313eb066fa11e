"""From typed columns to a matrix: impute, transform, scale and one-hot encode, as fitted on training rows."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fa_torch.arrays import Array, State
from fa_torch.data.columns import Columns
from fa_torch.data.constancy import is_constant
from fa_torch.features.polynomial import quoted
from fa_torch.jit.threads import parallel_map

_BLOCK = 2**18  # Values handled at once, so that they stay in the cache.
_KNOTS = 512
_RARE_SHARE = 0.01  # In a small table, a level with a few rows is not rare.
MISSING, OTHER = "(missing)", "(other)"


class Levels(NamedTuple):
    """The one-hot columns of one category column."""

    kept: tuple[str, ...]  # "" stands for a missing cell.
    pooled: bool  # A last column takes every other level. Without it, an unseen one is spread evenly over all.

    @property
    def names(self) -> list[str]:
        return [level or MISSING for level in self.kept] + [OTHER] * self.pooled


def fit_levels(columns: Columns, rows: Array, min_rows: int = 5, most: int = 100) -> tuple[Levels, ...]:
    found = []
    for codes, levels in zip(columns.codes.T, columns.levels, strict=True):
        counts = np.bincount(codes[rows] + 1, minlength=len(levels) + 1)
        common = np.flatnonzero((counts >= min(min_rows, _RARE_SHARE * len(rows))) & (counts > 0))
        if len(common) > most or (len(common) == most and counts[common].sum() < len(rows)):
            common = np.sort(common[np.argsort(-counts[common], kind="stable")[: most - 1]])
        elif (counts[common] == 1).all() and len(common) > 10:  # Names or IDs, from which nothing generalises.
            common = common[:0]
        found.append(
            Levels(tuple(levels[code - 1] if code else "" for code in common), bool(counts[common].sum() < len(rows)))
        )
    return tuple(found)


def encoded_width(columns: Columns, levels: tuple[Levels, ...]) -> int:
    return int(columns.numbers.shape[1]) + sum(len(own.kept) + own.pooled for own in levels)


def gather(numbers: Array, rows: Array) -> Array:
    """A copy of numbers[rows], in the same memory order, which is much the faster way."""
    if numbers.strides[0] >= numbers.strides[1]:
        return numbers.take(rows, axis=0)
    if len(rows) * numbers.shape[1] < 2**14 or not numbers.flags.writeable or min(numbers.strides) < 0:
        return numbers.T.take(rows, axis=1).T
    places = torch.from_numpy(rows).expand(numbers.shape[1], -1)
    return torch.from_numpy(numbers.T).gather(1, places).numpy().T  # Twice as fast as take.


def batches(rows: Array, width: int, values: int = _BLOCK) -> Iterator[Array]:
    size = max(256, values // max(width, 1))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def standardiser(values: Array, centred: bool, stored: bool = False) -> tuple[Array, Array]:
    """For each column of values, which it overwrites: the centre, and the gain that gives variance 1 (divisor N).

    A constant column gets gain 0, or if it is not centred, the gain that makes it ±1.
    stored: the values are a table's own, and carry no rounding from products of ours.
    """
    low, high = values.min(axis=0), values.max(axis=0)
    peak = np.maximum(-low, high).clip(min=np.finfo(np.float64).tiny)
    mean = np.where(low == high, low, values.mean(axis=0))
    values -= mean
    values /= peak  # Squares can then neither overflow nor vanish, whatever the units.
    spread = np.sqrt(np.einsum("nd,nd->d", values, values) / len(values)) * peak
    # The mean's own rounding counts in the spread, and half the range is free of it.
    shift = mean * stored
    constant = is_constant(np.minimum(spread, high / 2 - low / 2), mean - shift, shift)
    spread = np.where(constant, np.abs(mean) * (not centred), spread)
    mean = mean if centred else 0 * mean
    return mean, np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)


def _normal_scores(values: Array) -> Array:
    """(2, knots): distinct quantiles of the values, and the normal quantile at the middle of each one's rank."""
    from scipy.special import ndtri

    ordered = np.sort(values)
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, _KNOTS).round().astype(int)])
    ranks = np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")
    return np.array([knots, ndtri(ranks / (2 * len(ordered)))])


@dataclass(frozen=True)
class Encoder:
    """Numbers become (x - centre) gain, and each category a run of zeros and ones after them."""

    fill: Array  # Stands in for a missing number.
    centre: Array
    gain: Array
    levels: tuple[Levels, ...]
    quantiles: tuple[Array, ...] = ()  # If there are any, numbers pass through these before they are scaled.

    @classmethod
    def fit(
        cls,
        columns: Columns,
        rows: Array,
        levels: tuple[Levels, ...] | None = None,
        centred: bool = True,
        scaled: bool = True,
        quantile: bool = False,
    ) -> "Encoder":
        fill, centre, gain = np.zeros((3, columns.numbers.shape[1]))
        quantiles: dict[int, Array] = {}

        def fit_block(block: slice) -> None:
            values = gather(columns.numbers[:, block], rows)
            missing = np.isnan(values)
            if missing.any():
                low, high = np.fmin.reduce(values), np.fmax.reduce(values)
                mean = np.nansum(values, axis=0) / (~missing).sum(axis=0).clip(min=1)
                fill[block] = np.fmin(np.fmax(mean, low), high)  # Rounding must not take it outside the values.
                np.copyto(values, fill[block], where=missing)
            else:
                fill[block] = values.mean(axis=0)
            for place, column in enumerate(values.T if quantile else (), block.start):
                quantiles[place] = _normal_scores(column)
                column[:] = np.interp(column, *quantiles[place])
            centre[block], gain[block] = standardiser(values, centred, stored=True)

        step = max(1 if columns.numbers.flags.f_contiguous else 16, _BLOCK // len(rows))
        parallel_map(fit_block, [slice(start, start + step) for start in range(0, len(fill), step)])
        levels = fit_levels(columns, rows) if levels is None else levels
        gain = gain if scaled else np.sign(gain)
        return cls(fill, centre, gain, levels, tuple(quantiles[i] for i in sorted(quantiles)))

    @property
    def width(self) -> int:
        return len(self.fill) + sum(len(levels.kept) + levels.pooled for levels in self.levels)

    @property
    def examples(self) -> Array:
        """A few made-up rows like those that `transform` gives."""
        return np.zeros((2, self.width))

    def transform(self, columns: Columns, rows: Array | None = None) -> Array:
        """(rows, width) float64. The columns may come from another table, with other levels."""
        rows = np.arange(len(columns)) if rows is None else rows
        values = gather(columns.numbers, rows)
        if np.isnan(values.sum()):
            np.copyto(values, self.fill, where=np.isnan(values))
        for column, knots in zip(values.T, self.quantiles, strict=False):
            column[:] = np.interp(column, *knots)
        values -= self.centre
        values *= self.gain
        if not self.levels:
            return values
        encoded, start = np.zeros((len(rows), self.width)), values.shape[1]
        encoded[:, :start] = values
        for codes, seen, (kept, pooled) in zip(columns.codes.T, columns.levels, self.levels, strict=True):
            places = np.full(len(seen) + 1, len(kept) if pooled else -1)  # The last is for code -1.
            for place, level in enumerate(kept):
                code = bisect_left(seen, level) if level else len(seen)
                if not level or seen[code : code + 1] == (level,):
                    places[code] = place
            hot = places[codes[rows]]
            encoded[np.flatnonzero(hot >= 0), start + hot[hot >= 0]] = 1
            encoded[hot < 0, start : start + len(kept)] = 1 / max(1, len(kept))
            start += len(kept) + pooled
        return encoded

    def arrays(self) -> State:
        knots = {f"quantiles{place}": knots for place, knots in enumerate(self.quantiles)}
        return {"fill": self.fill, "centre": self.centre, "gain": self.gain, **knots}

    @classmethod
    def restore(cls, arrays: State, levels: Any) -> "Encoder":
        """From `arrays()`, and `levels` as JSON gave them back."""
        if "examples" in arrays:
            return TensorEncoder.of(arrays["examples"], bool(arrays["flatten"][0]))
        knots = tuple(arrays[f"quantiles{place}"] for place in range(len(arrays) - 3))
        own = tuple(Levels(tuple(kept), pooled) for kept, pooled in levels)
        return cls(arrays["fill"], arrays["centre"], arrays["gain"], own, knots)


@dataclass(frozen=True, kw_only=True)
class TensorEncoder(Encoder):
    """Leaves a Dataset's inputs as they are: flattened for a built-in model, or else in their own shape and dtype."""

    inputs: Array  # (n, ...) examples of them.
    flatten: bool

    @classmethod
    def of(cls, examples: Array, flatten: bool) -> "TensorEncoder":
        zeros = np.zeros(examples[0].size)
        return cls(zeros, zeros, zeros + 1, (), inputs=examples, flatten=flatten)

    @property
    def examples(self) -> Array:
        return super().examples if self.flatten else self.inputs

    def transform(self, columns: Columns, rows: Array | None = None) -> Array:
        values = columns.numbers.copy() if rows is None else columns.numbers[rows]
        return values.astype(np.float64, copy=False) if self.flatten else values.reshape(-1, *self.inputs.shape[1:])

    def arrays(self) -> State:
        return {"examples": self.inputs, "flatten": np.array([self.flatten])}


def input_names(columns: Columns, levels: tuple[Levels, ...], quote: bool = False) -> list[str]:
    """A distinct name for each encoded column. quote: put backticks round any that could be read otherwise."""
    spell = quoted if quote else str
    names = list(map(spell, columns.number_names))
    for name, own in zip(columns.category_names, levels, strict=True):
        shown = [f"`{level}`" if quote and level in (MISSING, OTHER) else spell(level) for level in own.kept]
        names += [f"{spell(name)}={level}" for level in Levels(tuple(shown), own.pooled).names]
    return names if quote or len(set(names)) == len(names) else input_names(columns, levels, quote=True)
