"""IPS, self-normalised IPS, the direct method and doubly robust estimates of a policy's mean reward.

All arrays are (N,). A row's weight is π(a|x)/p: the policy's chance of the logged action over the logged propensity.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.study.intervals import Bounds, Estimate

MIN_EFFECTIVE_ROWS = 10.0
MAX_UNSUPPORTED = 0.01
_Z = 1.959963984540054
_SIGNIFICANT = 4.0  # Standard errors by which the mean weight must miss 1 to count.


class Predictions(NamedTuple):
    """Of a reward model that never saw the row."""

    logged: Array  # For the action that was taken.
    policy: Array  # Averaged over the policy's actions.
    influence: Array  # The derivative of the sum of `policy` by this row's reward.


def effective_rows(weights: Array) -> float:
    """(Σw)²/Σw²: the count of unweighted rows that would be as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def weight_shortfall(weights: Array) -> float:
    """1 - mean(w) where that is beyond chance, and otherwise 0.

    Weights average 1 if the log could have taken every action that the policy takes. They fall short by the
    share of the policy's choices that it could not, and can exceed 1 only if the propensities are wrong.
    """
    gap = 1 - weights.mean()
    error = np.sqrt(weights.var() / len(weights) + (_typical_weight(weights) / len(weights)) ** 2)
    return float(gap) if abs(gap) > max(_SIGNIFICANT * error, MAX_UNSUPPORTED) else 0.0


def _typical_weight(weights: Array) -> float:
    return float(np.square(weights).sum() / weights.sum()) if weights.any() else 0.0


def reward_bounds(rewards: Array) -> Bounds:
    """Rewards are taken to keep their sign, and to stay within [0, 1] if all logged ones do."""
    low, high = rewards.min(), rewards.max()
    return Bounds(0 if low >= 0 else -np.inf, 1 if 0 <= low <= high <= 1 else 0 if high <= 0 else np.inf)


def contributions(weights: Array, rewards: Array, model: Predictions) -> dict[str, Array]:
    """For each estimator, what each row contributes. Their mean varies as the estimate does."""
    residuals, normalised = rewards - model.logged, (weights * rewards).sum() / weights.sum()
    return {
        "dr": model.policy + weights * residuals,
        "snips": normalised + weights * (rewards - normalised) / weights.mean(),
        "ips": weights * rewards,
        "dm": model.policy + model.influence * residuals,
    }


def estimate(weights: Array, rewards: Array, model: Predictions, unsupported: float = 0.0) -> dict[str, Estimate]:
    """Each estimate with a normal 95% interval, from the variance of its rows' contributions.

    The variance also counts one unseen row of typical weight whose reward is a whole range away, so that a few
    clicks, or none, never give a narrow interval. The unsupported share of choices may have earned anything.
    """
    count, span = len(rewards), float(np.ptp(rewards)) or max(1.0, abs(float(rewards[0])))
    estimates, bounds = {}, reward_bounds(rewards)
    for name, rows in contributions(weights, rewards, model).items():
        value, influence = (model.policy.mean(), np.abs(model.influence)) if name == "dm" else (rows.mean(), weights)
        variance = rows.var() / max(1, count - 1) + (span * _typical_weight(influence) / count) ** 2
        margin = _Z * np.sqrt(variance) + unsupported * (np.abs(rewards).max() if name == "ips" else span)
        estimates[name] = bounds.estimate(float(value), margin)
    direct, robust = estimates["dm"], estimates["dr"]
    if not robust.low <= direct.value <= robust.high:  # The model is biased, which its own variance cannot show.
        estimates["dm"] = Estimate(direct.value, min(direct.low, robust.low), max(direct.high, robust.high))
    return estimates
