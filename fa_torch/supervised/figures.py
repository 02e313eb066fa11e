"""The report's view of the winner: how its predictions fare, and what it relies on."""

from dataclasses import replace

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.dataset import Dataset
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import Bars, Element, Plot, Series, TextTable
from fa_torch.seeds import generator
from fa_torch.supervised.coefficients import Coefficients
from fa_torch.supervised.metrics import log_probabilities
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.problem import Problem
from fa_torch.supervised.verdict import Scored

_POINTS = 2000
_MOST_SHUFFLED_COLUMNS = 300


def spaced(count: int, most: int = _POINTS) -> Array:
    """At most so many places in range(count), both ends among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _sweep_threshold(scores: Array, positive: Array) -> tuple[Array, Array]:
    """The true and the false positives, as the threshold falls past each distinct score."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
    ends = ends[spaced(len(ends), 400)]
    hits = np.cumsum(positive[order])[ends]
    return hits, ends + 1 - hits


def _class_curves(scored: Scored, classes: tuple[str, ...], rare: bool) -> list[Element]:
    logs, roc, precision = log_probabilities(scored.outputs), [], []
    for place in [1] if len(classes) == 2 else range(min(len(classes), 10)):
        if (positive := scored.y[:, 0] == place).any() and not positive.all():
            hits, false = _sweep_threshold(scored.outputs[:, 0] if len(classes) == 2 else logs[:, place], positive)
            roc.append(Series(label=classes[place], x=np.append(0, false / false[-1]), y=np.append(0, hits / hits[-1])))
            precision.append(Series(label=classes[place], x=hits / hits[-1], y=hits / (hits + false)))
    chance = Series(label="chance", x=[0, 1], y=[0, 1], style="guide")
    plots: list[Element] = [
        Plot(
            name="roc",
            title=f"ROC curve on {scored.source}",
            x_label="false positive rate",
            y_label="true positive rate",
            series=[*roc, chance],
        )
    ]
    if rare:
        plots.append(
            Plot(
                name="precision_recall",
                title=f"Precision against recall on {scored.source}",
                x_label="recall",
                y_label="precision",
                series=precision,
            )
        )
    return plots


def quality(scored: Scored, model: Predictor, decided: Array, rare: bool) -> list[Element]:
    classes = model.class_names
    if not classes:
        some, plots = spaced(len(scored.y)), list[Element]()
        for place, spec in enumerate(model.targets[:4]):
            actual = scored.y[some, place]
            ends = [actual.min(), actual.max()]
            series = [
                Series(x=actual, y=scored.outputs[some, place], style="points"),
                Series(x=ends, y=ends, style="guide"),
            ]
            title = f"Predicted against actual on {scored.source}"
            plots.append(
                Plot(
                    name=f"predicted_{place}",
                    title=title,
                    x_label=f"actual {spec.name}",
                    y_label="predicted",
                    series=series,
                )
            )
        return plots
    count = len(classes)
    cells = np.bincount(scored.y[:, 0].astype(int) * count + decided, minlength=count**2).reshape(count, count)
    confusion = TextTable(
        name="confusion",
        title=f"Confusion matrix on {scored.source}",
        header=["actual \\ predicted", *classes[:40]],
        rows=[[name, *(f"{cell:,}" for cell in row[:40])] for name, row in zip(classes[:40], cells, strict=False)],
    )
    return [confusion, *_class_curves(scored, classes, rare)]


def coefficient_sheet(found: Coefficients) -> TextTable:
    rows = [
        [term, *(f"{value:.6g}" for value in row[:10])]
        for term, row in zip(found.terms[:100], found.values, strict=False)
    ]
    caption = "In the data's own units." + (" coefficients.csv has them all." if len(found.terms) > 100 else "")
    return TextTable(
        name="coefficients", title="Coefficients", header=["term", *found.outputs[:10]], rows=rows, caption=caption
    )


def importance(model: Predictor, problem: Problem, test: Dataset | None) -> list[Element]:
    """How much the loss rises when one column is shuffled."""
    if not 1 < len(model.inputs) <= _MOST_SHUFFLED_COLUMNS:
        return []
    rows = problem.splits.train(NON_TEST) if test is None else np.arange(len(test))
    data = (test or problem.data).take(rows[spaced(len(rows), 1000)])
    repeats = int(np.clip(1000 // len(data), 1, 5))
    order = np.concatenate([generator(problem.seed, f"importance {i}").permutation(len(data)) for i in range(repeats)])
    data = data.take(np.tile(np.arange(len(data)), repeats))

    def loss(**shuffled: Array) -> float:
        outputs = model.outputs(replace(data.inputs, **shuffled))  # type: ignore[arg-type]
        if data.classes:
            return float(-log_probabilities(outputs)[np.arange(len(data)), data.y[:, 0].astype(int)].mean())
        return float(np.sqrt(np.square(outputs - data.y).mean()))

    base, rises = loss(), {}
    for field, names in (("numbers", data.inputs.number_names), ("codes", data.inputs.category_names)):
        for place, name in enumerate(names):
            values = getattr(data.inputs, field).copy()
            values[:, place] = values[order, place]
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
