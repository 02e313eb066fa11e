"""The best setting's test scores with their intervals, the scores of a constant baseline, and both in words."""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.dataset import Dataset
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import number
from fa_torch.study.intervals import Estimate, mean_and_margin
from fa_torch.supervised.metrics import decide, metric_sums, metrics_from, row_losses
from fa_torch.supervised.prepared import PreparedData

_Z = 1.959964
RARE = 0.1
WORDS = {"rmse": "RMSE", "r2": "R²", "auc": "AUC"}


def _scores(y: Array, outputs: Array, prepared: PreparedData, threshold: float) -> dict[str, float]:
    sums = metric_sums(outputs[None], y, prepared.y_centre, np.array([threshold]))
    return {name: float(value[0]) for name, value in metrics_from(sums, prepared.y_centre).items()}


def _wilson(share: float, count: float) -> Estimate:
    if not (count > 0 and share == share):
        return Estimate(share)
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    margin = _Z * np.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(share, max(0.0, min(share, middle - margin)), min(1.0, max(share, middle + margin)))


def score_test(test: Dataset, outputs: Array, prepared: PreparedData, threshold: float) -> dict[str, Estimate]:
    """Student's interval for mean losses, and Wilson's for shares. Both are widened by the groups' design effect."""
    found, losses = _scores(test.y, outputs, prepared, threshold), row_losses(outputs, test.y, bool(test.classes))
    design_effect = 1.0
    if test.groups is not None and losses.var() > 0:
        sums = np.bincount(np.unique(test.groups, return_inverse=True)[1], losses - losses.mean())
        design_effect = max(
            1.0, np.square(sums).sum() / (len(losses) * losses.var()) * len(sums) / max(1, len(sums) - 1)
        )
    mean, margin = (float(value) for value in mean_and_margin(losses))
    # Losses are skewed to the right, so the interval is even on a log scale and not on this one.
    factor = np.exp(min(margin * design_effect**0.5 / mean, 50)) if mean > 0 else 1.0
    loss = Estimate(mean, mean / factor, mean * factor)
    if not test.classes:
        left = 1 - found["r2"]
        r2 = Estimate(found["r2"], 1 - left * factor, 1 - left / factor)
        return {"mse": loss, "rmse": Estimate(*np.sqrt(loss).tolist()), "r2": r2}
    counts = np.bincount(test.y[:, 0].astype(np.int64), minlength=len(test.classes)) / design_effect
    macro_size = (counts > 0).sum() ** 2 / (1 / counts[counts > 0]).sum()  # The sample size of a macro average.
    two = len(counts) == 2
    sizes = {
        "accuracy": counts.sum(),
        "auc": macro_size,
        "balanced_accuracy": macro_size,
        "precision": decide(outputs, threshold).sum() / design_effect if two else macro_size,
        "recall": counts[1] if two else macro_size,
        "average_precision": counts[1] if two else macro_size,
    }
    return {"log_loss": loss} | {name: _wilson(found[name], size) for name, size in sizes.items()}


def baseline_scores(prepared: PreparedData, y: Array, parts: Array | None) -> dict[str, float]:
    """Of predicting the training rows' mean, or their classes' shares. parts: of validated rows; None for test rows."""
    data, splits = prepared.data, prepared.splits
    rows = splits.train(NON_TEST)
    columns = (data.y[rows, 0] == label for label in range(len(data.classes))) if data.classes else data.y[rows].T
    sums = np.column_stack([np.bincount(splits.part[rows], column) for column in (None, *columns)])
    if parts is None:
        seen = np.tile(sums.sum(axis=0), (len(y), 1))
    elif splits.ordered:
        trained = [sums[splits.trains_on(fold, np.arange(len(sums)))].sum(axis=0) for fold in range(splits.n_folds)]
        seen = np.array(trained)[parts - 1]
    else:
        seen = (sums.sum(axis=0) - sums)[parts]
    outputs = seen[:, 1:] / seen[:, :1]
    if data.classes:
        logits = np.log(outputs.clip(min=1e-13))
        outputs = logits if data.n_out > 1 else logits[:, 1:] - logits[:, :1]
    return _scores(y, outputs, prepared, 0.5)


def leading_metrics(data: Dataset, automatic: bool) -> list[str]:
    if not data.classes:
        return ["rmse", "r2"]
    if len(data.classes) == 2 and (automatic or data.y.mean() < RARE):
        return ["balanced_accuracy", "recall", "precision", "average_precision"]
    return ["accuracy", "auc"]


def in_words(
    prepared: PreparedData, where: str, found: dict[str, Estimate], baseline: dict[str, float], lead: list[str]
) -> list[str]:
    def described(name: str) -> str:
        value, low, high = found[name]
        interval = f" (95% interval {number(low)} to {number(high)})" if low == low else ""
        return f"{WORDS.get(name, name.replace('_', ' '))} {number(value)}{interval}"

    data, rows = prepared.data, prepared.splits.train(NON_TEST)
    majority = data.classes[np.bincount(data.y[rows, 0].astype(int)).argmax()] if data.classes else "the mean"
    lead = [name for name in lead if name in found and found[name].value == found[name].value]
    lead = lead or ["accuracy" if data.classes else "rmse"]
    first = WORDS.get(lead[0], lead[0].replace("_", " "))
    scores = f"{where}: {', '.join(map(described, lead))}."
    return [scores, f"Always guessing {majority} gives {first} {number(baseline[lead[0]])}."]
