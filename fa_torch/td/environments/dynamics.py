"""The built-in environments and the reading of a log, compiled.

x is a member's state, changed in place. A chain's state is one number, 1 ... S, and 0 is terminal.
"""

from typing import Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_inline, jit_internal, jit_kernel
from fa_torch.jit.streams import below, bits_at, permuted, uniform
from fa_torch.td import records
from fa_torch.td.records import ENV_STREAM, RATIO, REWARD, STATE, TERMINAL, TRUNCATED, TDArrays, TDTransition

WALK, BOYAN, BAIRD, MOUNTAIN_CAR, CART_POLE, LOG = range(6)
POLE_ANGLE: Final = 12 * 2 * np.pi / 360


class CompiledEnv(NamedTuple):
    kind: int
    states: int = 0  # Of a chain,
    moves: int = 0  # whose steps each take one of this many equally likely moves.
    log: Array = np.zeros((0, 0))  # (N, 4 + 2d): stored transitions, each with its state and then its next state.
    starts: Array = np.zeros(0, np.int64)  # The first row of each logged episode.
    shuffled: bool = False


def log_env(log: Array, shuffled: bool) -> CompiledEnv:
    starts = np.flatnonzero(np.append(True, log[:-1, [TERMINAL, TRUNCATED]].any(axis=1)))
    return CompiledEnv(LOG, log=np.ascontiguousarray(log), starts=starts, shuffled=shuffled)


@jit_internal
def _move(kind: int, states: int, moves: int, state: int, move: int) -> tuple[int, float, float]:
    """A chain's next state, the reward, and the importance ratio."""
    if kind == WALK:
        jump = moves // 2
        target = state + move - jump + (move >= jump)
        return (0, -1.0, 1.0) if target < 1 else (0, 1.0, 1.0) if target > states else (target, 0.0, 1.0)
    if kind == BOYAN:
        return (0, -2.0, 1.0) if state == 1 else (state - 1 - move, -3.0, 1.0)
    return move + 1, 0.0, 7.0 if move == 6 else 0.0  # Baird's target policy always goes to state 7.


@jit_internal
def _first_state(kind: int, states: int, chance: float) -> int:
    return (states + 1) // 2 if kind == WALK else states if kind == BOYAN else 1 + int(chance * states)


@jit_kernel
def chain_tables(
    kind: int, states: int, moves: int, start: Array, behaviour: Array, target: Array, reward: Array
) -> None:
    """Add up the start's probabilities, those of transitions under both policies, and the target's mean reward."""
    for state in range(1, states + 1):
        start[_first_state(kind, states, (state - 0.5) / states)] += 1 / states
        for move in range(moves):
            following, step_reward, ratio = _move(kind, states, moves, state, move)
            behaviour[state, following] += 1 / moves
            target[state, following] += ratio / moves
            reward[state] += ratio * step_reward / moves


@jit_inline
def _mountain_car(x: Array, action: int) -> bool:
    """Sutton and Barto 2018, example 10.1."""
    velocity = min(max(x[1] + (action - 1) * 0.001 - 0.0025 * np.cos(3 * x[0]), -0.07), 0.07)
    position = min(max(x[0] + velocity, -1.2), 0.6)
    x[0], x[1] = position, 0.0 if position == -1.2 and velocity < 0 else velocity
    return bool(position >= 0.5 and velocity >= 0)


@jit_internal
def _cart_pole(x: Array, action: int) -> bool:
    """Barto, Sutton and Anderson 1983, without friction, by Euler steps of 0.02 s."""
    total_mass, pole_mass, half_length = 1.1, 0.1, 0.5
    speed, spin, cos, sin = x[1], x[3], np.cos(x[2]), np.sin(x[2])
    push = ((10.0 if action == 1 else -10.0) + pole_mass * half_length * spin * spin * sin) / total_mass
    turning = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos * cos / total_mass))
    x[0] += 0.02 * speed
    x[1] += 0.02 * (push - pole_mass * half_length * turning * cos / total_mass)
    x[2] += 0.02 * spin
    x[3] += 0.02 * turning
    return bool(abs(x[0]) > 2.4 or abs(x[2]) > POLE_ANGLE)


@jit_inline
def _reset(env: CompiledEnv, progress: records.TDProgress, streams: Array, x: Array) -> None:
    if env.kind == LOG:
        count = len(env.starts)
        key, place = bits_at(streams[ENV_STREAM], progress.episodes // count), progress.episodes % count
        progress.log_row = env.starts[permuted(place, count, key, 6, 33) if env.shuffled else place]
        for j in range(len(x)):
            x[j] = env.log[progress.log_row, STATE + j]
    elif env.kind == MOUNTAIN_CAR:
        x[0], x[1] = -0.6 + 0.2 * uniform(streams, ENV_STREAM), 0.0
    elif env.kind == CART_POLE:
        for j in range(4):
            x[j] = 0.1 * uniform(streams, ENV_STREAM) - 0.05
    else:
        x[0] = _first_state(env.kind, env.states, uniform(streams, ENV_STREAM))


@jit_inline
def step_or_reset(env: CompiledEnv, arrays: TDArrays, m: int) -> TDTransition:
    """Start an episode if member m needs one, and otherwise take its action."""
    progress, x = arrays.members[m].progress, arrays.transitions[m][STATE : STATE + arrays.n_inputs]
    if progress.needs_reset:
        _reset(env, progress, arrays.streams[m], x)
        return TDTransition(0.0, False, False, 1.0)
    if env.kind == MOUNTAIN_CAR:
        return TDTransition(-1.0, _mountain_car(x, progress.action), False, 1.0)
    if env.kind == CART_POLE:
        return TDTransition(1.0, _cart_pole(x, progress.action), False, 1.0)
    if env.kind == LOG:
        row = env.log[progress.log_row]
        progress.log_row += 1
        for j in range(len(x)):
            x[j] = row[STATE + len(x) + j]
        return records.read_transition(row)
    move = below(arrays.streams[m], ENV_STREAM, env.moves)
    state, reward, ratio = _move(env.kind, env.states, env.moves, int(x[0]), move)
    x[0] = state or x[0]  # A terminal state has no features.
    return TDTransition(reward, state == 0, False, ratio)


@jit_inline
def step_and_store(env: CompiledEnv, arrays: TDArrays, m: int) -> None:
    row = arrays.transitions[m]
    row[REWARD], row[TERMINAL], row[TRUNCATED], row[RATIO] = step_or_reset(env, arrays, m)


@jit_kernel
def step_all(env: CompiledEnv, arrays: TDArrays) -> None:
    for m in range(len(arrays.members)):
        if arrays.members[m].progress.phase != records.STOPPED:
            step_and_store(env, arrays, m)
