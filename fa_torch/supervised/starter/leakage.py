"""Find target leakage: columns that determine the target, and so are unlikely to be known in advance."""

from collections.abc import Sequence

import numpy as np

from fa_torch.arrays import Array
from fa_torch.supervised.starter.anova import anova, one_row_each, standard_scores
from fa_torch.supervised.starter.columns import Column

_SURPRISAL = 14.0  # In nats: a column counts if chance would do as well about once in a million tables.
_SMALL_TABLE = 300
_BY_RANGE = "its values separate the classes without error"


def correlation(x: Array, y: Array) -> float:
    """Its size, over the rows that have both."""
    both = ~np.isnan(x) & ~np.isnan(y)
    if both.sum() < 10 or np.ptp(x[both]) == 0 or np.ptp(y[both]) == 0:
        return 0.0
    return float(abs(np.corrcoef(*(values[both] / np.abs(values[both]).max() for values in (x, y)))[0, 1]))


def determines(codes: Array, other: Array) -> bool:
    """Whether rows with one code always have one value of the other."""
    values = np.empty(codes.max() + 2, dtype=other.dtype)
    values[codes] = other
    return bool((values[codes] == other).all())


def restates(column: Column, target: Column, n_inputs: int) -> bool:
    """Whether a column is a target of numbers, in other units or other words."""
    both = ~np.isnan(target.values) & (~np.isnan(column.values) | (column.kind == "category"))
    n_x, n_y = (len(np.unique(own.codes[both])) for own in (column, target))
    if min(n_x, n_y) < 2 or both.sum() < 10:
        return False
    if n_x <= min(2 * n_y, both.sum() / 5) and determines(column.codes[both], target.codes[both]):
        return True
    if column.kind == "category":
        return False
    x, y = column.values[both], target.values[both]
    logs = [(np.log(a), b) for a, b in ((x, y), (y, x)) if a.min() > 0]
    if correlation(x, y) > 1 - 1e-5 or any(correlation(*pair) > 1 - 1e-6 for pair in logs):
        return True
    # Beside few others, a column in the target's order may be a smooth curve's input.
    return n_inputs > 2 and correlation(column.take(both).ranks, target.take(both).ranks) > 1 - 1e-9


def _surprisal(labels: Array, free: int) -> float:
    """Minus the log of the chance that these labels fall in a given order, when `free` of them may be anything."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-(len(labels) - free) * shares @ np.log(shares))


def _separates(column: Column, labels: Array, units: Array) -> str | None:
    """How the column tells the classes apart without error, if it does."""
    codes, present = column.codes, column.codes >= 0
    n_classes = len(np.unique(labels))

    def beyond_chance(sides: Array, free: int, rows: Array | slice = slice(None), tries: int = 1) -> bool:
        return bool(_surprisal(sides[rows][one_row_each(units[rows], sides[rows])], free) > _SURPRISAL + np.log(tries))

    def divides_classes(flags: Array) -> bool:
        return determines(labels, flags) and beyond_chance(flags.astype(np.int64), 1)

    if divides_classes(~present):
        return "whether it is missing gives the class away"
    if not present.any():
        return None
    n_levels = column.n_distinct + (not present.all())
    if n_levels <= max(n_classes, len(codes) / 5) and determines(codes, labels):
        in_order = np.count_nonzero(np.diff(labels[present][np.argsort(codes[present])])) < n_classes
        is_range = column.kind != "category" and in_order and n_levels > 2 * n_classes
        if not is_range and beyond_chance(labels, n_levels):
            return "each of its values occurs in only one class"
    # Among many classes, a valid flag may mark one of them, as milk does mammals. That is rare in a large table.
    usual = codes[present] == column.sizes.argmax()
    is_amount = column.kind != "category" and column.n_distinct >= 10
    if (is_amount or n_classes == 2 or min(usual.sum(), (~usual).sum()) >= 50) and present.mean() > 0.5:
        flags = np.zeros(len(codes), dtype=np.int64)
        flags[present] = usual
        if determines(labels[present], usual) and beyond_chance(flags, 1, present):
            return "one of its values gives the class away"
    if column.kind == "category" or present.mean() < 0.5 or not determines(codes[present], labels[present]):
        return None
    changes = np.count_nonzero(np.diff(labels[present][np.argsort(codes[present])]))
    # One class may lie on both sides, as abnormal readings do. The range between could then start at any row.
    tries = len(labels) if changes == n_classes else 1
    return (
        _BY_RANGE
        if changes in (n_classes - 1, n_classes) and beyond_chance(labels, n_classes, present, tries)
        else None
    )


def find_leaks(columns: Sequence[Column], target: Column, units: Array) -> tuple[dict[str, str], list[str]]:
    """The columns that leak the class, each with how, and those that separate the classes but seem valid.

    Ranges of a measurement may be valid: where all of several inputs separate the classes, and in a small table
    where several do and another nearly does. units: equal for dependent rows.
    """
    found = {column.name: how for column in columns if (how := _separates(column, target.codes, units))}
    by_range = [column for column in columns if found.get(column.name) == _BY_RANGE]
    valid = by_range if len(by_range) == len(columns) > 1 else []
    if len(by_range) > 1 and not valid and len(target.values) < _SMALL_TABLE:
        others = [column for column in columns if column.kind == "number" and column.name not in found]
        easy = bool(others) and anova(target.codes, standard_scores(others)).shared.max() > 0.5
        valid = by_range if easy else []
    names = [column.name for column in valid]
    return {name: how for name, how in found.items() if name not in names}, names
