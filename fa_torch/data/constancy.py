"""The one rule for whether values vary, or differ only by rounding."""

from typing import Any

import numpy as np

from fa_torch.arrays import Array

FLOAT64, _FLOAT32 = 2.0**-52, 2.0**-23
_STORED_STEPS = 5  # The rounding of a stored sum, in multiples of its type's epsilon.
_ARITHMETIC = 1e-13  # The relative rounding of our own products and factorisations.


def is_constant(spread: Any, mean: Any, shift: Any = 0.0, epsilon: float = FLOAT64) -> Any:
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
    return _FLOAT32 if cast or printed else FLOAT64


def _cancellation_step(values: Array) -> float:
    """The typical last binary digit of values that look like differences of larger numbers, or else 0.

    A sum of shares less 1 is 0 or a few times 2^-53, whereas a measurement in small units uses every digit.
    """
    fraction, exponent = np.frexp(values)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    step = float(np.median(np.ldexp((digits & -digits).astype(np.float64), exponent - 53)))
    return step if 1e-20 < step < 1e-9 else 0.0


def rounded_constants(numbers: Array, low: Array, high: Array) -> dict[int, float]:
    """The columns of (N, D) numbers that vary by rounding alone, each with its commonest value."""
    found = {}
    for place in np.flatnonzero((low < high) & (high / 2 - low / 2 < 1e-5 * np.abs(high) + 1e-8)).tolist():
        column = numbers[:, place][~np.isnan(numbers[:, place])]
        values, counts = np.unique(column, return_counts=True)
        if len(values) > 200:  # Rounding reaches only a few neighbours.
            continue
        usual, epsilon = float(values[counts.argmax()]), _epsilon(values)
        size = max(np.abs(values).max(), _cancellation_step(column[column != usual]) / epsilon)
        deviations = (column - usual) / size
        if is_constant(deviations.std(), deviations.mean(), 1.0, epsilon):
            found[place] = usual
    return found
