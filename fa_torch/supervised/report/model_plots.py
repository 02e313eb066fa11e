"""Plots and tables of the best model: its held-out predictions, its coefficients and its inputs' importance."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.dataset import Dataset
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import Bars, Element, Plot, Series, TextTable, number
from fa_torch.seeds import generator
from fa_torch.supervised.coefficients import Coefficients
from fa_torch.supervised.metrics import decide, log_probabilities, row_losses
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.prepared import FitSpec, PreparedData
from fa_torch.supervised.selection import OutOfFold

_POINTS = 2000
_MOST_SHUFFLED_COLUMNS = 300


class HeldOutPredictions(NamedTuple):
    y: Array
    outputs: Array
    source: str  # Such as "test rows".


def spaced(count: int, most: int = _POINTS) -> Array:
    """At most so many indices in range(count), both ends among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _sweep_threshold(scores: Array, positive: Array) -> tuple[Array, Array]:
    """The true and the false positives, as the threshold falls past each distinct score."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
    ends = ends[spaced(len(ends), 400)]
    hits = np.cumsum(positive[order])[ends]
    return hits, ends + 1 - hits


def _class_curves(scored: HeldOutPredictions, classes: tuple[str, ...], rare: bool) -> list[Element]:
    logs, roc, precision = log_probabilities(scored.outputs), [], []
    for index in [1] if len(classes) == 2 else range(min(len(classes), 10)):
        if (positive := scored.y[:, 0] == index).any() and not positive.all():
            hits, false = _sweep_threshold(scored.outputs[:, 0] if len(classes) == 2 else logs[:, index], positive)
            roc.append(Series(label=classes[index], x=np.append(0, false / false[-1]), y=np.append(0, hits / hits[-1])))
            precision.append(Series(label=classes[index], x=hits / hits[-1], y=hits / (hits + false)))
    roc.append(Series(label="chance", x=[0, 1], y=[0, 1], style="guide"))
    title, axes = f"ROC curve on {scored.source}", ("false positive rate", "true positive rate")
    plots: list[Element] = [Plot(name="roc", title=title, x_label=axes[0], y_label=axes[1], series=roc)]
    if rare:
        title = f"Precision against recall on {scored.source}"
        plots.append(
            Plot(name="precision_recall", title=title, x_label="recall", y_label="precision", series=precision)
        )
    return plots


def _predicted_against_actual(scored: HeldOutPredictions, index: int, target: str) -> Plot:
    some = spaced(len(scored.y))
    actual, title = scored.y[some, index], f"Predicted against actual on {scored.source}"
    ends = [actual.min(), actual.max()]
    series = [Series(x=actual, y=scored.outputs[some, index], style="points"), Series(x=ends, y=ends, style="guide")]
    return Plot(name=f"predicted_{index}", title=title, x_label=f"actual {target}", y_label="predicted", series=series)


def prediction_plots(scored: HeldOutPredictions, model: Predictor, rare: bool) -> list[Element]:
    if not (classes := model.class_names):
        return [_predicted_against_actual(scored, index, target.name) for index, target in enumerate(model.targets[:4])]
    decided = decide(scored.outputs, model.threshold)
    count = len(classes)
    cells = np.bincount(scored.y[:, 0].astype(int) * count + decided, minlength=count**2).reshape(count, count)
    confusion = TextTable(
        name="confusion",
        title=f"Confusion matrix on {scored.source}",
        header=["actual \\ predicted", *classes[:40]],
        rows=[[name, *(f"{cell:,}" for cell in row[:40])] for name, row in zip(classes[:40], cells, strict=False)],
    )
    return [confusion, *_class_curves(scored, classes, rare)]


def leave_one_out_table(spec: FitSpec, found: OutOfFold) -> list[Element]:
    """A line for each row, if there are few."""
    if spec.config.validation.folds != "loo" or spec.data.classes or len(found.rows) > 50 or found.y.shape[1] > 1:
        return []
    cells = []
    for row, y, predicted in zip(spec.data.rows[found.rows], found.y[:, 0], found.outputs[:, 0], strict=True):
        error = (y - predicted) ** 2
        cells.append([str(row), number(y), number(predicted), f"{error:.4f}" if error > 1e-4 else number(error)])
    header = ["row left out", "actual", "predicted", "squared error"]
    return [TextTable(name="left_out", title="Validation error, row by row", header=header, rows=cells)]


def coefficient_table(found: Coefficients) -> TextTable:
    rows = [[term, *(f"{value:.6g}" for value in found.values[at, :10])] for at, term in enumerate(found.terms[:100])]
    caption = "In the data's own units." + (" coefficients.csv has them all." if len(found.terms) > 100 else "")
    header = ["term", *found.outputs[:10]]
    return TextTable(name="coefficients", title="Coefficients", header=header, rows=rows, caption=caption)


def importance(model: Predictor, prepared: PreparedData, test: Dataset | None) -> list[Element]:
    """How much the loss rises when one column is shuffled."""
    if not (prepared.data.has_columns and 1 < len(model.inputs) <= _MOST_SHUFFLED_COLUMNS):
        return []
    rows = prepared.splits.train(NON_TEST) if test is None else np.arange(len(test))
    data = (test or prepared.data).take(rows[spaced(len(rows), 1000)])
    repeats = int(np.clip(1000 // len(data), 1, 5))
    order = np.concatenate([generator(prepared.seed, f"importance {i}").permutation(len(data)) for i in range(repeats)])
    data = data.take(np.tile(np.arange(len(data)), repeats))

    def loss(**shuffled: Array) -> float:
        outputs = model.outputs(replace(data.inputs, **shuffled))  # type: ignore[arg-type]
        return float(row_losses(outputs, data.y, bool(data.classes)).mean() ** (1 if data.classes else 0.5))

    base, rises = loss(), {}
    for field, names in (("numbers", data.inputs.number_names), ("codes", data.inputs.category_names)):
        for index, name in enumerate(names):
            values = getattr(data.inputs, field).copy()
            values[:, index] = values[order, index]
            rises[name] = loss(**{field: values}) - base
    top = sorted(rises, key=lambda name: -rises[name])[:15]
    return [
        Bars(
            name="importance",
            title="Permutation importance",
            caption=f"Measured on {'training' if test is None else 'test'} rows. Columns that agree hide each other.",
            x_label=f"rise in {'log loss' if data.classes else 'RMSE'} when the column is shuffled",
            labels=top,
            values=[rises[name] for name in top],
        )
    ]
