"""The linear agents' update rules, compiled. Sections are those of Sutton and Barto 2018.

A member's weights are flat, with a block of D for each action; a predicting agent has one block.
"""

from typing import NamedTuple

from fa_torch.arrays import Array
from fa_torch.features.maps import Basis, encode
from fa_torch.features.vectors import add, inner
from fa_torch.jit.decorators import jit_inline, jit_kernel
from fa_torch.online.exploration import highest
from fa_torch.td.linear.traces import Trace, add_to_trace, add_trace, decay_trace, trace_inner
from fa_torch.td.records import EXPECTED_SARSA, LSTD, STATE, TDC, TRAINING, Q, TDArrays, TDMember, TDTransition
from fa_torch.td.statistics import count_transition
from fa_torch.td.td_error import choose_action, state_value, td_error


class LinearAgentState(NamedTuple):
    """Members lie along axis 0. Rows may end in padding, and are empty where the rule has no use for them."""

    weights: Array
    second_weights: Array  # TDC's v.
    lstd_a: Array  # (M, D × D)
    lstd_b: Array
    trace: Array  # With the next two, the arrays of a `Trace`.
    places: Array
    slots: Array
    phi: Array  # (M, 2, phi_length): the features of the last two states.
    values: Array  # (M, n_outputs), of the new state.
    scratch: Array
    phi_length: int
    n_outputs: int


class _FeatureTransition(NamedTuple):
    phi: Array
    next_phi: Array
    reward: float
    terminal: bool
    ratio: float


@jit_inline
def _tdc_correction(member: TDMember, w: Array, v: Array, z: Trace, step: _FeatureTransition, error: float) -> None:
    """TDC (11.7), with the traces of GTD(λ) (12.11). w has already moved by αδz."""
    settings, expected = member.settings, 0.0
    for k in range(z.state.n_entries):
        expected += z.values[k] * v[z.places[k]]
    if not step.terminal:
        add(step.next_phi, -member.progress.lr * settings.discount * (1 - settings.trace_decay) * expected, w)
    add(step.phi, -settings.second_lr * step.ratio * inner(step.phi, v), v)
    add_trace(step.phi, z, settings.second_lr * error, v)


@jit_inline
def _lstd_update(a: Array, b: Array, size: int, z: Trace, step: _FeatureTransition, discount: float) -> None:
    """LSTD (9.8): A += z (φ - γφ')ᵀ and b += z r."""
    for k in range(z.state.n_entries):
        row = a[z.places[k] * size :]
        add(step.phi, z.values[k], row)
        if not step.terminal:
            add(step.next_phi, -discount * z.values[k], row)
        b[z.places[k]] += z.values[k] * step.reward


@jit_inline
def _update(
    member: TDMember, agents: LinearAgentState, m: int, size: int, step: _FeatureTransition, next_value: float
) -> float:
    """Update member m's weights on one transition, and return v(s) as it was."""
    settings, progress, phi, lr = member.settings, member.progress, step.phi, member.progress.lr
    block = progress.action * size if settings.controls else 0
    w = agents.weights[m][block:]
    value = inner(phi, w)
    error = td_error(value, step.reward, settings.discount, next_value)
    if settings.trace_decay == 0 and settings.method != TDC and settings.method != LSTD:
        add(phi, lr * step.ratio * error, w)  # w += αδφ(s)
        return value

    # z = ρ(γλz + φ) (12.9), from zero in each episode. Watkins's Q(λ) also clears it at an exploring action (12.10).
    z = Trace(member.traces, agents.trace[m], agents.places[m], agents.slots[m])
    clears = progress.episode_steps == 0 or z.state.explored
    decay_trace(phi, z, 0.0 if clears else step.ratio * settings.discount * settings.trace_decay, progress.steps)
    amount, value_change = step.ratio, 0.0
    if settings.true_online:  # (12.5)
        amount = 1 - lr * trace_inner(phi, z, block)
        value_change, z.state.old_value = value - z.state.old_value if progress.episode_steps else 0.0, next_value
        add(phi, -lr * value_change, w)
    add_to_trace(phi, z, block, amount, settings.replacing)
    if settings.method == LSTD:
        _lstd_update(agents.lstd_a[m], agents.lstd_b[m], size, z, step, settings.discount)
        return value
    add_trace(phi, z, lr * (error + value_change), agents.weights[m])  # w += αδz
    if settings.method == TDC:
        _tdc_correction(member, agents.weights[m], agents.second_weights[m], z, step, error)
    return value


@jit_inline
def _evaluate(phi: Array, weights: Array, size: int, values: Array) -> None:
    for action in range(len(values)):
        values[action] = inner(phi, weights[action * size :])


@jit_inline
def learn_and_act(arrays: TDArrays, agents: LinearAgentState, basis: Basis, m: int, transition: TDTransition) -> None:
    """Learn from the transition to member m's new state, unless that starts an episode, and choose its next action."""
    member: TDMember = arrays.members[m]
    progress, method, values = member.progress, member.settings.method, agents.values[m][: agents.n_outputs]
    phi = agents.phi[m, progress.phi_row][: agents.phi_length]
    next_phi = agents.phi[m, 1 - progress.phi_row][: agents.phi_length]
    encode(next_phi, basis, arrays.transitions[m][STATE:], agents.scratch[m])
    _evaluate(next_phi, agents.weights[m], basis.size, values)
    # These two need no next action to learn, so they choose it with the updated weights.
    updates_first = method in (Q, EXPECTED_SARSA)
    action = 0 if updates_first else choose_action(member, values, arrays.streams[m], arrays.n_actions)
    value = next_value = 0.0
    if progress.phase == TRAINING and not progress.needs_reset:
        next_value = 0.0 if transition.terminal else state_value(method, values, action, progress.epsilon)
        step = _FeatureTransition(phi, next_phi, transition.reward, transition.terminal, transition.ratio)
        value = _update(member, agents, m, basis.size, step, next_value)
    if updates_first:
        _evaluate(next_phi, agents.weights[m], basis.size, values)
        action = choose_action(member, values, arrays.streams[m], arrays.n_actions)
        member.traces.explored = method == Q and values[action] < highest(values)[0]
    progress.action, progress.phi_row = action, 1 - progress.phi_row
    if progress.needs_reset:
        progress.needs_reset = False
    else:
        count_transition(arrays, m, transition, value, next_value)


@jit_kernel
def linear_values(weights: Array, members: Array, size: int, phi: Array, values: Array) -> None:
    """Write (len(members), N, A) values, from each member's flat weights and the features of N states."""
    for i in range(len(members)):
        for n in range(len(phi)):
            _evaluate(phi[n], weights[members[i]], size, values[i, n])
