"""Metrics, computed from sums over rows, so that the folds' sums can be pooled.

One model's sums are a row of floats, which is how checkpoints store them. `as_records` names its parts.
"""

from functools import cache

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.constancy import is_constant

_VALUES = 2**21  # Outputs handled at once.


def log_probabilities(logits: Array) -> Array:
    """(..., 1) logits of the second class, or (..., C) of each -> (..., classes)."""
    logits = logits.astype(np.float64)
    if logits.shape[-1] == 1:
        return np.asarray(np.minimum(logits * [-1, 1], 0) - np.log1p(np.exp(-np.abs(logits))))
    shifted = logits - logits.max(axis=-1, keepdims=True)
    found: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return found


def probabilities(logits: Array) -> Array:
    return np.asarray(np.exp(log_probabilities(logits)))


def decide(logits: Array, threshold: Array | float) -> Array:
    """The predicted class. (..., n, K) -> (..., n). The threshold, a probability, applies to two classes."""
    if logits.shape[-1] > 1:
        return np.asarray(logits.argmax(axis=-1))
    return np.asarray(logits[..., 0] > np.log(threshold) - np.log1p(-threshold), dtype=np.int64)


def ranking_scores(scores: Array, positive: Array) -> Array:
    """AUC, where a tie counts half, and average precision. (M, n) and (n,) -> (M, 2)."""
    found = np.full((len(scores), 2), np.nan)
    if positive.all() or not positive.any():
        return found
    for row, hits, others in zip(found, np.sort(scores[:, positive]), np.sort(scores[:, ~positive]), strict=True):
        below = others.searchsorted(hits, "left")
        row[0] = (below.sum() + others.searchsorted(hits, "right").sum()) / (2 * len(hits) * len(others))
        as_high = len(hits) - hits.searchsorted(hits, "left")
        row[1] = (as_high / (as_high + len(others) - below)).sum() / len(hits)
    return found


@cache
def _record_type(width: int, classify: bool) -> np.dtype[np.void]:
    if classify:  # The last two are not sums, and cannot be pooled.
        per_class = [(name, float, ((width - 4) // 3,)) for name in ("correct", "predicted", "actual")]
        return np.dtype([("n_rows", float), ("loss", float, (1,)), *per_class, ("auc", float), ("ap", float)])
    return np.dtype([("n_rows", float), *((name, float, ((width - 1) // 3,)) for name in ("loss", "y", "y_squared"))])


def as_records(sums: Array, classify: bool) -> Array:
    """A view of (..., F) floats as (...) records."""
    return sums.view(_record_type(sums.shape[-1], classify))[..., 0]


def regression_sums(squared_error: Array, y: Array) -> Array:
    """squared_error: (M, K), and y: (n, K), taken about a centre that all folds share."""
    own = as_records(sums := np.empty((len(squared_error), 1 + 3 * y.shape[1])), classify=False)
    own["n_rows"], own["loss"], own["y"], own["y_squared"] = len(y), squared_error, y.sum(0), np.square(y).sum(0)
    return sums


def _class_sums(logits: Array, labels: Array, threshold: Array) -> Array:
    """logits: (M, n, K), labels: (n,) and threshold: (M,)."""
    n_members, n_rows, n_out = logits.shape
    if n_members > 1 and logits.size > _VALUES:
        half = n_members // 2
        return np.concatenate([_class_sums(logits[p], labels, threshold[p]) for p in (slice(half), slice(half, None))])
    n_classes = max(2, n_out)
    if n_out == 1:
        margin = logits[..., 0].astype(np.float64) * (2 * labels - 1)
        loss = (np.log1p(np.exp(-np.abs(margin))) - np.minimum(margin, 0)).sum(axis=1)
        ranked = ranking_scores(logits[..., 0], labels == 1)
    else:  # Each class against the rest, averaged over the classes that are there.
        logs = log_probabilities(logits)
        loss = -logs[:, np.arange(n_rows), labels].sum(axis=1)
        ranked = np.mean([ranking_scores(logs[..., c], labels == c) for c in np.unique(labels)], axis=0)
    own = as_records(sums := np.empty((n_members, 4 + 3 * n_classes)), classify=True)
    own["n_rows"], own["loss"], (own["auc"], own["ap"]) = n_rows, loss[:, None], ranked.T
    own["actual"] = np.bincount(labels, minlength=n_classes)
    cells = (decided := decide(logits, threshold[:, None])) + n_classes * np.arange(n_members)[:, None]
    for name, counted in (("correct", cells[decided == labels]), ("predicted", cells.ravel())):
        own[name] = np.bincount(counted, minlength=n_members * n_classes).reshape(n_members, -1)
    return sums


@np.errstate(all="ignore")
def metric_sums(outputs: Array, y: Array, y_centre: Array | None, threshold: Array) -> Array:
    """(M, F), of M members' outputs (M, n, K) on the same rows. y_centre is None for classification."""
    if y_centre is None:
        return _class_sums(outputs, y[:, 0].astype(np.int64), threshold)
    return regression_sums(np.array([np.square(own - y).sum(axis=0) for own in outputs]), y - y_centre)


@np.errstate(all="ignore")
def metrics_from(sums: Array, y_centre: Array | None) -> dict[str, Array]:
    """Each metric, over the leading axes. Several targets, or more than two classes, are averaged evenly."""
    own = as_records(sums, classify=y_centre is None)
    n_rows, mean_loss = own["n_rows"][..., None], own["loss"].mean(axis=-1) / own["n_rows"]
    if y_centre is not None:
        variation = own["y_squared"] - own["y"] ** 2 / n_rows
        cancelled = variation <= 1e-12 * own["y_squared"]  # The subtraction has left only its own rounding.
        constant = is_constant(np.sqrt(variation / n_rows), own["y"] / n_rows, y_centre)
        unexplained = np.where(cancelled | constant, np.nan, own["loss"] / variation)
        return {"mse": mean_loss, "rmse": np.sqrt(mean_loss), "r2": 1 - unexplained.mean(axis=-1)}
    correct, predicted, actual = own["correct"], own["predicted"], own["actual"]
    n_present, precisions = (actual > 0).sum(axis=-1), correct / predicted.clip(min=1)
    balanced = (correct / actual.clip(min=1)).sum(axis=-1) / n_present
    precision, recall = precisions.sum(axis=-1) / n_present, balanced
    if correct.shape[-1] == 2:  # Of the positive class.
        precision = np.where(actual[..., 1] + predicted[..., 1] > 0, precisions[..., 1], np.nan)
        recall = correct[..., 1] / actual[..., 1]
    return {
        "log_loss": mean_loss,
        "accuracy": correct.sum(axis=-1) / own["n_rows"],
        "auc": own["auc"],
        "balanced_accuracy": np.where(n_present > 1, balanced, np.nan),
        "precision": precision,
        "recall": recall,
        "average_precision": own["ap"],
    }


def row_losses(outputs: Array, y: Array, classify: bool) -> Array:
    """(n,): the cross-entropy, or the squared error averaged over targets."""
    if classify:
        return np.asarray(-log_probabilities(outputs)[np.arange(len(y)), y[:, 0].astype(np.int64)])
    return np.asarray(np.square(outputs - y).mean(axis=1))


def best_threshold(logits: Array, labels: Array) -> float:
    """The probability above which calling a row positive gives the best balanced accuracy. Both are (n,)."""
    values, indices = np.unique(logits.astype(np.float64), return_inverse=True)
    if len(values) < 2 or labels.all() or not labels.any():
        return 0.5
    positives, negatives = (np.cumsum(np.bincount(indices, labels == c)) / (labels == c).sum() for c in (1, 0))
    cut = (negatives - positives)[:-1].argmax()
    return float(1 / (1 + np.exp(-np.clip((values[cut] + values[cut + 1]) / 2, -700, 30))))
