"""What a neural agent does between its networks' passes, compiled: act, remember, recall and aim."""

from typing import Any, Final, NamedTuple

from fa_torch.arrays import Array
from fa_torch.compiled.jit import inlined, kernel, part
from fa_torch.compiled.streams import below
from fa_torch.features.maps import Basis, encode
from fa_torch.features.vectors import add
from fa_torch.online.exploration import epsilon_greedy, highest
from fa_torch.online.replay import claim, draw
from fa_torch.td.environments.dynamics import STATE, read_step
from fa_torch.td.statistics import AGENT, FINISHED, SARSA, TRAINING, Step, state_value, tally

# The columns of a remembered step, which its state and its next state follow.
ACTION: Final = 0
REWARD: Final = 1
DISCOUNT: Final = 2  # 0 if the next state is terminal.
NEXT_ACTION: Final = 3
RATIO: Final = 4
STATES: Final = 5


class Encoder(NamedTuple):
    basis: Basis
    phi: Array
    spare: Array


class Books(NamedTuple):
    """A team's arrays."""

    records: Array
    mail: Array
    streams: Array
    curves: Array
    marks: Array
    n_actions: int


class Memory(NamedTuple):
    steps: Array  # (M, capacity, 5 + 2d)
    added: Array
    streams: Array
    start: int
    every: int
    last: Array  # (M, d), the state in which each member took its action.


class Batch(NamedTuple):
    drawn: Array  # (M, B) places in the memory.
    rows: Array  # (M, 1, B): 0 ... B - 1 for the members that update now, and -1 for the others.
    x: Array  # (M, B, D)
    next_x: Array
    y: Array  # (M, B, 2): the target, and the action that it is for.
    lr: Array  # (M, 1)
    epsilon: Array  # (M,)
    copies: Array  # (M,) whether the target network is to be refreshed after this update.


@inlined
def write_features(encoder: Encoder, x: Array, into: Array) -> None:
    encode(encoder.phi, encoder.basis, x, encoder.spare)
    for i in range(len(into)):
        into[i] = 0
    add(encoder.phi, 1.0, into)


@kernel
def sense(encoder: Encoder, mail: Array, inputs: Array) -> None:
    """The networks' inputs, (M, 1, D), for each member's new state."""
    for m in range(len(mail)):
        write_features(encoder, mail[m][STATE:], inputs[m, 0])


@inlined
def _remember(me: Any, memory: Memory, m: int, x: Array, step: Step, action: int) -> None:
    row, d = memory.steps[m, claim(memory.added, m, memory.steps.shape[1])], memory.last.shape[1]
    row[ACTION], row[REWARD], row[NEXT_ACTION] = me.action if me.method >= SARSA else 0, step.reward, action
    row[DISCOUNT], row[RATIO] = 0.0 if step.terminal else me.discount, step.ratio
    for j in range(d):
        row[STATES + j], row[STATES + d + j] = memory.last[m, j], x[j]


@inlined
def _recall(encoder: Encoder, memory: Memory, m: int, batch: Batch) -> None:
    draw(memory.added, memory.streams, m, memory.steps.shape[1], batch.drawn[m])
    for i in range(batch.drawn.shape[1]):
        row = memory.steps[m, batch.drawn[m, i]]
        for side in range(2):
            into = batch.next_x[m, i] if side else batch.x[m, i]
            write_features(encoder, row[STATES + side * memory.last.shape[1] :], into)


@part
def respond(m: int, books: Books, values: Array, encoder: Encoder, memory: Memory, batch: Batch) -> bool:
    """Choose a member's action from its (A,) values, and remember its step. If an update is due, draw the batch."""
    me, x, streams, step = books.records[m], books.mail[m][STATE:], books.streams[m], read_step(books.mail[m])
    due = batch.copies[m] = False
    controls = me.method >= SARSA
    action = epsilon_greedy(values, me.epsilon, streams, AGENT) if controls else below(streams, AGENT, books.n_actions)
    if me.fresh:
        me.fresh = False
    else:
        if me.phase == TRAINING:
            _remember(me, memory, m, x, step, action)
            due = memory.added[m] >= memory.start and memory.added[m] % memory.every == 0
            batch.copies[m] = me.target_every > 1 and memory.added[m] % me.target_every == 0
            batch.lr[m, 0], batch.epsilon[m] = me.lr, me.epsilon
        later = 0.0 if step.terminal else me.discount * state_value(me.method, values, action, me.epsilon)
        tally(me, books.curves[m], books.marks[m], step, me.old_value, later)
    me.action, me.old_value = action, values[action if controls else 0]
    for j in range(memory.last.shape[1]):
        memory.last[m, j] = x[j]
    if due:
        _recall(encoder, memory, m, batch)
    return due


@kernel
def respond_all(books: Books, values: Array, encoder: Encoder, memory: Memory, batch: Batch) -> tuple[bool, bool, bool]:
    """values: (M, 1, A). Returns whether any member updates, waits to be measured, and is still running."""
    updates = paused = running = False
    for m in range(len(values)):
        me, batch.copies[m] = books.records[m], False
        due = me.phase < FINISHED and respond(m, books, values[m, 0], encoder, memory, batch)
        for i in range(batch.rows.shape[2]):
            batch.rows[m, 0, i] = i if due else -1
        updates, paused, running = updates or due, paused or me.paused, running or me.phase < FINISHED
    return updates, paused, running


@part
def aim(m: int, method: int, steps: Array, batch: Batch, later: Array, choosing: Array, now: Array) -> None:
    """Write a member's targets r + γ v(s'). They are plain numbers, so no gradient flows through the next state.

    later: (M, B, A), the target network's values of the next states. choosing: for double Q, the learning
    network's, and otherwise empty. now: off-policy, the learning network's values of the states themselves.
    """
    for i in range(later.shape[1]):
        row = steps[m, batch.drawn[m, i]]
        target = row[REWARD]
        if row[DISCOUNT] > 0 and len(choosing):
            target += row[DISCOUNT] * later[m, i, highest(choosing[m, i])[1]]
        elif row[DISCOUNT] > 0:
            target += row[DISCOUNT] * state_value(method, later[m, i], int(row[NEXT_ACTION]), batch.epsilon[m])
        if len(now):  # The error from this target is ρδ.
            target = now[m, i, 0] + row[RATIO] * (target - now[m, i, 0])
        batch.y[m, i, 0], batch.y[m, i, 1] = target, row[ACTION]


@kernel
def aim_all(method: int, steps: Array, batch: Batch, later: Array, choosing: Array, now: Array) -> None:
    for m in range(len(later)):
        if batch.rows[m, 0, 0] == 0:
            aim(m, method, steps, batch, later, choosing, now)
