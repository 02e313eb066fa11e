"""Find the rows that repeat more often than chance explains."""

from collections.abc import Sequence

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.dataset import Dataset

_FEWEST_DISTINCT = 10  # Fewer distinct rows than this are a few categories, whatever their columns hold.
_MOST_COLUMNS = 64  # That the model of chance reads.
_PAIR_VALUES = 2e7  # Rows times pairs of columns, in the model of chance.
_BY_CHANCE = 0.2  # At most this share of the repeats that count as copies is expected by chance.
_SIGNIFICANCE = 1e-3


def _columns(tables: Sequence[Dataset], time: str | None) -> list[Array]:
    """The targets and inputs of the tables, one after the other. A row logged again later is still a copy."""
    own = []
    for data in tables:
        inputs = data.inputs
        numbers = zip(inputs.number_names, inputs.numbers.T, strict=True)
        columns = [*data.y.T, *(values for name, values in numbers if name != time)]
        for codes, levels, first in zip(inputs.codes.T, inputs.levels, tables[0].inputs.levels, strict=True):
            if levels is not first:
                places = {level: place for place, level in enumerate(first)}
                codes = np.array([*(places.get(level, len(first) + at) for at, level in enumerate(levels)), -1])[codes]
            columns.append(codes)
        own.append(columns)
    return own[0] if len(own) == 1 else [np.concatenate(parts) for parts in zip(*own, strict=True)]


def _bits(values: Array) -> Array:
    """Equal for equal numbers, and for all missing cells."""
    return np.where(np.isnan(values), np.nan, values + np.float64(0)).view(np.uint64)


def first_rows(values: Array) -> Array:
    """For each row, the first one with the same value."""
    _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    return firsts[places]


def _first_equal(columns: list[Array]) -> Array | None:
    """For each row, the first row that equals it. None if all differ, which a few columns mostly show."""
    n_rows = len(columns[0])
    rows, hashes = np.arange(n_rows), np.zeros(n_rows, dtype=np.uint64)
    for count, values in enumerate(columns, 1):
        hashes = (hashes ^ _bits(values if len(rows) == n_rows else values[rows])) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
        if count in (2, 8, 32, len(columns)):
            ordered = np.sort(hashes)
            repeated = ordered[1:][ordered[1:] == ordered[:-1]]
            if not len(repeated):
                return None
            if len(repeated) < len(rows) / 4:
                kept = np.isin(hashes, repeated)
                rows, hashes = rows[kept], hashes[kept]
    first = np.arange(n_rows)
    first[rows] = rows[first_rows(hashes)]
    return first


def _sharing(codes: Array) -> Array:
    """How many rows have each row's code."""
    if codes.max() > 8 * len(codes):
        codes = np.unique(codes, return_inverse=True)[1]
    counts: Array = np.bincount(codes)[codes]
    return counts


def _probabilities(columns: list[Array]) -> Array:
    """For each of some distinct rows, a generous estimate of the chance that a new row equals it.

    It is a product over columns. Each cell takes its highest frequency given any one earlier column, among the
    other rows, so that a column which follows from another does not make a repeat look unlikely.
    """
    coded = sorted((np.unique(_bits(values), return_inverse=True)[1] for values in columns), key=lambda c: -c.max())
    coded, n_rows = coded[:_MOST_COLUMNS], len(columns[0])
    counts, chance = [_sharing(codes) for codes in coded], np.ones(n_rows)
    reach = max(1, int(_PAIR_VALUES / (n_rows * len(coded))))
    for at, codes in enumerate(coded):
        share = counts[at] / n_rows
        for given in range(max(0, at - reach), at):
            alike = _sharing(coded[given] * (codes.max() + 1) + codes)
            follows = coded[given].max() < n_rows / 2 and (alike == counts[given]).all()
            share = np.maximum(share, 1 if follows else (alike - 1) / counts[given])
        chance *= share
        if chance.max() * n_rows**3 < 1:  # No repeat is chance, whatever the other columns hold.
            break
    return chance


def find_copies(data: Dataset, time: str | None = None, more: Dataset | None = None) -> Array | None:
    """Copies agree in the target, and in all inputs but the time. more: rows that follow those of `data`."""
    return copies_among(_columns([data] if more is None else [data, more], time))


def copies_among(columns: list[Array]) -> Array | None:
    """For each row, the first row of which it is a copy, or else itself. None if there are no copies.

    Distinct rows are ranked by their chance of a repeat, and the least likely count for as long as they repeat
    far more often than that, as in Benjamini and Hochberg's procedure. So does an unlikely row that comes many times.
    """
    if (first := _first_equal(columns)) is None:
        return None
    from scipy.special import gammainc

    sizes, rows = np.bincount(first, minlength=len(first)), np.arange(len(first))
    distinct = np.flatnonzero(sizes)
    if len(distinct) < _FEWEST_DISTINCT:
        return None
    rate = len(first) * _probabilities([values[distinct] for values in columns])  # Of repeats, by chance.
    chance = -np.expm1(-rate)
    order = np.argsort(chance, kind="stable")
    ends = np.searchsorted(chance[order], chance[order], "right") - 1  # Rows of equal chance are judged together.
    expected, seen = np.cumsum(chance[order])[ends], np.cumsum(sizes[distinct[order]] > 1)[ends]
    unexplained = (seen > 0) & (expected <= _BY_CHANCE * seen) & (gammainc(seen.clip(1), expected) < _SIGNIFICANCE)
    copied = np.zeros(len(first), dtype=bool)
    many = (sizes[distinct] > 2) & (chance < _BY_CHANCE)
    copied[distinct[many]] = gammainc(sizes[distinct[many]] - 1, rate[many]) * len(distinct) < _SIGNIFICANCE
    copied[distinct[order[: np.flatnonzero(unexplained).max(initial=-1) + 1]]] = True
    return np.where(copied[first], first, rows) if copied.any() else None


def count_copies(copies: Array) -> int:
    return int((copies != np.arange(len(copies))).sum())


def connect(first: Array, second: Array) -> Array:
    """The finest grouping that keeps the groups of both whole, as each row's first row in its group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_rows = len(first)
    links = np.tile(np.arange(n_rows), 2), np.concatenate([first_rows(first), first_rows(second)])
    graph = coo_array((np.ones(2 * n_rows), links), shape=(n_rows, n_rows))
    return first_rows(connected_components(graph, directed=False)[1])
