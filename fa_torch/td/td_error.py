"""The TD target and error, v(s′) for each method, and action choice, for linear and neural agents."""

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_inline
from fa_torch.jit.streams import below
from fa_torch.online.exploration import epsilon_greedy, highest
from fa_torch.td.records import AGENT_STREAM, EXPECTED_SARSA, SARSA, Q, TDMember


@jit_inline
def td_target(reward: float, discount: float, next_value: float) -> float:
    """r + γ v(s′). It is a plain number, so no gradient flows through the next state."""
    return reward + discount * next_value


@jit_inline
def td_error(value: float, reward: float, discount: float, next_value: float) -> float:
    """δ = r + γ v(s′) − v(s) (Sutton and Barto 2018, section 9.3). A terminal next state has the value 0."""
    return td_target(reward, discount, next_value) - value


@jit_inline
def state_value(method: int, values: Array, action: int, epsilon: float) -> float:
    """v(s′) as a method defines it, from the (A,) values of that state's actions and the one chosen there."""
    if method == Q:
        return highest(values)[0]
    if method == EXPECTED_SARSA:
        mean = 0.0
        for value in values:
            mean += value / len(values)
        return (1 - epsilon) * highest(values)[0] + epsilon * mean
    return float(values[action if method == SARSA else 0])


@jit_inline
def choose_action(member: TDMember, values: Array, streams: Array, n_actions: int) -> int:
    """ε-greedy for control. An agent that only predicts picks uniformly."""
    if member.settings.controls:
        return epsilon_greedy(values, member.progress.epsilon, streams, AGENT_STREAM)
    return below(streams, AGENT_STREAM, n_actions) if n_actions > 1 else 0
