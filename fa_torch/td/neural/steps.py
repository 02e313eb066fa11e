"""What a neural agent does between its networks' passes, compiled: act, store, sample and compute TD targets."""

from typing import NamedTuple

from fa_torch.arrays import Array
from fa_torch.features.maps import DenseEncoder, encode_dense
from fa_torch.jit.decorators import jit_inline, jit_kernel
from fa_torch.online.exploration import highest
from fa_torch.online.replay import draw, next_row
from fa_torch.td.records import STATE, STOPPED, TRAINING, TDArrays, TDMember, read_transition
from fa_torch.td.statistics import count_transition
from fa_torch.td.td_error import choose_action, state_value, td_target

# The columns of the replay buffer. OUTPUT is the network's output that a row trains, and DISCOUNT is 0 at a terminal
# state. The state and then the next state take the columns from STATES on.
OUTPUT, REWARD, DISCOUNT, NEXT_ACTION, RATIO, STATES = range(6)


class TDReplay(NamedTuple):
    transitions: Array  # (M, capacity, 5 + 2d)
    added: Array
    streams: Array
    start: int
    every: int
    last_states: Array  # (M, d), in which each member took its action.


class TDBatch(NamedTuple):
    drawn: Array  # (M, B) rows of the replay buffer.
    rows: Array  # (M, 1, B), as engines take them: 0 ... B - 1, or -1 for a member that does not update now.
    x: Array  # (M, B, D)
    next_x: Array
    y: Array  # (M, B, 2): the target, and the output that it is for.
    lr: Array  # (M, 1)
    epsilon: Array  # (M,)
    copy_to_target: Array  # (M,) whether the target network is refreshed after this update.


class BatchValues(NamedTuple):
    """Each is (M, B, A), or empty if the agent has no use for it."""

    target_next: Array  # The target network's values of the next states,
    online_next: Array  # the learning network's, for double Q,
    online: Array  # and its values of the states themselves, for importance ratios.


@jit_inline
def _sample(encoder: DenseEncoder, replay: TDReplay, m: int, batch: TDBatch) -> None:
    draw(replay.added, replay.streams, m, replay.transitions.shape[1], batch.drawn[m])
    for i in range(batch.drawn.shape[1]):
        row = replay.transitions[m, batch.drawn[m, i]]
        for is_next in range(2):  # A loop, so that the feature maps are inlined once.
            into = batch.next_x[m, i] if is_next else batch.x[m, i]
            encode_dense(encoder, row[STATES + is_next * replay.last_states.shape[1] :], into)


@jit_inline
def act(arrays: TDArrays, m: int, values: Array, encoder: DenseEncoder, replay: TDReplay, batch: TDBatch) -> bool:
    """Choose member m's action from its (A,) values, and store its transition. If an update is due, sample a batch."""
    member: TDMember = arrays.members[m]
    settings, progress, d = member.settings, member.progress, arrays.n_inputs
    transition, x = read_transition(arrays.transitions[m]), arrays.transitions[m][STATE:]
    due = batch.copy_to_target[m] = False
    action = choose_action(member, values, arrays.streams[m], arrays.n_actions)
    if progress.needs_reset:
        progress.needs_reset = False
    else:
        if progress.phase == TRAINING:
            row = replay.transitions[m, next_row(replay.added, m, replay.transitions.shape[1])]
            row[OUTPUT], row[NEXT_ACTION] = progress.action if settings.controls else 0, action
            row[REWARD], row[RATIO] = transition.reward, transition.ratio
            row[DISCOUNT] = 0.0 if transition.terminal else settings.discount
            for j in range(d):
                row[STATES + j], row[STATES + d + j] = replay.last_states[m, j], x[j]
            due = replay.added[m] >= replay.start and replay.added[m] % replay.every == 0
            batch.copy_to_target[m] = settings.target_every > 1 and replay.added[m] % settings.target_every == 0
            batch.lr[m, 0], batch.epsilon[m] = progress.lr, progress.epsilon
        next_value = 0.0 if transition.terminal else state_value(settings.method, values, action, progress.epsilon)
        count_transition(arrays, m, transition, progress.action_value, next_value)
    progress.action, progress.action_value = action, values[action if settings.controls else 0]
    for j in range(d):
        replay.last_states[m, j] = x[j]
    if due:
        _sample(encoder, replay, m, batch)
    return due


@jit_kernel
def act_all(
    arrays: TDArrays, values: Array, encoder: DenseEncoder, replay: TDReplay, batch: TDBatch
) -> tuple[bool, bool]:
    """values: (M, 1, A). Returns whether any member updates, and whether any has just paused or stopped."""
    updates = interrupted = False
    for m in range(len(values)):
        progress, due, batch.copy_to_target[m] = arrays.members[m].progress, False, False
        if progress.phase != STOPPED:
            due = act(arrays, m, values[m, 0], encoder, replay, batch)
            updates, interrupted = updates or due, interrupted or progress.paused or progress.phase == STOPPED
        for i in range(batch.rows.shape[2]):
            batch.rows[m, 0, i] = i if due else -1
    return updates, interrupted


@jit_inline
def td_targets(m: int, method: int, transitions: Array, batch: TDBatch, values: BatchValues) -> None:
    """Write the targets of member m's batch. The networks' loss on them is δ²."""
    for i in range(batch.drawn.shape[1]):
        row, next_value = transitions[m, batch.drawn[m, i]], 0.0
        if row[DISCOUNT] > 0 and len(values.online_next):
            next_value = values.target_next[m, i, highest(values.online_next[m, i])[1]]
        elif row[DISCOUNT] > 0:
            next_value = state_value(method, values.target_next[m, i], int(row[NEXT_ACTION]), batch.epsilon[m])
        target = td_target(row[REWARD], row[DISCOUNT], next_value)
        if len(values.online):  # The error from this target is ρδ.
            target = values.online[m, i, 0] + row[RATIO] * (target - values.online[m, i, 0])
        batch.y[m, i, 0], batch.y[m, i, 1] = target, row[OUTPUT]


@jit_kernel
def all_td_targets(method: int, transitions: Array, batch: TDBatch, values: BatchValues) -> None:
    for m in range(len(transitions)):
        if batch.rows[m, 0, 0] == 0:
            td_targets(m, method, transitions, batch, values)
