"""From members' tallies to each setting's scores."""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.supervised import RANKING_METRICS
from fa_torch.study.intervals import Estimate, mean_and_margin, mean_of
from fa_torch.supervised.metrics import from_tallies

DECISION_METRICS = ("accuracy", "balanced_accuracy", "precision", "recall")  # These depend on the threshold.


def _bounded(name: str, value: float, margin: float) -> Estimate:
    low, high = value - margin, value + margin
    if name != "r2":
        low = max(low, 0.0)
    return Estimate(value, low, high if name in ("mse", "rmse", "log_loss") else min(high, 1.0))


def setting_scores(kind: str, tallies: Array, y_centre: Array | None, margin: float = np.nan) -> dict[str, Estimate]:
    """One setting's train or valid metrics. tallies: (seeds, folds, F), NaN for members that diverged.

    valid pools each seed's folds, but for the ranking metrics; train is the mean over folds. Intervals are
    over seed-averaged folds, or without folds over seeds. margin: of the mse, if it is known otherwise.
    """
    members = from_tallies(tallies, y_centre)
    table = np.array(list(members.values()))
    folds = mean_of(table.transpose(0, 2, 1)) if tallies.shape[1] > 1 else table[:, :, 0]
    values, margins = mean_and_margin(folds)
    if kind == "valid":
        pooled = from_tallies(np.nansum(tallies, axis=1), y_centre)
        means = mean_of(np.array(list(pooled.values())))
        values = np.where([name in RANKING_METRICS for name in members], values, means)
    found = {
        name: _bounded(name, *pair) for name, *pair in zip(members, values.tolist(), margins.tolist(), strict=True)
    }
    if margin == margin:
        found["mse"] = _bounded("mse", found["mse"].value, margin)
    if y_centre is not None:
        found["rmse"] = Estimate(*np.sqrt(found["mse"]).tolist())
    return {f"{kind}_{name}": estimate for name, estimate in found.items()}


def member_scores(kind: str, tallies: Array, y_centre: Array | None) -> dict[str, Array]:
    found = from_tallies(tallies, y_centre)
    return {f"{kind}_{name}": values for name, values in found.items()}
