"""From an agent's estimates to a probability for each arm, and a draw from those probabilities.

Every agent, simulated or live, chooses through `choose`, so a logged propensity is always the true one.
"""

from typing import Final

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import part
from fa_torch.compiled.streams import normal, uniform
from fa_torch.online.exploration import highest

# The rule, which is a positive count of samples for Thompson sampling, or one of these.
OPTIMISM: Final = 0
INVERSE_GAP: Final = -1

# The rows of a member's (4, A) sheet. An agent fills the first two for every arm; the others follow `offered`.
MEAN: Final = 0
WIDTH: Final = 1
SCORE: Final = 2
CHANCE: Final = 3


@part
def _share_among_best(scores: Array, mass: float, chances: Array) -> None:
    top, first, ties = highest(scores)
    if ties == 1:
        chances[first] += mass
        return
    for i in range(len(scores)):
        if ties == 0 or scores[i] == top:
            chances[i] += mass / (ties if ties else len(scores))


@part
def _inverse_gap(scores: Array, gamma: float, chances: Array) -> None:
    """p(a) = 1 / (A + γ gap(a)), and the best arm takes the rest (Foster and Rakhlin 2020)."""
    top, rest = highest(scores)[0], 1.0
    for i in range(len(scores)):
        if scores[i] < top:
            chances[i] = 1 / (len(scores) + gamma * (top - scores[i]))
            rest -= chances[i]
    _share_among_best(scores, rest, chances)


@part
def choose(rule: int, strength: float, epsilon: float, sheet: Array, offered: Array, streams: Array, m: int) -> int:
    """Fill the probability of each offered arm, and return the place in `offered` of one drawn from them.

    Optimism plays the highest mean + strength x width. Thompson sampling plays each arm as often as it
    wins among draws of N(mean, (strength x width)²). Any rule then leaves a share ε to uniform choice.
    """
    count = len(offered)
    scores, chances = sheet[SCORE, :count], sheet[CHANCE, :count]
    for i in range(count):
        scores[i], chances[i] = sheet[MEAN, offered[i]], 0.0
    if rule == INVERSE_GAP:
        _inverse_gap(scores, strength, chances)
    else:
        for _ in range(max(1, rule)):
            for i in range(count if strength > 0 else 0):
                push = 1.0 if rule == OPTIMISM else normal(streams, m)
                scores[i] = sheet[MEAN, offered[i]] + strength * push * sheet[WIDTH, offered[i]]
            _share_among_best(scores, 1 / max(1, rule), chances)
    left, drawn = uniform(streams, m), 0
    for i in range(count):
        chances[i] = min(1.0, (1 - epsilon) * chances[i] + epsilon / count)
        if left >= 0 and chances[i] > 0:
            left, drawn = left - chances[i], i
    return drawn


@part
def spread_of(total: float, summed: float, squares: float) -> float:
    """The standard deviation of the rewards so far, which is the unit of exploration. 1 until they vary."""
    variance = squares / total - (summed / total) ** 2 if total > 0 else 0.0
    return float(np.sqrt(variance)) if variance > 0 else 1.0
