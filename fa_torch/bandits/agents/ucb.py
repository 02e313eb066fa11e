"""The kernels of UCB for a finite set of contexts: a count and a summed reward for each context and arm."""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents.base import ONLY_MEMBER
from fa_torch.bandits.agents.exploration import MEAN, PROBABILITY, WIDTH, choose, clip_reward
from fa_torch.jit.decorators import jit_holding_gil, jit_inline, jit_without_allocation
from fa_torch.jit.streams import bits_at

STATISTICS = ("clock", "n_contexts", "lowest_reward", "highest_reward")
_OVERFLOW_ROW = 1  # Shared by all contexts that arrive once the table is full. Row 0 stays empty, for a new context.


class UcbState(NamedTuple):
    rounds: int  # This and the next are 0 where they are not known in advance.
    n_contexts: int
    salts: Array  # (D,) to hash each input with.
    statistics: Array  # (M,) records of STATISTICS.
    hashes: Array  # (M, slots), and
    rows: Array  # (M, slots): an open-addressing table from a context's hash to its row.
    weight_origins: Array  # (M, R): with forgetting, the clock of a round with weight 1.
    counts: Array  # (M, R, A)
    sums: Array  # (M, R, A)
    hyper: Array  # This and the rest are the `BanditAgent`'s.
    arm_scores: Array
    streams: Array


@jit_inline
def _decay(forgetting: float, rounds: float) -> float:
    return float(forgetting**rounds) if forgetting < 1 else 1.0


@jit_inline
def _find_row(state: UcbState, m: int, x: Array, insert: bool) -> int:
    hashed, hashes, rows, statistics = np.uint64(1), state.hashes, state.rows, state.statistics[m]
    for j in range(len(state.salts)):
        if x[j] != 0 and not np.isnan(x[j]):  # So an input that is added later leaves the hash as it was.
            hashed += bits_at(state.salts[j], np.float64(x[j]).view(np.int64))  # type: ignore[arg-type]
    slot = np.int64(hashed % np.uint64(hashes.shape[1]))
    while rows[m, slot] > 0 and hashes[m, slot] != hashed:
        slot = (slot + 1) % hashes.shape[1]
    if rows[m, slot] == 0:
        if statistics.n_contexts + 2 == state.counts.shape[1]:
            return _OVERFLOW_ROW
        if insert:
            statistics.n_contexts += 1
            hashes[m, slot], rows[m, slot] = hashed, statistics.n_contexts + 1
    return int(rows[m, slot])


@jit_inline
def _choose_arm(state: UcbState, m: int, x: Array, offered: Array) -> int:
    """The width is Hoeffding's, times the range of rewards, with a union bound over rounds, arms and contexts."""
    row, statistics, hyper = _find_row(state, m, x, False), state.statistics[m], state.hyper[m]
    rounds = max(state.rounds, statistics.clock + (state.rounds == 0))
    n_contexts = max(state.n_contexts, statistics.n_contexts, 1)
    span = statistics.highest_reward - statistics.lowest_reward
    decay = _decay(hyper.forgetting, statistics.clock - state.weight_origins[m, row])
    log_term = np.log(2 * rounds * state.counts.shape[2] * n_contexts / hyper.delta)
    width = (span if span > 0 else 1.0) * np.sqrt(log_term / (2 * decay))  # For a count of 1.
    for arm in offered:
        count = state.counts[m, row, arm]
        state.arm_scores[m, MEAN, arm] = state.sums[m, row, arm] / count if count > 0 else 0.0
        state.arm_scores[m, WIDTH, arm] = width / np.sqrt(count)
    return choose(hyper, 0.0, state.arm_scores[m], offered, state.streams, m)


@jit_inline
def _observe(state: UcbState, m: int, row: int, reward: float, clock: int) -> float:
    """Widen the range of rewards, and forget up to this clock. Returns the round's weight."""
    statistics, forgetting = state.statistics[m], state.hyper[m].forgetting
    clipped = clip_reward(state.hyper[m], reward)
    if statistics.clock == 0:
        statistics.lowest_reward = statistics.highest_reward = clipped
    statistics.lowest_reward = min(statistics.lowest_reward, clipped)
    statistics.highest_reward = max(statistics.highest_reward, clipped)
    statistics.clock = max(statistics.clock, clock)
    if forgetting < 1 and clock > state.weight_origins[m, row]:
        decay = _decay(forgetting, clock - state.weight_origins[m, row])
        state.weight_origins[m, row] = clock
        for arm in range(state.counts.shape[2]):
            state.counts[m, row, arm] *= decay
            state.sums[m, row, arm] *= decay
    return _decay(forgetting, state.weight_origins[m, row] - clock)


@jit_inline
def _update(state: UcbState, m: int, x: Array, arm: int, reward: float, clock: int) -> None:
    row = _find_row(state, m, x, True)
    weight = _observe(state, m, row, reward, clock)
    state.counts[m, row, arm] += weight
    state.sums[m, row, arm] += weight * reward


@jit_holding_gil
def decide(state: UcbState, x: Array, offered: Array) -> tuple[int, float]:
    place = _choose_arm(state, ONLY_MEMBER, x, offered)
    return place, state.arm_scores[0, PROBABILITY, place]


@jit_holding_gil
def learn(state: UcbState, x: Array, arm: int, reward: float, clock: int) -> None:
    _update(state, ONLY_MEMBER, x, arm, reward, clock)


@jit_holding_gil
def correct(state: UcbState, x: Array, arm: int, old: float, new: float, clock: int) -> None:
    row = _find_row(state, ONLY_MEMBER, x, False)
    weight = _observe(state, ONLY_MEMBER, row, new, clock)
    if state.counts[0, row, arm] > 0:
        state.sums[0, row, arm] += weight * (new - old)


@jit_without_allocation
def play(state: UcbState, first: int, x: Array, rewards: Array, clock: int, offered: Array, arms: Array) -> None:
    for i in range(len(x)):
        for t in range(x.shape[1]):
            arm = arms[i, t] = _choose_arm(state, first + i, x[i, t], offered)
            _update(state, first + i, x[i, t], arm, rewards[i, t, arm], clock + t)
