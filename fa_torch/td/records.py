"""The named state of TD members. Each member is one NumPy record, which kernels change in place.

The four classes below only declare its fields. Their names are unique, and checkpoints store each under its own.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_inline

TD, TDC, LSTD, SARSA, EXPECTED_SARSA, Q = range(6)
METHODS = {"td": TD, "tdc": TDC, "lstd": LSTD, "sarsa": SARSA, "expected_sarsa": EXPECTED_SARSA, "q": Q}
# Phases. TRIAL is the greedy episodes of `keep_best`, and GREEDY those after training.
TRAINING, TRIAL, GREEDY, STOPPED = range(4)
ENV_STREAM, AGENT_STREAM = range(2)
REWARD, TERMINAL, TRUNCATED, RATIO, STATE = range(5)  # The columns of a stored transition. The state takes the rest.


class TDSettings:
    method: int
    controls: bool
    discount: float
    trace_decay: float
    replacing: bool
    true_online: bool
    first_lr: float
    final_lr: float
    second_lr: float
    first_epsilon: float
    final_epsilon: float
    epsilon_fraction: float
    scheduled: bool
    geometric: bool
    target_every: int
    by_steps: bool  # Whether the next four count steps or episodes.
    budget: int
    point_every: int
    trial_every: int  # Here and in the limits, 0 is never.
    last_tenth_from: int
    pauses_at_points: bool
    episode_limit: int
    give_up_limit: int
    greedy_limit: int
    greedy_budget: int  # In episodes.


class TDProgress:
    phase: int
    diverged: bool
    stalled: bool
    paused: bool  # It waits for `AgentStack.evaluate_paused`.
    needs_reset: bool
    steps: int
    episodes: int
    episode_steps: int
    points: int  # Of the curves, written so far.
    next_point_at: int
    next_trial_at: int
    log_row: int
    action: int
    action_value: float  # A network's value of that action, when it was chosen.
    phi_row: int  # Which of a linear agent's two feature vectors is that of the present state.
    lr: float
    epsilon: float
    training_epsilon: float  # To go back to after a trial.


class TDStatistics:
    """Sums: total_ over the ended episodes, point_ since the curves' last point, and greedy_ over greedy episodes."""

    episode_return: float
    total_return: float
    total_length: int
    point_return: float
    point_length: int
    point_episodes: int
    point_squared_errors: float
    steps_at_last_point: int
    greedy_return: float
    greedy_episodes: int
    greedy_truncated: int
    best_trial_return: float
    history_stride: int
    largest_reward: float
    residual_count: int  # These four are for the return error.
    residual_squares: float
    residual_cross: float
    coefficient_squares: float


class TDTraces:
    n_entries: int
    explored: bool  # The last action was not greedy, so Watkins's Q(λ) clears the trace.
    old_value: float  # V_old of true online TD(λ).


class TDMember:
    settings: TDSettings
    progress: TDProgress
    statistics: TDStatistics
    traces: TDTraces


def _dtype(declared: type) -> "np.dtype[np.void]":
    return np.dtype(list(declared.__annotations__.items()), align=True)


CACHE_LINE = 128  # Bytes of padding between members. Two threads that write within one line slow each other.
PARTS = {name: _dtype(declared) for name, declared in TDMember.__annotations__.items()}
MEMBER = np.dtype([*PARTS.items(), ("padding", np.uint8, CACHE_LINE)], align=True)


class TDArrays(NamedTuple):
    """What linear and neural agents both keep, with members along axis 0. Rows may end in padding."""

    members: Array  # (M,) of MEMBER.
    transitions: Array  # (M, 4 + d): each member's last transition, and the state that it led to.
    streams: Array  # (M, 2)
    curves: Array  # (M, tags, points)
    return_history: Array  # (M, H): entry k is the total return after k × history_stride episodes.
    n_inputs: int
    n_actions: int


class TDTransition(NamedTuple):
    reward: float
    terminal: bool  # The next state is worth 0.
    truncated: bool  # The episode ends here, but the next state keeps its value.
    ratio: float  # π(a|s) / b(a|s)


@jit_inline
def read_transition(row: Array) -> TDTransition:
    return TDTransition(row[REWARD], row[TERMINAL] > 0, row[TRUNCATED] > 0, row[RATIO])
