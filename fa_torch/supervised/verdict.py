"""The winner's test score with its interval, the score of guessing, and both in words."""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.dataset import Dataset
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import number
from fa_torch.study.intervals import Estimate, mean_and_margin
from fa_torch.supervised.metrics import decide, from_tallies, log_probabilities, tally
from fa_torch.supervised.problem import Problem

_Z = 1.959964
RARE = 0.1
WORDS = {"rmse": "RMSE", "r2": "R²", "auc": "AUC"}


class Scored(NamedTuple):
    """Rows that a model did not train on, and its outputs for them."""

    y: Array
    outputs: Array
    source: str  # Such as "test rows".


def scores(y: Array, outputs: Array, problem: Problem, threshold: float) -> dict[str, float]:
    centre = None if problem.data.classes else problem.y_centre
    found = tally(outputs[None], y, centre, np.array([threshold]))
    return {name: float(value[0]) for name, value in from_tallies(found, centre).items()}


def _wilson(share: float, count: float) -> Estimate:
    if not (count > 0 and share == share):
        return Estimate(share)
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    margin = _Z * np.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(share, max(0.0, min(share, middle - margin)), min(1.0, max(share, middle + margin)))


def score_test(test: Dataset, outputs: Array, problem: Problem, threshold: float) -> dict[str, Estimate]:
    """Student's interval for mean losses, and Wilson's for shares. Rows of one group count as fewer."""
    found = scores(test.y, outputs, problem, threshold)
    if test.classes:
        labels = test.y[:, 0].astype(np.int64)
        losses = -log_probabilities(outputs)[np.arange(len(test)), labels]
    else:
        losses = np.square(outputs - test.y).mean(axis=1)
    inflation = 1.0
    if test.groups is not None and losses.var() > 0:
        sums = np.bincount(np.unique(test.groups, return_inverse=True)[1], losses - losses.mean())
        inflation = max(1.0, np.square(sums).sum() / (len(losses) * losses.var()) * len(sums) / max(1, len(sums) - 1))
    mean, margin = (float(value) for value in mean_and_margin(losses))
    # Losses are skewed to the right, so the interval is even on a log scale and not on this one.
    factor = np.exp(min(margin * inflation**0.5 / mean, 50)) if mean > 0 else 1.0
    loss = Estimate(mean, mean / factor, mean * factor)
    if not test.classes:
        left = 1 - found["r2"]
        r2 = Estimate(found["r2"], 1 - left * factor, 1 - left / factor)
        return {"mse": loss, "rmse": Estimate(*np.sqrt(loss).tolist()), "r2": r2}
    counts = np.bincount(labels, minlength=len(test.classes)) / inflation
    evenly = (counts > 0).sum() ** 2 / (1 / counts[counts > 0]).sum()  # What an even mean over classes rests on.
    two = len(counts) == 2
    sizes = {
        "accuracy": counts.sum(),
        "auc": evenly,
        "balanced_accuracy": evenly,
        "precision": decide(outputs, threshold).sum() / inflation if two else evenly,
        "recall": counts[1] if two else evenly,
        "average_precision": counts[1] if two else evenly,
    }
    return {"log_loss": loss} | {name: _wilson(found[name], size) for name, size in sizes.items()}


def guesses(problem: Problem, parts: Array | None, count: int) -> Array:
    """What the mean, or the classes' shares, would output for rows of these parts, or else for test rows."""
    data, splits = problem.data, problem.splits
    rows = splits.train(NON_TEST)
    columns = [
        np.ones(len(rows)),
        *(data.y[rows].T if not data.classes else (data.y[rows, 0] == c for c in range(len(data.classes)))),
    ]
    sums = np.column_stack([np.bincount(splits.part[rows], column) for column in columns])
    if parts is None:
        seen = np.tile(sums.sum(axis=0), (count, 1))
    elif splits.ordered:
        trained = [sums[splits.trains_on(fold, np.arange(len(sums)))].sum(axis=0) for fold in range(splits.n_folds)]
        seen = np.array(trained)[parts - 1]
    else:
        seen = (sums.sum(axis=0) - sums)[parts]
    means: Array = seen[:, 1:] / seen[:, :1]
    if not data.classes:
        return means
    logits: Array = np.log(means.clip(min=1e-13))
    return logits if data.n_out > 1 else logits[:, 1:] - logits[:, :1]


def leading_metrics(problem: Problem, automatic: bool) -> list[str]:
    data = problem.data
    if not data.classes:
        return ["rmse", "r2"]
    if len(data.classes) == 2 and (automatic or data.y.mean() < RARE):
        return ["balanced_accuracy", "recall", "precision", "average_precision"]
    return ["accuracy", "auc"]


def in_words(
    problem: Problem, where: str, found: dict[str, Estimate], guessed: dict[str, float], lead: list[str]
) -> list[str]:
    def said(name: str) -> str:
        value, low, high = found[name]
        interval = f" (95% interval {number(low)} to {number(high)})" if low == low else ""
        return f"{WORDS.get(name, name.replace('_', ' '))} {number(value)}{interval}"

    data = problem.data
    majority = (
        data.classes[np.bincount(data.y[problem.splits.train(NON_TEST), 0].astype(int)).argmax()]
        if data.classes
        else "the mean"
    )
    lead = [name for name in lead if name in found and found[name].value == found[name].value]
    lead = lead or ["accuracy" if data.classes else "rmse"]
    first = WORDS.get(lead[0], lead[0].replace("_", " "))
    return [
        f"{where}: {', '.join(map(said, lead))}.",
        f"Always guessing {majority} gives {first} {number(guessed[lead[0]])}.",
    ]
