"""From members' results to the scores by which settings are compared, and to a decision threshold."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.supervised import RANKING_METRICS
from fa_torch.study.intervals import Bounds, Estimate, block_means, mean_and_margin, mean_of
from fa_torch.supervised.methods.base import TrainedMember
from fa_torch.supervised.metrics import best_threshold, metric_sums, metrics_from

_DECISION_METRICS = ("accuracy", "balanced_accuracy", "precision", "recall")  # These depend on the threshold.
_THRESHOLD_FOLDS = 10  # More folds than this share their thresholds.


class OutOfFold(NamedTuple):
    rows: Array  # Rising.
    folds: Array
    y: Array
    outputs: Array


def by_seed(members: Sequence[TrainedMember]) -> list[list[TrainedMember]]:
    return [list(own) for _, own in groupby(members, lambda member: member.spec.seed)]


def out_of_fold(members: Sequence[TrainedMember]) -> OutOfFold:
    """The predictions of members of one setting and seed."""
    spec, _, result = members[0]
    if result.left_out.size:
        left_out = spec.splits.train(spec.fold)
        return OutOfFold(left_out, np.arange(len(left_out)), y := spec.data.y[left_out], y - result.left_out.T)
    valid = [spec.splits.valid(member.spec.fold) for member in members]
    outputs = np.concatenate([m.result.valid_outputs[: len(own)] for m, own in zip(members, valid, strict=True)])
    folds = np.repeat([member.spec.fold for member in members], list(map(len, valid)))
    order = np.argsort(rows := np.concatenate(valid), kind="stable")
    return OutOfFold(rows[order], folds[order], spec.data.y[rows[order]], outputs[order])


def threshold_of(members: Sequence[TrainedMember]) -> float:
    """A setting's threshold. For `auto`, the median over seeds of the best one on out-of-fold predictions."""
    if (threshold := members[0].spec.config.threshold) != "auto":
        return threshold
    seeds = map(out_of_fold, by_seed(members))
    return float(np.median([best_threshold(own.outputs[:, 0], own.y[:, 0]) for own in seeds]))


def _sums_at_chosen_threshold(members: Sequence[TrainedMember]) -> list[Array]:
    """For members of one seed, each fold's sums at the threshold that the other folds choose."""
    _, folds, y, outputs = out_of_fold(members)
    others = [folds % _THRESHOLD_FOLDS != fold for fold in range(min(len(members), _THRESHOLD_FOLDS))]
    thresholds = np.array([best_threshold(outputs[some, 0], y[some, 0]) for some in others])
    return [
        metric_sums(outputs[None, folds == fold], y[folds == fold], None, thresholds[[fold % _THRESHOLD_FOLDS]])[0]
        for fold in range(len(members))
    ]


def metric_bounds(name: str) -> Bounds:
    return Bounds(high=1) if name == "r2" else Bounds(0) if name in ("mse", "rmse", "log_loss") else Bounds(0, 1)


def _estimates(members: dict[str, Array], pooled: dict[str, Array], mse_margin: float) -> dict[str, Estimate]:
    """members: by metric, (seeds, folds). pooled: by metric, (seeds,) values that replace the mean over folds.

    Intervals are over seed-averaged folds, or without folds over seeds. mse_margin: NaN unless known otherwise.
    """
    table = np.array(list(members.values()))
    values, margins = mean_and_margin(mean_of(table.transpose(0, 2, 1)) if table.shape[2] > 1 else table[:, :, 0])
    if pooled:
        means = mean_of(np.array(list(pooled.values())))
        values = np.where([name in RANKING_METRICS for name in members], values, means)
    found = {
        name: metric_bounds(name).estimate(*pair)
        for name, *pair in zip(members, values.tolist(), margins.tolist(), strict=True)
    }
    if mse_margin == mse_margin:
        found["mse"] = metric_bounds("mse").estimate(found["mse"].value, mse_margin)
    if "mse" in found:
        found["rmse"] = Estimate(*np.sqrt(found["mse"]).tolist())
    return found


def score_setting(members: Sequence[TrainedMember]) -> tuple[dict[str, Estimate], dict[str, Array]]:
    """By metric, the setting's estimate and each member's value. Members that diverged are left out."""
    (prepared, config, _, _), seeds = members[0].spec, by_seed(members)
    rows = {"valid": [member.result.valid_sums for member in members]} if config.validation.folds else {}
    rows["train"] = [member.result.train_sums for member in members]
    if config.threshold == "auto":
        rows["valid"] = [sums for own in seeds for sums in _sums_at_chosen_threshold(own)]
    diverged, known = np.array([member.result.diverged for member in members]), config.metrics()
    estimates, values = {}, {}
    for kind, own in rows.items():
        sums = np.where(diverged[:, None], np.nan, own).reshape(len(seeds), len(seeds[0]), -1)
        each = metrics_from(sums, prepared.y_centre)
        pooled = metrics_from(np.nansum(sums, axis=1), prepared.y_centre) if kind == "valid" else {}
        for name, estimate in _estimates(each, pooled, members[0].result.valid_margin if pooled else np.nan).items():
            if kind == "train" and config.threshold == "auto" and name in _DECISION_METRICS:
                values[f"train_{name}"] = np.full(len(members), np.nan)  # Summed before the threshold was known.
            elif f"{kind}_{name}" in known:
                estimates[f"{kind}_{name}"], values[f"{kind}_{name}"] = estimate, each[name].ravel()
    return estimates, values


def fold_scores(
    select: str, members: Sequence[TrainedMember], values: Mapping[str, Array], found: Mapping[str, Estimate]
) -> Array:
    """One setting's selecting metric in each fold, averaged over seeds. values: by metric, of each member.

    A fold may have a single row, so RMSE and R² are taken as linear in the mse about its pooled value.
    """
    kind, _, name = select.partition("_")
    metric = f"{kind}_mse" if name in ("rmse", "r2") else select
    if members[0].spec.fold >= 0:
        scores = block_means(mean_of(values[metric].reshape(len(by_seed(members)), -1).T))
    else:
        scores = members[0].result.block_errors if kind == "valid" else np.empty(0)
    if metric == select:
        return scores
    value, mse = found[select].value, max(found[metric].value, 1e-300)
    return value + (scores - mse) * (value / 2 if name == "rmse" else value - 1) / mse
