"""The kernels of the neural agent: scaling, exploration and replay, and the loop that trains a member on a CPU.

An output is the logit of the expected reward, measured from the lowest remembered reward (0) to the highest (1).
Replay holds contexts and rewards unscaled, and each batch is scaled as it is drawn.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents import scaling
from fa_torch.bandits.agents.exploration import MEAN, WIDTH, Record, choose, clip_reward, reward_std
from fa_torch.jit.decorators import jit_internal, jit_kernel
from fa_torch.online.replay import draw, next_row
from fa_torch.training.engines.numba.members import CompiledNetworks, predict_member, train_member

# rescale_at: the count at which to take a new scale. reward_origin: the first reward, from which the sums measure.
STATISTICS = ("rescale_at", "lowest_reward", "highest_reward", "reward_origin", "reward_sum", "reward_squares")
OUTCOME = ("reward", "arm", "clock")


class NeuralState(NamedTuple):
    scaled: Array  # (D + 1,),
    origin: Array  # (M, D), and
    moments: Array  # (M, 5, D + 1), as `scaling` takes them.
    affine: Array  # (M, 2, D): the centre and the gain that the network's first layer expects.
    statistics: Array  # (M,) records of STATISTICS.
    plays: Array  # (M, A): each arm's rounds.
    has_widths: bool  # Whether the caller fills in the widths of NeuralUCB and NeuralTS.
    shifted: Array  # (M, D + 1) scratch: the constant 1, and then a context less its origin.
    inputs: Array  # (M, 1, D): the present context, as the network reads it,
    logits: Array  # and (M, A) the network's outputs.
    hyper: Array  # This and the rest are the `BanditAgent`'s.
    arm_scores: Array
    streams: Array


class ReplayArrays(NamedTuple):
    added: Array
    streams: Array
    contexts: Array  # (M, capacity, D)
    outcomes: Array  # (M, capacity) records of OUTCOME.
    rows: Array  # (M, B) of the batch,
    x: Array  # (M, B, D) its contexts,
    y: Array  # and (M, B, 2) its targets and arms.


class NetworkTraining(NamedTuple):
    networks: CompiledNetworks
    lr: Array  # (M, 1)
    input_rows: Array  # (M, 1, 1), and
    batch_rows: Array  # (M, 1, B): all rows, in order.


@jit_internal
def _standardise(shifted: Array, affine: Array, out: Array) -> None:
    bound, centre, gain = out.dtype.type(1e6), affine[0], affine[1]  # Bounded, so as never to overflow.
    for j in range(len(centre)):
        value = (out.dtype.type(shifted[j]) - centre[j]) * gain[j]
        out[j] = bound if value > bound else -bound if value < -bound else value


@jit_internal
def _set_input(state: NeuralState, m: int, x: Array) -> None:
    scaling.shift(x, state.origin[m], False, state.shifted[m, 1:])
    _standardise(state.shifted[m, 1:], state.affine[m], state.inputs[m, 0])


@jit_internal
def _choose_arm(state: NeuralState, m: int, count: int, offered: Array) -> int:
    """A width is σ/√(1 + n), or σ times the caller's. Inverse-gap weighting takes γ = gamma √(A t) / σ."""
    statistics, scores = state.statistics[m], state.arm_scores[m]
    sigma = reward_std(count, statistics.reward_sum, statistics.reward_squares)
    low, span = statistics.lowest_reward, statistics.highest_reward - statistics.lowest_reward
    for arm in offered:
        scores[MEAN, arm] = low + span / (1 + np.exp(-np.float64(state.logits[m, arm])))
        scores[WIDTH, arm] = sigma * (scores[WIDTH, arm] if state.has_widths else 1 / np.sqrt(1 + state.plays[m, arm]))
    gamma = state.hyper[m].gamma * np.sqrt(len(offered) * count) / sigma
    return choose(state.hyper[m], gamma, scores, offered, state.streams, m)


@jit_internal
def _count_reward(statistics: Record, reward: float, sign: float) -> None:
    statistics.lowest_reward = min(statistics.lowest_reward, reward)
    statistics.highest_reward = max(statistics.highest_reward, reward)
    statistics.reward_sum += sign * (reward - statistics.reward_origin)
    statistics.reward_squares += sign * (reward - statistics.reward_origin) ** 2


@jit_internal
def _add_round(state: NeuralState, replay: ReplayArrays, m: int, x: Array, arm: int, reward: float, clock: int) -> bool:
    """Returns whether the moments now hold a new scale."""
    row = next_row(replay.added, m, replay.contexts.shape[1])
    statistics, shifted = state.statistics[m], state.shifted[m]
    scaling.shift(x, state.origin[m], True, shifted[1:])
    for j in range(len(x)):
        replay.contexts[m, row, j] = shifted[j + 1]
    outcome, clipped = replay.outcomes[m, row], clip_reward(state.hyper[m], reward)
    outcome.reward, outcome.arm, outcome.clock = reward, arm, clock
    state.plays[m, arm] += 1
    if replay.added[m] == 1:
        statistics.lowest_reward = statistics.highest_reward = statistics.reward_origin = clipped
    _count_reward(statistics, clipped, 1.0)
    if scaling.observe(state.moments[m], shifted, 1.0) or replay.added[m] >= statistics.rescale_at:
        statistics.rescale_at = scaling.rescale(state.moments[m], state.scaled, np.float64(replay.added[m]))
        return True
    return False


@jit_internal
def _draw_batch(state: NeuralState, replay: ReplayArrays, m: int) -> None:
    rows, contexts, outcomes, x, y = replay.rows[m], replay.contexts[m], replay.outcomes[m], replay.x[m], replay.y[m]
    draw(replay.added, replay.streams, m, len(contexts), rows)
    low, high, affine = state.statistics[m].lowest_reward, state.statistics[m].highest_reward, state.affine[m]
    for i in range(len(rows)):
        y[i, 0] = min(max((outcomes[rows[i]].reward - low) / (high - low), 0.0), 1.0) if high > low else 0.5
        y[i, 1] = outcomes[rows[i]].arm
    for i in range(len(rows)):
        _standardise(contexts[rows[i]], affine, x[i])


@jit_kernel
def set_inputs(state: NeuralState, x: Array) -> None:
    for m in range(len(x)):
        _set_input(state, m, x[m])


@jit_kernel
def choose_arms(state: NeuralState, counts: Array, offered: Array, places: Array) -> None:
    for m in range(len(places)):
        places[m] = _choose_arm(state, m, counts[m], offered)


@jit_kernel
def add_rounds(
    state: NeuralState, replay: ReplayArrays, x: Array, arms: Array, rewards: Array, clock: int, rescaled: Array
) -> bool:
    """Returns whether any member has a new scale, and marks those in `rescaled`."""
    for m in range(len(x)):
        rescaled[m] = _add_round(state, replay, m, x[m], arms[m], rewards[m], clock)
    return bool(rescaled.any())


@jit_kernel
def draw_batches(state: NeuralState, replay: ReplayArrays) -> None:
    for m in range(len(replay.added)):
        _draw_batch(state, replay, m)


@jit_kernel
def replace_reward(state: NeuralState, old: float, new: float) -> None:
    _count_reward(state.statistics[0], old, -1.0)
    _count_reward(state.statistics[0], clip_reward(state.hyper[0], new), 1.0)


@jit_kernel
def play(
    state: NeuralState, replay: ReplayArrays, training: NetworkTraining, m: int, start: int,
    x: Array, rewards: Array, clock: int, trains: Array, offered: Array, arms: Array,
) -> int:  # fmt: skip
    """One member's rounds, in half steps from `start`: an even one acts, and an odd one trains if `trains[t]`.

    Returns the half step at which to go on once the caller has applied a new scale, or 0 at the end.
    """
    networks = training.networks
    for half in range(start, 2 * len(x)):
        t = half // 2
        if half % 2 == 0:
            _set_input(state, m, x[t])
            predict_member(networks, m, networks.weights, state.inputs, training.input_rows, state.logits)
            arm = arms[t] = _choose_arm(state, m, replay.added[m], offered)
            if _add_round(state, replay, m, x[t], arm, rewards[t, arm], clock + t):
                return half + 1
        elif trains[t]:
            _draw_batch(state, replay, m)
            train_member(networks, m, replay.x, replay.y, training.batch_rows, training.lr)
    return 0
