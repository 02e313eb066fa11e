"""Count each member's transitions into episodes, curves and phases, and turn the sums into its metrics."""

from typing import Final

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.jit.decorators import jit_inline, jit_internal
from fa_torch.td.records import GREEDY, LSTD, STOPPED, TRAINING, TRIAL, TDArrays, TDMember, TDTransition
from fa_torch.td.td_error import td_error

TAGS = ("return", "episode_steps", "td_error", "value_rmse")
RETURN, LENGTH, TD_ERROR, VALUE_ERROR = range(4)
_DIVERGENCE: Final = 1e6  # A TD error this many times the largest reward is divergence, though it is finite.


@jit_internal
def _scheduled(first: float, final: float, share: float, geometric: bool) -> float:
    if share >= 1 or first == final:
        return final
    return float(first * (final / first) ** share if geometric else first + (final - first) * share)


@jit_inline
def _start_episode(member: TDMember) -> None:
    member.progress.needs_reset, member.progress.episode_steps, member.statistics.episode_return = True, 0, 0.0


@jit_internal
def _end_episode(member: TDMember, history: Array) -> None:
    progress, sums = member.progress, member.statistics
    progress.episodes += 1
    sums.total_return += sums.episode_return
    sums.total_length += progress.episode_steps
    sums.point_episodes += 1
    sums.point_return += sums.episode_return
    sums.point_length += progress.episode_steps
    # The history gives the last tenth's return in fixed memory. When it is full, every second entry is dropped.
    if progress.episodes == sums.history_stride * len(history):
        for k in range(len(history) // 2):
            history[k] = history[2 * k]
        sums.history_stride *= 2
    if progress.episodes % sums.history_stride == 0:
        history[progress.episodes // sums.history_stride] = sums.total_return
    _start_episode(member)


@jit_internal
def _write_point(member: TDMember, curves: Array) -> None:
    """Write the next point of the curves. The last one ends training."""
    settings, progress, sums, point = member.settings, member.progress, member.statistics, member.progress.points
    if sums.point_episodes:
        curves[RETURN, point] = sums.point_return / sums.point_episodes
        curves[LENGTH, point] = sums.point_length / sums.point_episodes
    elif point:  # Leaving a gap would bias means over seeds towards the members with short episodes.
        curves[RETURN, point], curves[LENGTH, point] = curves[RETURN, point - 1], curves[LENGTH, point - 1]
    curves[TD_ERROR, point] = np.sqrt(sums.point_squared_errors / (progress.steps - sums.steps_at_last_point))
    sums.point_return, sums.point_squared_errors, sums.point_length, sums.point_episodes = 0.0, 0.0, 0, 0
    sums.steps_at_last_point, progress.points, progress.paused = progress.steps, point + 1, settings.pauses_at_points
    if progress.next_point_at < settings.budget:
        progress.next_point_at = min(progress.next_point_at + settings.point_every, settings.budget)
        return
    if progress.episodes == 0:  # A task without an end counts as one episode.
        sums.total_return, sums.total_length = sums.episode_return, progress.episode_steps
    progress.phase = TRIAL if settings.trial_every else GREEDY if settings.greedy_budget else STOPPED
    progress.epsilon = 0.0
    _start_episode(member)


@jit_internal
def _end_greedy_episode(member: TDMember, truncated: bool) -> None:
    progress, sums = member.progress, member.statistics
    sums.greedy_episodes += 1
    sums.greedy_truncated += truncated
    sums.greedy_return += sums.episode_return
    if sums.greedy_episodes == member.settings.greedy_budget:
        progress.paused = progress.phase == TRIAL
        progress.phase = TRIAL if progress.paused else STOPPED
    _start_episode(member)


@jit_internal
def _add_return_error(member: TDMember, transition: TDTransition, value: float, next_value: float, ends: bool) -> None:
    """Add to Σ(G - v)², where v was predicted before its return G was seen (Sutton and Barto 2018, 11.24).

    Each prediction of this episode has a residual e so far, and a coefficient c for the next reward. That reward
    turns e into e + c r, so Σe², Σec and Σc² are all that must be kept. At a truncation, v(s′) stands for the rest.
    """
    sums, ratio = member.statistics, transition.ratio
    reward = transition.reward + member.settings.discount * next_value if ends else transition.reward
    cross, squares = (sums.residual_cross - value) * ratio, (sums.coefficient_squares + 1) * ratio**2
    sums.residual_squares += value * value + 2 * reward * cross + reward * reward * squares
    discount = 0.0 if ends else member.settings.discount
    sums.residual_cross, sums.coefficient_squares = discount * (cross + reward * squares), discount * discount * squares
    sums.residual_count += 1


@jit_inline
def count_transition(arrays: TDArrays, m: int, transition: TDTransition, value: float, next_value: float) -> None:
    """Count member m's transition between states with these values. It may end an episode, a point or a phase."""
    member: TDMember = arrays.members[m]
    settings, progress, sums = member.settings, member.progress, member.statistics
    sums.episode_return += transition.reward
    progress.episode_steps += 1
    ended = transition.terminal or transition.truncated or progress.episode_steps == settings.episode_limit
    if progress.phase != TRAINING:
        if ended or progress.episode_steps == settings.greedy_limit:
            _end_greedy_episode(member, not ended)
        return
    by_steps = settings.by_steps
    if not settings.controls and (progress.steps if by_steps else progress.episodes) >= settings.last_tenth_from:
        last_step = by_steps and progress.steps + 1 == settings.budget
        _add_return_error(member, transition, value, next_value, ended or last_step)
    error = td_error(value, transition.reward, settings.discount, next_value)
    progress.steps += 1
    sums.point_squared_errors += error * error
    sums.largest_reward = max(sums.largest_reward, abs(transition.reward))
    if not abs(error) < _DIVERGENCE * sums.largest_reward and settings.method != LSTD:  # LSTD recovers from these.
        progress.phase, progress.diverged = STOPPED, True
        return
    if ended:
        _end_episode(member, arrays.return_history[m])
    elif progress.episode_steps == settings.give_up_limit:
        progress.phase, progress.stalled = STOPPED, True
    elapsed = progress.steps if by_steps else progress.episodes
    if settings.scheduled and (by_steps or ended):
        share, geometric = elapsed / settings.budget, settings.geometric
        progress.lr = _scheduled(settings.first_lr, settings.final_lr, share, geometric)
        share /= settings.epsilon_fraction
        progress.epsilon = _scheduled(settings.first_epsilon, settings.final_epsilon, share, geometric)
    if elapsed == progress.next_point_at:
        _write_point(member, arrays.curves[m])
    if ended and settings.trial_every and elapsed >= progress.next_trial_at and progress.phase == TRAINING:
        progress.next_trial_at = (elapsed // settings.trial_every + 1) * settings.trial_every
        progress.phase, progress.training_epsilon, progress.epsilon = TRIAL, progress.epsilon, 0.0


def last_tenth_from(count: int | Array) -> Array:
    return np.asarray(count * 9 // 10)


@np.errstate(all="ignore")
def metrics(arrays: TDArrays, has_true_values: bool) -> State:
    """By name, a number for each member."""
    settings, sums, curves = arrays.members["settings"], arrays.members["statistics"], arrays.curves
    episodes = arrays.members["progress"]["episodes"].clip(min=1)
    entry = last_tenth_from(episodes) // sums["history_stride"]
    late_return = sums["total_return"] - arrays.return_history[np.arange(len(entry)), entry]
    found = {
        "return": sums["total_return"] / episodes,
        "final_return": late_return / (episodes - entry * sums["history_stride"]),
        "episode_steps": sums["total_length"] / episodes,
        "td_error": np.sqrt(np.square(curves[:, TD_ERROR, last_tenth_from(curves.shape[2]) :]).mean(axis=1)),
    }
    if settings["greedy_budget"].any():
        found["greedy_return"] = sums["greedy_return"] / sums["greedy_episodes"]
    if not settings["controls"].any():
        found["return_error"] = np.sqrt(sums["residual_squares"].clip(min=0) / sums["residual_count"])
    if has_true_values:
        found |= {"value_rmse": curves[:, VALUE_ERROR, -1], "mean_value_rmse": curves[:, VALUE_ERROR].mean(axis=1)}
    return found
