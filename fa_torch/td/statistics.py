"""Where each member is in its run, and what it has scored: the bookkeeping that all agents share.

A member alternates between its environment and its agent. `me` is its record, which kernels change in place.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import inlined, part
from fa_torch.online.exploration import highest

TD, TDC, LSTD, SARSA, EXPECTED_SARSA, Q = range(6)
ACCUMULATING, REPLACING, TRUE_ONLINE = range(3)
# A member's phases. A trial is greedy episodes that judge whether its present weights are the best so far.
TRAINING, TRIAL, GREEDY, FINISHED, DIVERGED, STALLED = range(6)
WORLD, AGENT = range(2)  # A member's random streams.
TAGS = ("return", "episode_steps", "td_error", "value_rmse")
RETURN, LENGTH, TD_ERROR, VALUE_ERROR = range(4)
_BLOW_UP: Final = 1e6  # A TD error this many times the largest reward is divergence, though it is finite.


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


RECORD = np.dtype(
    [
        # The member's settings.
        *_fields(np.float64, "first_lr final_lr second_lr first_epsilon final_epsilon epsilon_fraction"),
        *_fields(np.float64, "discount trace_decay"),
        *_fields(np.int64, "method trace budget width limit give_up greedy_budget greedy_limit target_every"),
        *_fields(np.bool_, "by_steps scheduled geometric measured"),
        # Its place. fresh: it needs a new episode. paused: it waits to be measured, or for its trial to be judged.
        *_fields(np.bool_, "fresh paused explored"),
        *_fields(np.int64, "phase steps episodes age point point_ends action row side traced"),
        *_fields(np.float64, "lr epsilon old_value largest_reward"),
        # Sums: of this episode, of all that have ended, since the last point, and of the greedy episodes.
        *_fields(np.float64, "gain total_gain point_gain point_squares greedy_gain"),
        *_fields(np.int64, "total_age point_age point_episodes point_steps greedy_episodes greedy_cut stride"),
        *_fields(np.int64, "trial_every next_trial"),
        *_fields(np.float64, "best_trial training_epsilon"),
        # For the return error: the episode or step where the last tenth starts, and sums over the steps since.
        *_fields(np.int64, "late_from late_steps"),
        *_fields(np.float64, "miss_squares miss_cross reach_squares"),
        ("gap", np.uint8, 128),  # Keeps members on different threads out of each other's cache lines.
    ],
    align=True,
)


class Step(NamedTuple):
    reward: float
    terminal: bool  # The next state is worth 0.
    cut: bool  # The episode ends here, but the next state keeps its value.
    ratio: float  # π(a|s) / b(a|s)


@inlined
def state_value(method: int, values: Array, action: int, epsilon: float) -> float:
    """What a method takes a state to be worth, from the (A,) values of its actions and the one chosen there."""
    if method <= SARSA:
        return float(values[action if method == SARSA else 0])
    best, mean = highest(values)[0], 0.0
    if method == Q:
        return best
    for value in values:
        mean += value / len(values)
    return (1 - epsilon) * best + epsilon * mean


@part
def _between(first: float, final: float, share: float, geometric: bool) -> float:
    if share >= 1 or first == final:
        return final
    return float(first * (final / first) ** share if geometric else first + (final - first) * share)


@part
def _end_episode(me: Any, marks: Array) -> None:
    me.episodes += 1
    me.total_gain += me.gain
    me.total_age += me.age
    me.point_episodes += 1
    me.point_gain += me.gain
    me.point_age += me.age
    # marks[k] is the total return after k strides of episodes. From it follows the last tenth's, in fixed memory.
    if me.episodes == me.stride * len(marks):
        for k in range(len(marks) // 2):
            marks[k] = marks[2 * k]
        me.stride *= 2
    if me.episodes % me.stride == 0:
        marks[me.episodes // me.stride] = me.total_gain
    me.fresh, me.gain, me.age = True, 0.0, 0


@part
def _end_point(me: Any, curves: Array) -> None:
    point = me.point
    if me.point_episodes:
        curves[RETURN, point] = me.point_gain / me.point_episodes
        curves[LENGTH, point] = me.point_age / me.point_episodes
    elif point:  # Leaving a gap would tilt means over seeds towards the members with short episodes.
        curves[RETURN, point], curves[LENGTH, point] = curves[RETURN, point - 1], curves[LENGTH, point - 1]
    curves[TD_ERROR, point] = np.sqrt(me.point_squares / (me.steps - me.point_steps))
    me.point_gain, me.point_squares, me.point_age, me.point_episodes, me.point_steps = 0.0, 0.0, 0, 0, me.steps
    me.point += 1
    me.paused = me.measured
    if me.point_ends < me.budget:
        me.point_ends = min(me.point_ends + me.width, me.budget)
        return
    if me.episodes == 0:  # A task without an end counts as one episode.
        me.total_gain, me.total_age = me.gain, me.age
    me.phase, me.epsilon = TRIAL if me.trial_every else GREEDY if me.greedy_budget else FINISHED, 0.0
    me.fresh, me.gain, me.age = True, 0.0, 0


@part
def _tally_greedy(me: Any, ended: bool) -> None:
    if ended or me.age == me.greedy_limit:
        me.greedy_episodes += 1
        me.greedy_cut += not ended
        me.greedy_gain += me.gain
        if me.greedy_episodes == me.greedy_budget:
            me.paused = me.phase == TRIAL
            me.phase = TRIAL if me.paused else FINISHED
        me.fresh, me.gain, me.age = True, 0.0, 0


@part
def _tally_return_error(me: Any, step: Step, value: float, later: float, ends: bool) -> None:
    """Add to Σ(G - v)², where v was predicted before its return G was seen (Sutton and Barto 2018, 11.24).

    Each open prediction has a miss m so far, and a reach g with which the next reward counts. That reward turns
    m into m + g r, so Σm², Σmg and Σg² are all that must be kept. At a cut, `later` stands for the rest.
    """
    reward = step.reward + later if ends else step.reward
    cross, reach = (me.miss_cross - value) * step.ratio, (me.reach_squares + 1) * step.ratio**2
    me.miss_squares += value * value + 2 * reward * cross + reward * reward * reach
    discount = 0.0 if ends else me.discount
    me.miss_cross, me.reach_squares = discount * (cross + reward * reach), discount * discount * reach
    me.late_steps += 1


@inlined
def tally(me: Any, curves: Array, marks: Array, step: Step, value: float, later: float) -> None:
    """Count a step from a state worth `value` to one worth `later` after discounting.

    This may end the episode, a point of the curves, or the run.
    """
    me.gain += step.reward
    me.age += 1
    ended = step.terminal or step.cut or me.age == me.limit
    if me.phase != TRAINING:
        _tally_greedy(me, ended)
        return
    if me.method < SARSA and (me.steps if me.by_steps else me.episodes) >= me.late_from:
        _tally_return_error(me, step, value, later, ended or (me.by_steps and me.steps + 1 == me.budget))
    error = step.reward + later - value
    me.steps += 1
    me.point_squares += error * error
    me.largest_reward = max(me.largest_reward, abs(step.reward))
    if not abs(error) < _BLOW_UP * me.largest_reward and me.method != LSTD:  # LSTD's early solutions may be wild.
        me.phase = DIVERGED
        return
    if ended:
        _end_episode(me, marks)
    elif me.age == me.give_up:
        me.phase = STALLED
    clock = me.steps if me.by_steps else me.episodes
    if me.scheduled and (me.by_steps or ended):
        share = clock / me.budget
        me.lr = _between(me.first_lr, me.final_lr, share, me.geometric)
        me.epsilon = _between(me.first_epsilon, me.final_epsilon, share / me.epsilon_fraction, me.geometric)
    if clock == me.point_ends:
        _end_point(me, curves)
    if ended and me.trial_every and clock >= me.next_trial and me.phase == TRAINING:
        me.next_trial = (clock // me.trial_every + 1) * me.trial_every
        me.phase, me.training_epsilon, me.epsilon = TRIAL, me.epsilon, 0.0
