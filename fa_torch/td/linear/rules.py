"""The linear agents' update rules, compiled. Sections are those of Sutton and Barto 2018.

A member's weights are flat, with a block of D for each action; a predicting agent has one block.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable

from fa_torch.arrays import Array
from fa_torch.compiled.jit import inlined, kernel
from fa_torch.compiled.streams import below
from fa_torch.features.maps import Basis, encode
from fa_torch.features.vectors import add, inner
from fa_torch.online.exploration import epsilon_greedy, highest
from fa_torch.td.linear.traces import Trace, fade, follow, mark, overlap
from fa_torch.td.statistics import (
    AGENT,
    LSTD,
    REPLACING,
    SARSA,
    TDC,
    TRAINING,
    TRUE_ONLINE,
    Q,
    Step,
    state_value,
    tally,
)


class Minds(NamedTuple):
    """The arrays of a stack, with members along axis 0, or those of one member."""

    weights: Array
    second: Array  # TDC's second weights v, or LSTD's A and then b.
    phi: Array  # The features of the last state and of the new one, which swap sides.
    values: Array  # Of the new state's actions.
    spare: Array
    trace: Array
    places: Array
    slots: Array
    streams: Array
    curves: Array
    marks: Array


class Sizes(NamedTuple):
    """Rows of `Minds` are longer than these, to keep members apart in memory."""

    phi: int
    outputs: int
    actions: int


@register_jitable  # type: ignore[untyped-decorator]
def one_mind(minds: Minds, sizes: Sizes, m: int) -> Minds:
    """Not a part: it returns arrays, so it must count their references."""
    return Minds(
        minds.weights[m], minds.second[m], minds.phi[m], minds.values[m][: sizes.outputs], minds.spare[m],
        minds.trace[m], minds.places[m], minds.slots[m], minds.streams[m], minds.curves[m], minds.marks[m],
    )  # fmt: skip


@inlined
def _gradient_correction(me: Any, mind: Minds, z: Trace, phi: Array, new: Array, error: float, step: Step) -> None:
    """TDC (11.7), with the traces of GTD(λ) (12.11). w has already moved by αδz."""
    v, expected = mind.second, 0.0
    for k in range(me.traced):
        expected += z.values[k] * v[z.places[k]]
    if not step.terminal:
        add(new, -me.lr * me.discount * (1 - me.trace_decay) * expected, mind.weights)
    add(phi, -me.second_lr * step.ratio * inner(phi, v), v)
    follow(phi, me, z, me.second_lr * error, v)


@inlined
def _least_squares(me: Any, sums: Array, size: int, z: Trace, phi: Array, new: Array, step: Step) -> None:
    """LSTD (9.8): A += z (φ - γφ')ᵀ and b += z r."""
    for k in range(me.traced):
        row = sums[z.places[k] * size :]
        add(phi, z.values[k], row)
        if not step.terminal:
            add(new, -me.discount * z.values[k], row)
        sums[size * size + z.places[k]] += z.values[k] * step.reward


@inlined
def _learn(me: Any, mind: Minds, size: int, phi: Array, new: Array, step: Step, next_value: float) -> float:
    """Update on one transition, and return v(s) as it was. next_value is a plain number: a semi-gradient."""
    at = me.action * size if me.method >= SARSA else 0
    w, z = mind.weights[at:], Trace(mind.trace, mind.places, mind.slots)
    value = inner(phi, w)
    error = step.reward + me.discount * next_value - value
    if me.trace_decay == 0 and me.method != TDC and me.method != LSTD:
        add(phi, me.lr * step.ratio * error, w)  # w += αδφ(s)
        return value

    # z = ρ(γλz + φ) (12.9), from zero in each episode. Watkins's Q(λ) also forgets at an exploring action (12.10).
    forgets = me.age == 0 or me.explored
    fade(phi, me, z, 0.0 if forgets else step.ratio * me.discount * me.trace_decay)
    amount, drift = step.ratio, 0.0
    if me.trace == TRUE_ONLINE:  # (12.5)
        amount, drift = 1 - me.lr * overlap(phi, z, at), value - me.old_value if me.age else 0.0
        me.old_value = next_value
        add(phi, -me.lr * drift, w)
    mark(phi, me, z, at, amount, me.trace == REPLACING)
    if me.method == LSTD:
        _least_squares(me, mind.second, size, z, phi, new, step)
        return value
    follow(phi, me, z, me.lr * (error + drift), mind.weights)
    if me.method == TDC:
        _gradient_correction(me, mind, z, phi, new, error, step)
    return value


@inlined
def _evaluate(phi: Array, weights: Array, size: int, values: Array) -> None:
    for action in range(len(values)):
        values[action] = inner(phi, weights[action * size :])


@inlined
def react(me: Any, mind: Minds, sizes: Sizes, basis: Basis, x: Array, step: Step) -> None:
    """Learn from the step that led to x, unless x starts an episode, and choose the action to take there."""
    last, new = mind.phi[me.side][: sizes.phi], mind.phi[1 - me.side][: sizes.phi]
    encode(new, basis, x, mind.spare)
    _evaluate(new, mind.weights, basis.size, mind.values)
    action, value, next_value = 0, 0.0, 0.0
    if me.method == SARSA:
        action = epsilon_greedy(mind.values, me.epsilon, mind.streams, AGENT)
    elif me.method < SARSA and sizes.actions > 1:
        action = below(mind.streams, AGENT, sizes.actions)
    if me.phase == TRAINING and not me.fresh:
        next_value = 0.0 if step.terminal else state_value(me.method, mind.values, action, me.epsilon)
        value = _learn(me, mind, basis.size, last, new, step, next_value)
    if me.method > SARSA:  # These did not need the next action to learn, so they choose it with the new weights.
        _evaluate(new, mind.weights, basis.size, mind.values)
        action = epsilon_greedy(mind.values, me.epsilon, mind.streams, AGENT)
        me.explored = me.method == Q and mind.values[action] < highest(mind.values)[0]
    me.action, me.side = action, 1 - me.side
    if me.fresh:
        me.fresh = False
    else:
        tally(me, mind.curves, mind.marks, step, value, me.discount * next_value)


@kernel
def linear_values(weights: Array, members: Array, size: int, phi: Array, values: Array) -> None:
    """Write (len(members), N, A) values, from each member's flat weights and the features of N states."""
    for i in range(len(members)):
        for n in range(len(phi)):
            _evaluate(phi[n], weights[members[i]], size, values[i, n])
