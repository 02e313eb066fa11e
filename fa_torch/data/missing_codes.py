"""Find numbers such as -200 or 9999 that stand for a missing value."""

import re
from collections.abc import Mapping

import numpy as np

from fa_torch.arrays import Array

_SAMPLE = 20_000
_MOST_CODES = 4  # At one end of one column.
_CUSTOMARY = re.compile(r"9{2,}[0-9]?(\.9+)?|9{2,}0+|8{2,}|7{2,}|255")  # 99, 9998, 999.9, 999000, 888.


def _text(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e15 else repr(float(value))


def _is_code(value: float, rest: Array) -> bool:
    """rest: the column's other values, sorted. Zero is never a code, nor is a cap at the end of a long tail."""
    distinct = rest[np.diff(rest, prepend=-np.inf) > 0]
    if value == 0 or len(distinct) < 2:
        return False
    gap, extent = max(rest[0] - value, value - rest[-1]), rest[-1] - rest[0]
    customary = _CUSTOMARY.fullmatch(_text(abs(value))) is not None
    if value < 0 <= rest[0] and value % 1 == 0 and len(distinct) >= 10:  # The only value below zero.
        return bool(customary or gap > max(5 * np.median(np.diff(distinct)), 0.05 * rest.std()))
    if value > 0 and (distinct % 10 >= 9).all():  # Prices such as 19, 49 and 999.
        return False
    if customary or (value <= -9 and value % 1 == 0):
        short_tailed = extent < 8 * rest.std() and len(distinct) >= 10
        return bool(gap > 3 * extent or (short_tailed and gap > min(extent, 3 * rest.std())))
    return bool(len(distinct) >= 20 and gap > 10 * max(extent, abs(rest[0]), abs(rest[-1])))


def _codes_in(values: Array) -> list[float]:
    rest, codes = values[~np.isnan(values)], list[float]()
    fewest = max(3, len(rest) // 1000)
    if len(rest) < 3 * fewest or all(np.count_nonzero(rest == end) < fewest for end in (rest.min(), rest.max())):
        return []
    rest.sort()
    distinct, counts = np.unique(rest, return_counts=True)
    # Several codes, such as -999, -998 and 9999, hide one another, so the ends are tried together.
    n_low, n_high = (int(np.cumprod(end[:_MOST_CODES] >= fewest).sum()) for end in (counts, counts[::-1]))
    for low in range(n_low + 1):
        for high in range(n_high + 1):
            if len(codes) < low + high < len(distinct) - 1:
                ends = [*distinct[:low], *distinct[len(distinct) - high :]]
                others = rest[counts[:low].sum() : counts[: len(counts) - high].sum()]
                if all(_is_code(value, others) for value in ends):
                    codes = ends
    return codes


def find_missing_codes(columns: Mapping[str, Array]) -> dict[str, list[str]]:
    """Each value that is frequent and far outside the rest of its column, with the columns in which it is so."""
    found: dict[str, list[str]] = {}
    sample = None
    for name, values in columns.items():
        if len(values) > _SAMPLE:
            sample = np.sort(np.random.default_rng(0).integers(len(values), size=_SAMPLE)) if sample is None else sample
            values = values[sample]
        with np.errstate(all="ignore"):
            for code in _codes_in(values):
                found.setdefault(_text(code), []).append(name)
    return found
