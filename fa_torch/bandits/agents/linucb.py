"""A ridge regression for each arm, updated one round at a time: the model of LinUCB and linear Thompson sampling.

With φ the terms of a context and r̄ the mean of all rewards, arm a's weights minimise
    Σ (r - r̄ - w·φ)² + w'Λw    over the rounds in which it was played,
where w'Λw is l2 times the squared norm that w has in standardised coordinates. The sums Σφφ' and Σφr
never depend on the scale. Only Λ does, and (Σφφ' + Λ)⁻¹ is solved afresh whenever Λ changes.

model: the tuple that `LinearAgent` lays out.
"""

from typing import Any, Final

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents import scaling
from fa_torch.bandits.agents.calls import brief
from fa_torch.bandits.agents.exploration import (
    FORGETTING,
    MEAN,
    OWN,
    PROBABILITY,
    WIDTH,
    choose,
    clip_reward,
    reward_std,
)
from fa_torch.bandits.agents.scaling import CENTRE, SQUARES, SUM, VARIANCE
from fa_torch.compiled.jit import kernel, part
from fa_torch.compiled.simd import dot, multiply

# The entries of a member's tally. Rewards are measured from the first one.
COUNT: Final = 0
DUE: Final = 1  # The count at which to solve afresh.
FIRST: Final = 2
REWARDS: Final = 3
REWARD_SQUARES: Final = 4
EPOCH: Final = 5  # The clock of a round with weight 1.

_HEAVIEST = 1.2  # With forgetting, later rounds weigh more, until all sums are shrunk by this much at once.


@part
def _product(a: Array, b: Array, c: Array, rows: int, depth: int, width: int, add: bool) -> None:
    multiply(a, depth, 1, b, c, rows, depth, width, add)


@part
def _expand(x: Array, origin: Array, adopt: bool, factors: Array, work: Array) -> bool:
    """Write the terms of a context to work[0]. Returns whether most of them are zero."""
    inputs, used = work[1], 0
    scaling.shift(x, origin, adopt, inputs)
    inputs[len(origin)] = 1.0
    for t in range(len(factors)):
        term = inputs[factors[t, 0]]
        for power in range(1, factors.shape[1]):
            term *= inputs[factors[t, power]]
        work[0, t] = term
        used += term != 0
    return 3 * used < len(factors)


@part
def _times(matrix: Array, terms: Array, size: int, sparse: bool, out: Array) -> None:
    """out = matrix φ, for a symmetric matrix."""
    _product(terms, matrix, out, 1, 1 if sparse else size, size, False)
    for t in range(1, size if sparse else 0):
        if terms[t] != 0:
            _product(terms[t:], matrix[t * size :], out, 1, 1, size, True)


@part
def _add_outer(matrix: Array, vector: Array, gain: float, size: int, spare: Array) -> None:
    for t in range(size):
        spare[t] = gain * vector[t]
    _product(spare, vector, matrix, size, 1, size, True)


@part
def _invert(matrix: Array, variance: Array, work: Array) -> None:
    """Invert in place by the sweep operator (Goodnight 1979). Terms that never varied get rows of zeros."""
    size, row = len(variance), work[1]
    for k in range(size):
        pivot = matrix[k * size + k]
        gain = 1 / pivot if variance[k] > 0 and pivot > 0 else 0.0
        for t in range(size):
            row[t] = matrix[k * size + t]
        _add_outer(matrix, row, -gain, size, work[2])
        for t in range(size):
            matrix[k * size + t] = matrix[t * size + k] = gain * row[t]
        matrix[k * size + k] = -gain
    for at in range(len(matrix)):
        matrix[at] = -matrix[at]


@part
def _solve(model: Any, m: int) -> None:
    """Take the present scale, and invert Σφφ' + Λ for every arm."""
    _, scaled, hyper, _, moments, tally, gram, inverse, _, work, _, _ = model
    size, l2 = len(scaled), hyper[m, OWN]
    tally[m, DUE] = scaling.settle(moments[m], scaled, tally[m, COUNT])
    moments[m, CENTRE, 0] = 1.0  # The standardised intercept is w·centre.
    for arm in range(gram.shape[1]):
        matrix, sums = inverse[m, arm], gram[m, arm]
        for at in range(len(matrix)):
            matrix[at] = sums[at]
        _add_outer(matrix, moments[m, CENTRE], l2, size, work[m, 2])
        for t in range(1, size):
            matrix[t * size + t] += l2 * moments[m, VARIANCE, t]
        _invert(matrix, moments[m, VARIANCE], work[m])


@part
def _shrink(values: Array, factor: float) -> None:
    for at in range(len(values)):
        values[at] = values[at] * factor if abs(values[at]) > 1e-200 else 0.0  # Never a slow denormal number.


@part
def _forget(model: Any, m: int, factor: float) -> None:
    _, _, _, _, moments, tally, gram, _, targets, _, _, _ = model
    for arm in range(gram.shape[1]):
        _shrink(gram[m, arm], factor)
        _shrink(targets[m, arm], factor)
    _shrink(moments[m, SUM], factor)
    _shrink(moments[m, SQUARES], factor)
    _shrink(tally[m, REWARDS : REWARD_SQUARES + 1], factor)


@part
def _decide(model: Any, m: int, samples: int, x: Array, offered: Array) -> int:
    """mean = r̄ + w·φ, and width = σ √(φ'(Σφφ' + Λ)⁻¹φ), where σ is the spread of all rewards."""
    factors, _, hyper, origin, moments, tally, gram, inverse, targets, work, arm_scores, streams = model
    size, terms, total = len(factors), work[m, 0], moments[m, SUM, 0]
    sparse = _expand(x, origin[m], False, factors, work[m])
    average = tally[m, REWARDS] / total if total > 0 else 0.0
    unit = reward_std(total, tally[m, REWARDS], tally[m, REWARD_SQUARES])
    for arm in offered:  # All products first, so that the processor overlaps them.
        if sparse:
            _times(inverse[m, arm], terms, size, sparse, work[m, 3 + arm])
        else:
            multiply(terms, 0, 1, inverse[m, arm], work[m, 3 + arm], 1, size, size, False)
    for arm in offered:
        solved = work[m, 3 + arm]
        fitted = dot(solved, targets[m, arm], size) - average * dot(solved, gram[m, arm], size)  # Row 0 is Σφ.
        arm_scores[m, MEAN, arm] = tally[m, FIRST] + (average + fitted)
        arm_scores[m, WIDTH, arm] = unit * np.sqrt(max(dot(solved, terms, size), 0.0))
    return choose(samples, hyper[m], 0.0, arm_scores[m], offered, streams, m)


@part
def _learn(model: Any, m: int, x: Array, arm: int, reward: float, replaced: float, clock: int) -> None:
    """Add a round, or if `replaced` is not NaN, exchange that reward of an earlier round for this one."""
    factors, _, hyper, origin, moments, tally, gram, inverse, targets, work, _, _ = model
    size, terms, solved, fresh = len(factors), work[m, 0], work[m, 1], np.isnan(replaced)
    weight, stale = 1.0, False
    if hyper[m, FORGETTING] < 1:
        weight = hyper[m, FORGETTING] ** (tally[m, EPOCH] - clock)
        if weight > _HEAVIEST:
            _forget(model, m, 1 / weight)
            weight, stale, tally[m, EPOCH] = 1.0, True, clock
    clipped = clip_reward(hyper[m], reward)
    if tally[m, COUNT] == 0:
        tally[m, FIRST] = clipped
    new, old = reward - tally[m, FIRST], 0.0 if fresh else replaced - tally[m, FIRST]
    tally[m, REWARDS] += weight * (clipped - tally[m, FIRST] - old)
    tally[m, REWARD_SQUARES] += weight * ((clipped - tally[m, FIRST]) ** 2 - old**2)
    sparse = _expand(x, origin[m], fresh, factors, work[m])
    for t in range(size):
        targets[m, arm, t] += weight * (new - old) * terms[t]
    if fresh:
        _add_outer(gram[m, arm], terms, weight, size, work[m, 2])
        tally[m, COUNT] += 1
        stale |= scaling.observe(moments[m], terms, weight) or tally[m, COUNT] >= tally[m, DUE]
    if stale:
        _solve(model, m)
    elif fresh:  # Sherman and Morrison.
        _times(inverse[m, arm], terms, size, sparse, solved)
        _add_outer(inverse[m, arm], solved, -weight / (1 + weight * dot(solved, terms, size)), size, work[m, 2])


@kernel
def solve(model: Any) -> None:
    for m in range(len(model[-1])):
        _solve(model, m)


@brief
def decide(model: Any, m: int, samples: int, x: Array, offered: Array) -> tuple[int, float]:
    place = _decide(model, m, samples, x, offered)
    return place, model[-2][m, PROBABILITY, place]


@brief
def learn(model: Any, m: int, x: Array, arm: int, reward: float, replaced: float, clock: int) -> None:
    _learn(model, m, x, arm, reward, replaced, clock)


@kernel
def play(model: Any, samples: int, first: int, x: Array, rewards: Array, clock: int, every: Array, arms: Array) -> None:
    for i in range(len(x)):
        for t in range(x.shape[1]):
            arm = arms[i, t] = _decide(model, first + i, samples, x[i, t], every)
            _learn(model, first + i, x[i, t], arm, rewards[i, t, arm], np.nan, clock + t)
