"""The built-in environments and the reading of a log, compiled.

x is a member's state, changed in place. A chain's state is one number, 1 ... S, and 0 is terminal.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import inlined, kernel, part
from fa_torch.compiled.streams import below, bits_at, uniform
from fa_torch.td.statistics import FINISHED, WORLD, Step

WALK, BOYAN, BAIRD, MOUNTAIN_CAR, CART_POLE, LOG = range(6)
POLE_ANGLE: Final = 12 * 2 * np.pi / 360
# The columns of a member's mail, which holds its last step and then its state. A log also has the next state.
REWARD: Final = 0
TERMINAL: Final = 1
CUT: Final = 2
RATIO: Final = 3
STATE: Final = 4


class World(NamedTuple):
    kind: int
    states: int = 0  # Of a chain,
    moves: int = 0  # whose steps each take one of this many equally likely moves.
    log: Array = np.zeros((0, 0))  # (N, 4 + 2d)
    starts: Array = np.zeros(0, np.int64)  # The first row of each logged episode.
    shuffled: bool = False


def log_world(log: Array, shuffled: bool) -> World:
    starts = np.flatnonzero(np.append(True, log[:-1, [TERMINAL, CUT]].any(axis=1)))
    return World(LOG, log=np.ascontiguousarray(log), starts=starts, shuffled=shuffled)


@part
def _move(kind: int, states: int, moves: int, state: int, move: int) -> tuple[int, float, float]:
    """A chain's next state, the reward, and the importance ratio."""
    if kind == WALK:
        jump = moves // 2
        target = state + move - jump + (move >= jump)
        return (0, -1.0, 1.0) if target < 1 else (0, 1.0, 1.0) if target > states else (target, 0.0, 1.0)
    if kind == BOYAN:
        return (0, -2.0, 1.0) if state == 1 else (state - 1 - move, -3.0, 1.0)
    return move + 1, 0.0, 7.0 if move == 6 else 0.0  # Baird's target policy always goes to state 7.


@part
def _first_state(kind: int, states: int, chance: float) -> int:
    return (states + 1) // 2 if kind == WALK else states if kind == BOYAN else 1 + int(chance * states)


@kernel
def chain_tables(
    kind: int, states: int, moves: int, start: Array, behaviour: Array, target: Array, reward: Array
) -> None:
    """Add up the start's probabilities, those of transitions under both policies, and the target's mean reward."""
    for state in range(1, states + 1):
        start[_first_state(kind, states, (state - 0.5) / states)] += 1 / states
        for move in range(moves):
            following, paid, ratio = _move(kind, states, moves, state, move)
            behaviour[state, following] += 1 / moves
            target[state, following] += ratio / moves
            reward[state] += ratio * paid / moves


@inlined
def _mountain_car(x: Array, action: int) -> bool:
    """Sutton and Barto 2018, example 10.1."""
    velocity = min(max(x[1] + (action - 1) * 0.001 - 0.0025 * np.cos(3 * x[0]), -0.07), 0.07)
    position = min(max(x[0] + velocity, -1.2), 0.6)
    x[0], x[1] = position, 0.0 if position == -1.2 and velocity < 0 else velocity
    return bool(position >= 0.5 and velocity >= 0)


@part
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


@part
def _permuted(place: int, count: int, key: np.uint64) -> int:
    """One entry of a random permutation, which needs no memory: a Feistel network, repeated until it is in range."""
    bits = 2
    while 1 << 2 * bits < count:
        bits += 1
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for turn in range(6):
            left, right = right, left ^ (int(bits_at(key, 6 * right + turn) >> np.uint64(33)) & mask)
        place = left << bits | right
        if place < count:
            return place


@inlined
def _reset(world: World, me: Any, streams: Array, x: Array) -> None:
    if world.kind == LOG:
        count = len(world.starts)
        turn, place = me.episodes // count, me.episodes % count
        me.row = world.starts[_permuted(place, count, bits_at(streams[WORLD], turn)) if world.shuffled else place]
        for j in range(len(x)):
            x[j] = world.log[me.row, STATE + j]
    elif world.kind == MOUNTAIN_CAR:
        x[0], x[1] = -0.6 + 0.2 * uniform(streams, WORLD), 0.0
    elif world.kind == CART_POLE:
        for j in range(4):
            x[j] = 0.1 * uniform(streams, WORLD) - 0.05
    else:
        x[0] = _first_state(world.kind, world.states, uniform(streams, WORLD))


@inlined
def tick(world: World, me: Any, streams: Array, x: Array) -> Step:
    """Start an episode if the member needs one, and otherwise take its action."""
    if me.fresh:
        _reset(world, me, streams, x)
        return Step(0.0, False, False, 1.0)
    if world.kind == MOUNTAIN_CAR:
        return Step(-1.0, _mountain_car(x, me.action), False, 1.0)
    if world.kind == CART_POLE:
        return Step(1.0, _cart_pole(x, me.action), False, 1.0)
    if world.kind == LOG:
        row = world.log[me.row]
        me.row += 1
        for j in range(len(x)):
            x[j] = row[STATE + len(x) + j]
        return read_step(row)
    state, reward, ratio = _move(world.kind, world.states, world.moves, int(x[0]), below(streams, WORLD, world.moves))
    x[0] = state or x[0]  # A terminal state has no features.
    return Step(reward, state == 0, False, ratio)


@inlined
def read_step(mail: Array) -> Step:
    return Step(mail[REWARD], mail[TERMINAL] > 0, mail[CUT] > 0, mail[RATIO])


@part
def post(world: World, me: Any, streams: Array, mail: Array, n_inputs: int) -> None:
    """Tick, and leave the result in the member's mail."""
    mail[REWARD], mail[TERMINAL], mail[CUT], mail[RATIO] = tick(world, me, streams, mail[STATE : STATE + n_inputs])


@kernel
def post_all(world: World, records: Array, streams: Array, mail: Array, n_inputs: int) -> None:
    for m in range(len(records)):
        if records[m].phase < FINISHED:
            post(world, records[m], streams[m], mail[m], n_inputs)
