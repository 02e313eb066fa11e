"""From an agent's estimates to a probability for each arm, and a draw from those probabilities.

Every agent, simulated or live, chooses through `choose`, so a logged propensity is always the true one.
"""

from typing import Final

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import part
from fa_torch.compiled.streams import normal, uniform
from fa_torch.online.exploration import highest

# The columns of the (M, 6) table of what may differ between members.
ALPHA: Final = 0
EPSILON: Final = 1
FORGETTING: Final = 2
OWN: Final = 3  # The agent's own constant: the ridge penalty, the tabular δ, or the network's gamma.
REWARD_LOW: Final = 4
REWARD_HIGH: Final = 5

# The rows of a member's (4, A) sheet. An agent fills the first two for every arm; the others follow `offered`.
MEAN: Final = 0
WIDTH: Final = 1
SCORE: Final = 2
PROBABILITY: Final = 3


@part
def _share_among_best(scores: Array, mass: float, probabilities: Array) -> None:
    top, first, ties = highest(scores)
    if ties == 1:
        probabilities[first] += mass
        return
    for i in range(len(scores)):
        if ties == 0 or scores[i] == top:
            probabilities[i] += mass / (ties if ties else len(scores))


@part
def _inverse_gap(scores: Array, gamma: float, probabilities: Array) -> None:
    """p(a) = 1 / (A + γ gap(a)), and the best arm takes the rest (Foster and Rakhlin 2020)."""
    top, rest = highest(scores)[0], 1.0
    for i in range(len(scores)):
        if scores[i] < top:
            probabilities[i] = 1 / (len(scores) + gamma * (top - scores[i]))
            rest -= probabilities[i]
    _share_among_best(scores, rest, probabilities)


@part
def choose(samples: int, hyper: Array, gamma: float, sheet: Array, offered: Array, streams: Array, m: int) -> int:
    """Fill the probability of each offered arm, and return the place in `offered` of one drawn from them.

    An arm scores mean + α width, or with Thompson samples, each of that many draws of N(mean, (α width)²).
    The best score is played, unless a positive γ asks for inverse-gap weighting. A share ε is then uniform.
    """
    count, alpha, epsilon = len(offered), hyper[ALPHA], hyper[EPSILON]
    scores, probabilities = sheet[SCORE, :count], sheet[PROBABILITY, :count]
    for i in range(count):
        probabilities[i] = 0.0
    for _ in range(max(1, samples)):
        for i in range(count):
            push = normal(streams, m) if samples else 1.0
            scores[i] = sheet[MEAN, offered[i]] + (alpha * push * sheet[WIDTH, offered[i]] if alpha > 0 else 0.0)
        if gamma > 0:
            _inverse_gap(scores, gamma, probabilities)
        else:
            _share_among_best(scores, 1 / max(1, samples), probabilities)
    left, drawn = uniform(streams, m), 0
    for i in range(count):
        probabilities[i] = min(1.0, (1 - epsilon) * probabilities[i] + epsilon / count)
        if left >= 0 and probabilities[i] > 0:
            left, drawn = left - probabilities[i], i
    return drawn


@part
def clip_reward(hyper: Array, reward: float) -> float:
    """A reward as it enters the statistics that all arms share."""
    return float(min(max(reward, hyper[REWARD_LOW]), hyper[REWARD_HIGH]))


@part
def reward_std(total: float, summed: float, squares: float) -> float:
    """The standard deviation of the rewards so far, which is the unit of exploration. 1 until they vary."""
    variance = squares / total - (summed / total) ** 2 if total > 0 else 0.0
    return float(np.sqrt(variance)) if variance > 0 else 1.0
