"""Greedy and ε-greedy choices, with ties broken at random from the member's own stream.

values: (A,), one for each action. NaN never wins, unless there is nothing else.
"""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_internal, jit_kernel
from fa_torch.jit.streams import below, uniform


@jit_internal
def highest(values: Array) -> tuple[float, int, int]:
    """The highest value, the first action that has it, and how many do."""
    top, first, ties = -np.inf, 0, 0
    for action in range(len(values)):
        if values[action] > top:
            top, first, ties = values[action], action, 1
        elif values[action] == top:
            first, ties = first if ties else action, ties + 1
    return top, first, ties


@jit_internal
def argmax(values: Array, streams: Array, member: int) -> int:
    """One of the best actions, each as likely as the next. It draws a number only if there is a tie."""
    top, first, ties = highest(values)
    if ties == 1:
        return first
    if ties == 0:
        return below(streams, member, len(values))
    skip = below(streams, member, ties)
    for action in range(first, len(values)):
        if values[action] == top:
            if skip == 0:
                return action
            skip -= 1
    return first


@jit_internal
def epsilon_greedy(values: Array, epsilon: float, streams: Array, member: int) -> int:
    """With probability ε any action, and otherwise one of the best."""
    if epsilon > 0 and uniform(streams, member) < epsilon:
        return below(streams, member, len(values))
    return argmax(values, streams, member)


@jit_internal
def chance(values: Array, epsilon: float, action: int) -> float:
    """The probability that `epsilon_greedy` picks this action."""
    top, _, ties = highest(values)
    if ties == 0:
        return 1 / len(values)
    return epsilon / len(values) + ((1 - epsilon) / ties if values[action] == top else 0.0)


@jit_kernel
def choose(values: Array, epsilon: Array, streams: Array) -> tuple[Array, Array]:
    """Each member's ε-greedy action and its probability. values: (M, A), and epsilon: (M,), 0 for greedy."""
    actions, chances = np.empty(len(values), np.int64), np.empty(len(values))
    for m in range(len(values)):
        actions[m] = epsilon_greedy(values[m], epsilon[m], streams, m)
        chances[m] = chance(values[m], epsilon[m], actions[m])
    return actions, chances
