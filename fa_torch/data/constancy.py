"""The one rule for whether values vary, or differ only by rounding."""

from typing import Any

import numpy as np

from fa_torch.arrays import Array

_FLOAT64, _FLOAT32 = 2.0**-52, 2.0**-23
_STORED_STEPS = 5  # The rounding of a stored sum, in multiples of its type's epsilon.
_ARITHMETIC = 1e-13  # The relative rounding of our own products and factorisations.


def is_constant(spread: Any, mean: Any, shift: Any = 0.0, epsilon: float = _FLOAT64) -> Any:
    """Whether rounding explains a standard deviation. Takes numbers, arrays or tensors.

    mean: of the values after `shift` was taken from them. Shifting by one of the values first keeps a real
    variation on a large offset, such as a timestamp's, from being lost in the arithmetic.
    """
    return spread <= _STORED_STEPS * epsilon * abs(mean + shift) + _ARITHMETIC * abs(mean)


def _epsilon(values: Array) -> float:
    """Of the type that distinct, sorted values were computed in, which a file or a cast no longer names.

    Round numbers such as 10000001 or 1000000.1 fit a float32 by chance, so only fine steps are evidence.
    """
    step = np.diff(values).min()
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    cast = step < 0.1 and (single == values).all()
    printed = step < 2e-4 and (single.astype(str).astype(np.float64) == values).all()
    return _FLOAT32 if cast or printed else _FLOAT64


def rounded_constants(numbers: Array, low: Array, high: Array) -> dict[int, float]:
    """The columns of (N, D) numbers that vary by rounding alone, each with its commonest value."""
    found = {}
    for place in np.flatnonzero((low < high) & (high / 2 - low / 2 < 1e-5 * np.abs(high))).tolist():
        column = numbers[:, place]
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if len(values) > 200:  # Rounding reaches only a few neighbours.
            continue
        usual = values[counts.argmax()]
        deviations = np.repeat(values - usual, counts) / usual
        if is_constant(deviations.std(), deviations.mean(), 1.0, _epsilon(values)):
            found[place] = float(usual)
    return found
