"""Scores, by way of tallies that add up over folds.

A regression tally is the count of rows, then for each target the squared error, Σy and Σy².
A classification tally is the count, the log loss, then for each class its hits, its predictions and its
rows, and last the AUC and the average precision, which do not add up.
"""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.constancy import is_constant

_VALUES = 2**21  # Outputs handled at once.


def log_probabilities(logits: Array) -> Array:
    """(..., 1) logits of the second class, or (..., C) of each -> (..., classes)."""
    logits = logits.astype(np.float64)
    if logits.shape[-1] == 1:
        first = np.minimum(-logits, 0) - np.log1p(np.exp(-np.abs(logits)))
        return np.concatenate([first, np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))], axis=-1)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    found: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return found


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


def regression_tally(squared_error: Array, y: Array) -> Array:
    """squared_error: (M, K), and y: (n, K), taken about a centre that all folds share."""
    shared = np.concatenate([y.sum(axis=0), np.square(y).sum(axis=0)])
    return np.column_stack(
        [np.full(len(squared_error), len(y)), squared_error, np.tile(shared, (len(squared_error), 1))]
    )


def class_tally(logits: Array, labels: Array, threshold: Array) -> Array:
    """logits: (M, n, K), labels: (n,) and threshold: (M,)."""
    n_members, n_rows, n_out = logits.shape
    if n_members > 1 and logits.size > _VALUES:
        half = n_members // 2
        return np.concatenate([class_tally(logits[p], labels, threshold[p]) for p in (slice(half), slice(half, None))])
    n_classes = max(2, n_out)
    if n_out == 1:
        margin = logits[..., 0].astype(np.float64) * (2 * labels - 1)
        loss = (np.log1p(np.exp(-np.abs(margin))) - np.minimum(margin, 0)).sum(axis=1)
        ranked = ranking_scores(logits[..., 0], labels == 1)
    else:  # Each class against the rest, averaged over the classes that are there.
        logs = log_probabilities(logits)
        loss = -logs[:, np.arange(n_rows), labels].sum(axis=1)
        ranked = np.mean([ranking_scores(logs[..., c], labels == c) for c in np.unique(labels)], axis=0)
    cells = (decided := decide(logits, threshold[:, None])) + n_classes * np.arange(n_members)[:, None]
    hits, calls = (
        np.bincount(c, minlength=n_members * n_classes).reshape(n_members, -1)
        for c in (cells[decided == labels], cells.ravel())
    )
    rows = np.tile(np.bincount(labels, minlength=n_classes), (n_members, 1))
    return np.column_stack([np.full(n_members, n_rows), loss, hits, calls, rows, ranked])


def tally(outputs: Array, y: Array, y_centre: Array | None, threshold: Array) -> Array:
    """Of M members' outputs (M, n, K) on the same rows. y_centre is None for classification."""
    with np.errstate(all="ignore"):
        if y_centre is None:
            return class_tally(outputs, y[:, 0].astype(np.int64), threshold)
        return regression_tally(np.array([np.square(own - y).sum(axis=0) for own in outputs]), y - y_centre)


def from_tallies(tallies: Array, y_centre: Array | None) -> dict[str, Array]:
    """Each metric, over the leading axes. Several targets, or more than two classes, are averaged evenly."""
    count = tallies[..., 0]
    with np.errstate(all="ignore"):
        if y_centre is not None:
            error, total, squares = np.split(tallies[..., 1:], 3, axis=-1)
            spread = squares - total**2 / count[..., None]
            cancelled = spread <= 1e-12 * squares  # The subtraction has left only its own rounding.
            constant = is_constant(np.sqrt(spread / count[..., None]), total / count[..., None], y_centre)
            unexplained = np.where(cancelled | constant, np.nan, error / spread)
            mse = error.mean(axis=-1) / count
            return {"mse": mse, "rmse": np.sqrt(mse), "r2": 1 - unexplained.mean(axis=-1)}
        hits, calls, rows = np.split(tallies[..., 2:-2], 3, axis=-1)
        present = (rows > 0).sum(axis=-1)
        balanced = (hits / rows.clip(min=1)).sum(axis=-1) / present
        precision = hits / calls.clip(min=1)
        two = hits.shape[-1] == 2
        return {
            "log_loss": tallies[..., 1] / count,
            "accuracy": hits.sum(axis=-1) / count,
            "auc": tallies[..., -2],
            "balanced_accuracy": np.where(present > 1, balanced, np.nan),
            "precision": np.where(rows[..., 1] + calls[..., 1] > 0, precision[..., 1], np.nan)
            if two
            else precision.sum(axis=-1) / present,
            "recall": hits[..., 1] / rows[..., 1] if two else balanced,
            "average_precision": tallies[..., -1],
        }


def best_threshold(logits: Array, labels: Array) -> float:
    """The probability above which calling a row positive gives the best balanced accuracy. Both are (n,)."""
    values, places = np.unique(logits.astype(np.float64), return_inverse=True)
    if len(values) < 2 or labels.all() or not labels.any():
        return 0.5
    positives, negatives = (np.cumsum(np.bincount(places, labels == c)) / (labels == c).sum() for c in (1, 0))
    cut = (negatives - positives)[:-1].argmax()
    return float(1 / (1 + np.exp(-np.clip((values[cut] + values[cut + 1]) / 2, -700, 30))))
