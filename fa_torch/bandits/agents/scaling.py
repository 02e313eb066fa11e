"""Standardise a stream of contexts by their running moments.

An agent stores what it learns in unscaled coordinates, or converts it exactly, so the scale may change at
any time. It stays fixed until the count of contexts has doubled, or until a variance has grown.
"""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.constancy import FLOAT64, is_constant
from fa_torch.jit.decorators import jit_inline, jit_internal

# The rows of a member's (5, T) moments. Term 0 is the constant 1, so its sum is the total weight.
# VARIANCE is 0 for a term that has never varied, which agents leave out. ALLOWANCE is the squared distance from
# the centre that may still arrive before the scale is stale.
SUM, SQUARES, CENTRE, VARIANCE, ALLOWANCE = range(5)

_MAX_GROWTH = 4.0  # The scale is stale once a variance may have grown by this many times itself.
_RESOLUTION = 1e-10  # A variance below this share of the mean square is lost in the subtraction that finds it.
_MAX_ROUNDS = 10_000
_is_rounding = jit_inline(is_constant)


@jit_internal
def shift(x: Array, origin: Array, set_origin: bool, out: Array) -> None:
    """out = x - origin, and 0 for a missing number. With `set_origin`, a number's first value becomes its origin.

    Sums of squares of numbers such as timestamps would otherwise lose their variance to rounding.
    """
    for j in range(len(origin)):
        if set_origin and np.isnan(origin[j]):
            origin[j] = x[j]
        moved = x[j] - origin[j]
        out[j] = 0.0 if np.isnan(moved) or _is_rounding(abs(moved), 0.0, origin[j], FLOAT64) else moved


@jit_internal
def observe(moments: Array, terms: Array, weight: float) -> bool:
    """Count one context. Returns whether it has made the scale stale."""
    stale = False
    for j in range(moments.shape[1]):
        moments[SUM, j] += weight * terms[j]
        moments[SQUARES, j] += weight * terms[j] ** 2
        moments[ALLOWANCE, j] -= weight * (terms[j] - moments[CENTRE, j]) ** 2
        stale |= moments[ALLOWANCE, j] < 0
    return stale


@jit_internal
def rescale(moments: Array, scaled: Array, count: float) -> float:
    """Fix the scale at the moments so far. Returns the count of contexts at which to do so again."""
    total = max(moments[SUM, 0], 1e-100)
    for j in range(moments.shape[1]):
        centre, variance, allowance = 0.0, 1.0, np.inf
        if scaled[j]:
            centre, square = moments[SUM, j] / total, moments[SQUARES, j] / total
            floor = _RESOLUTION * square + 1e-250
            variance = square - centre**2 if square - centre**2 > floor else 0.0
            allowance = _MAX_GROWTH * total * max(variance, floor)
        moments[CENTRE, j], moments[VARIANCE, j], moments[ALLOWANCE, j] = centre, variance, allowance
    return count + min(max(count, 1), _MAX_ROUNDS)
