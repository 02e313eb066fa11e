"""From an agent's estimates to a probability for each arm, and a draw from those probabilities.

Every agent, simulated or live, chooses through `choose`, so a logged propensity is always the true one.
"""

from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_internal
from fa_torch.jit.streams import normal, uniform
from fa_torch.online.exploration import highest

Record = Any  # An element of a record array, whose fields a kernel reads as attributes.
# One member's record: all that may differ within a stack. An agent ignores the fields that are another's.
_REALS = ("alpha", "epsilon", "forgetting", "l2", "delta", "gamma", "reward_low", "reward_high")
HYPERPARAMETERS = np.dtype([("thompson_samples", np.int64), *((name, np.float64) for name in _REALS)], align=True)

# The rows of a member's (4, A) arm scores. An agent fills the first two by arm; the others are in the offered order.
MEAN, WIDTH, SCORE, PROBABILITY = range(4)


@jit_internal
def _share_among_best(scores: Array, mass: float, probabilities: Array) -> None:
    top, first, ties = highest(scores)
    if ties == 1:
        probabilities[first] += mass
        return
    for i in range(len(scores)):
        if ties == 0 or scores[i] == top:
            probabilities[i] += mass / (ties if ties else len(scores))


@jit_internal
def _inverse_gap(scores: Array, gamma: float, probabilities: Array) -> None:
    """p(a) = 1 / (A + γ gap(a)), and the best arm takes the rest (Foster and Rakhlin 2020)."""
    top, rest = highest(scores)[0], 1.0
    for i in range(len(scores)):
        if scores[i] < top:
            probabilities[i] = 1 / (len(scores) + gamma * (top - scores[i]))
            rest -= probabilities[i]
    _share_among_best(scores, rest, probabilities)


@jit_internal
def choose(hyper: Record, gamma: float, arm_scores: Array, offered: Array, streams: Array, m: int) -> int:
    """Fill the probability of each offered arm, and return the place in `offered` of one drawn from them.

    An arm scores mean + α width, or with Thompson samples, each of that many draws of N(mean, (α width)²).
    The best score is played, unless a positive γ asks for inverse-gap weighting. A share ε is then uniform.
    """
    count, alpha, epsilon, samples = len(offered), hyper.alpha, hyper.epsilon, hyper.thompson_samples
    scores, probabilities = arm_scores[SCORE, :count], arm_scores[PROBABILITY, :count]
    for i in range(count):
        probabilities[i] = 0.0
    for _ in range(max(1, samples)):
        for i in range(count):
            z = normal(streams, m) if samples else 1.0
            bonus = alpha * z * arm_scores[WIDTH, offered[i]] if alpha > 0 else 0.0
            scores[i] = arm_scores[MEAN, offered[i]] + bonus
        if gamma > 0:
            _inverse_gap(scores, gamma, probabilities)
        else:
            _share_among_best(scores, 1 / max(1, samples), probabilities)
    remaining, drawn = uniform(streams, m), 0
    for i in range(count):
        probabilities[i] = min(1.0, (1 - epsilon) * probabilities[i] + epsilon / count)
        if remaining >= 0 and probabilities[i] > 0:
            remaining, drawn = remaining - probabilities[i], i
    return drawn


@jit_internal
def clip_reward(hyper: Record, reward: float) -> float:
    """A reward as it enters the statistics that all arms share."""
    return float(min(max(reward, hyper.reward_low), hyper.reward_high))


@jit_internal
def reward_std(total: float, summed: float, squares: float) -> float:
    """The standard deviation of the rewards so far, which is the unit of exploration. 1 until they vary."""
    variance = squares / total - (summed / total) ** 2 if total > 0 else 0.0
    return float(np.sqrt(variance)) if variance > 0 else 1.0
