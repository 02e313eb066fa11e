"""The kernels of LinUCB and linear Thompson sampling: a ridge regression for each arm, updated one round at a time.

With φ the terms of a context and r̄ the mean of all rewards, arm a's weights minimise
    Σ (r - r̄ - w·φ)² + w'Λw    over the rounds in which it was played,
where w'Λw is l2 times the squared norm that w has in standardised coordinates. The sums Σφφ' and Σφr
never depend on the scale. Only Λ does, and (Σφφ' + Λ)⁻¹ is solved afresh whenever Λ changes.

`_update` is the LinUCB update, and `_choose_arm` computes the upper confidence bounds. There are T terms.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents import scaling
from fa_torch.bandits.agents.base import ONLY_MEMBER
from fa_torch.bandits.agents.exploration import MEAN, PROBABILITY, WIDTH, choose, clip_reward, reward_std
from fa_torch.bandits.agents.scaling import CENTRE, SQUARES, SUM, VARIANCE
from fa_torch.jit.decorators import jit_holding_gil, jit_inline, jit_internal, jit_kernel
from fa_torch.jit.simd import dot, multiply

# rescale_at: the count at which to take a new scale. reward_origin: the first reward, from which all sums measure.
# weight_origin: with forgetting, the clock of a round with weight 1.
STATISTICS = ("count", "rescale_at", "reward_origin", "reward_sum", "reward_squares", "weight_origin")
SCRATCH_ROWS = _TERMS, _VECTOR, _SPARE = range(3)  # One more row follows for each arm.
_MAX_WEIGHT = 1.2  # With forgetting, later rounds weigh more, until all sums are shrunk by this much at once.


class RidgeState(NamedTuple):
    factors: Array  # (T, degree): the inputs whose product each term is.
    scaled: Array  # (T,) whether a term is standardised.
    origin: Array  # (M, D), and
    moments: Array  # (M, 5, T), as `scaling` takes them.
    statistics: Array  # (M,) records of STATISTICS.
    gram: Array  # (M, A, T²): Σφφ'. Its first row is Σφ.
    inverse: Array  # (M, A, T²): (Σφφ' + Λ)⁻¹.
    targets: Array  # (M, A, T): Σφr.
    scratch: Array
    hyper: Array  # This and the rest are the `BanditAgent`'s.
    arm_scores: Array
    streams: Array


@jit_internal
def _update(state: RidgeState, m: int, x: Array, arm: int, reward: float, clock: int) -> None:
    """A ← A + φφ' and b ← b + φr for the played arm, with A⁻¹ kept current by the Sherman-Morrison formula."""
    statistics, scratch, size = state.statistics[m], state.scratch[m], len(state.factors)
    terms, solved, inverse = scratch[_TERMS], scratch[_VECTOR], state.inverse[m, arm]
    weight, stale = _round_weight(state, m, clock)
    if statistics.count == 0:
        statistics.reward_origin = clip_reward(state.hyper[m], reward)
    statistics.count += 1
    sparse = _expand(x, state.origin[m], True, state.factors, scratch)
    _add_outer(state.gram[m, arm], terms, weight, size, scratch[_SPARE])
    _add_reward(state, m, arm, weight, reward, statistics.reward_origin)
    if scaling.observe(state.moments[m], terms, weight) or stale or statistics.count >= statistics.rescale_at:
        _solve(state, m)
    else:
        _times(inverse, terms, size, sparse, solved)
        _add_outer(inverse, solved, -weight / (1 + weight * dot(solved, terms, size)), size, scratch[_SPARE])


@jit_internal
def _choose_arm(state: RidgeState, m: int, x: Array, offered: Array) -> int:
    """mean = r̄ + w·φ, and width = σ √(φ'A⁻¹φ), where σ is the standard deviation of all rewards."""
    statistics, scratch, scores = state.statistics[m], state.scratch[m], state.arm_scores[m]
    size, terms, total = len(state.factors), scratch[_TERMS], state.moments[m, SUM, 0]
    sparse = _expand(x, state.origin[m], False, state.factors, scratch)
    average = statistics.reward_sum / total if total > 0 else 0.0
    sigma = reward_std(total, statistics.reward_sum, statistics.reward_squares)
    for arm in offered:  # All products first, so that the processor overlaps them.
        if sparse:
            _times(state.inverse[m, arm], terms, size, sparse, scratch[_SPARE + 1 + arm])
        else:
            multiply(terms, 0, 1, state.inverse[m, arm], scratch[_SPARE + 1 + arm], 1, size, size, False)
    for arm in offered:
        solved = scratch[_SPARE + 1 + arm]
        fitted = dot(solved, state.targets[m, arm], size) - average * dot(solved, state.gram[m, arm], size)
        scores[MEAN, arm] = statistics.reward_origin + (average + fitted)
        scores[WIDTH, arm] = sigma * np.sqrt(max(dot(solved, terms, size), 0.0))
    return choose(state.hyper[m], 0.0, scores, offered, state.streams, m)


@jit_inline
def _add_reward(state: RidgeState, m: int, arm: int, weight: float, reward: float, replaced: float) -> None:
    """Exchange one reward for another in the sums, with the terms in scratch. The origin means no reward."""
    statistics = state.statistics[m]
    origin = statistics.reward_origin
    new, old, clipped = reward - origin, replaced - origin, clip_reward(state.hyper[m], reward) - origin
    statistics.reward_sum += weight * (clipped - old)
    statistics.reward_squares += weight * (clipped**2 - old**2)
    for t in range(len(state.factors)):
        state.targets[m, arm, t] += weight * (new - old) * state.scratch[m, _TERMS, t]


@jit_inline
def _round_weight(state: RidgeState, m: int, clock: int) -> tuple[float, bool]:
    """A round's weight, and whether all sums were shrunk first, which leaves the inverses stale."""
    statistics, forgetting = state.statistics[m], state.hyper[m].forgetting
    weight = forgetting ** (statistics.weight_origin - clock) if forgetting < 1 else 1.0
    if weight <= _MAX_WEIGHT:
        return weight, False
    for arm in range(state.gram.shape[1]):
        _shrink(state.gram[m, arm], 1 / weight)
        _shrink(state.targets[m, arm], 1 / weight)
    _shrink(state.moments[m, SUM], 1 / weight)
    _shrink(state.moments[m, SQUARES], 1 / weight)
    statistics.reward_sum /= weight
    statistics.reward_squares /= weight
    statistics.weight_origin = clock
    return 1.0, True


@jit_internal
def _shrink(values: Array, factor: float) -> None:
    for at in range(len(values)):
        values[at] = values[at] * factor if abs(values[at]) > 1e-200 else 0.0  # Never a slow denormal number.


@jit_internal
def _solve(state: RidgeState, m: int) -> None:
    """Take the present scale, and invert Σφφ' + Λ for every arm."""
    statistics, moments, size, l2 = state.statistics[m], state.moments[m], len(state.factors), state.hyper[m].l2
    statistics.rescale_at = scaling.rescale(moments, state.scaled, statistics.count)
    moments[CENTRE, 0] = 1.0  # The standardised intercept is w·centre.
    for arm in range(state.gram.shape[1]):
        matrix, gram = state.inverse[m, arm], state.gram[m, arm]
        for at in range(len(matrix)):
            matrix[at] = gram[at]
        _add_outer(matrix, moments[CENTRE], l2, size, state.scratch[m, _SPARE])
        for t in range(1, size):
            matrix[t * size + t] += l2 * moments[VARIANCE, t]
        _invert(matrix, moments[VARIANCE], state.scratch[m])


@jit_internal
def _invert(matrix: Array, variance: Array, scratch: Array) -> None:
    """Invert in place by the sweep operator (Goodnight 1979). Terms that never varied get rows of zeros."""
    size, row = len(variance), scratch[_VECTOR]
    for k in range(size):
        pivot = matrix[k * size + k]
        gain = 1 / pivot if variance[k] > 0 and pivot > 0 else 0.0
        for t in range(size):
            row[t] = matrix[k * size + t]
        _add_outer(matrix, row, -gain, size, scratch[_SPARE])
        for t in range(size):
            matrix[k * size + t] = matrix[t * size + k] = gain * row[t]
        matrix[k * size + k] = -gain
    for at in range(len(matrix)):
        matrix[at] = -matrix[at]


@jit_internal
def _expand(x: Array, origin: Array, set_origin: bool, factors: Array, scratch: Array) -> bool:
    """Write the terms of a context to scratch. Returns whether most of them are zero."""
    inputs, nonzero = scratch[_VECTOR], 0
    scaling.shift(x, origin, set_origin, inputs)
    inputs[len(origin)] = 1.0
    for t in range(len(factors)):
        term = inputs[factors[t, 0]]
        for power in range(1, factors.shape[1]):
            term *= inputs[factors[t, power]]
        scratch[_TERMS, t] = term
        nonzero += term != 0
    return 3 * nonzero < len(factors)


@jit_internal
def _product(a: Array, b: Array, c: Array, rows: int, depth: int, width: int, add: bool) -> None:
    multiply(a, depth, 1, b, c, rows, depth, width, add)


@jit_internal
def _times(matrix: Array, terms: Array, size: int, sparse: bool, out: Array) -> None:
    """out = matrix φ, for a symmetric matrix."""
    _product(terms, matrix, out, 1, 1 if sparse else size, size, False)
    for t in range(1, size if sparse else 0):
        if terms[t] != 0:
            _product(terms[t:], matrix[t * size :], out, 1, 1, size, True)


@jit_internal
def _add_outer(matrix: Array, vector: Array, gain: float, size: int, spare: Array) -> None:
    for t in range(size):
        spare[t] = gain * vector[t]
    _product(spare, vector, matrix, size, 1, size, True)


@jit_kernel
def solve(state: RidgeState) -> None:
    for m in range(len(state.streams)):
        _solve(state, m)


@jit_holding_gil
def decide(state: RidgeState, x: Array, offered: Array) -> tuple[int, float]:
    place = _choose_arm(state, ONLY_MEMBER, x, offered)
    return place, state.arm_scores[0, PROBABILITY, place]


@jit_holding_gil
def learn(state: RidgeState, x: Array, arm: int, reward: float, clock: int) -> None:
    _update(state, ONLY_MEMBER, x, arm, reward, clock)


@jit_holding_gil
def correct(state: RidgeState, x: Array, arm: int, old: float, new: float, clock: int) -> None:
    weight, stale = _round_weight(state, ONLY_MEMBER, clock)
    _expand(x, state.origin[0], False, state.factors, state.scratch[0])
    _add_reward(state, ONLY_MEMBER, arm, weight, new, old)
    if stale:
        _solve(state, ONLY_MEMBER)


@jit_kernel
def play(state: RidgeState, first: int, x: Array, rewards: Array, clock: int, offered: Array, arms: Array) -> None:
    for i in range(len(x)):
        for t in range(x.shape[1]):
            arm = arms[i, t] = _choose_arm(state, first + i, x[i, t], offered)
            _update(state, first + i, x[i, t], arm, rewards[i, t, arm], clock + t)
