"""Figures that compare a study's settings: fitted curves, coefficient paths and descent paths."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.encoding import standardiser
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import Element, Plot, Series, Surface, TextTable, number
from fa_torch.study.task import StudyResults
from fa_torch.supervised.coefficients import coefficients
from fa_torch.supervised.figures import spaced
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.problem import Job

if TYPE_CHECKING:
    from fa_torch.supervised.task import SupervisedTask

_MOST_CURVES = 10


def row_by_row(job: Job, rows: Array, outputs: Array) -> list[Element]:
    """Leave-one-out on a few rows, one line for each."""
    data = job.problem.data
    if job.config.validation.folds != "loo" or data.classes or len(rows) > 50 or data.y.shape[1] > 1:
        return []
    lines = zip(data.rows[rows], data.y[rows, 0], outputs[:, 0], strict=True)
    cells = [
        [
            str(row),
            number(y),
            number(guess),
            f"{(y - guess) ** 2:.4f}" if abs(y - guess) > 0.01 else number((y - guess) ** 2),
        ]
        for row, y, guess in lines
    ]
    header = ["row left out", "actual", "predicted", "squared error"]
    return [TextTable(name="left_out", title="Validation error, row by row", header=header, rows=cells)]


def _exact_models(task: "SupervisedTask", results: StudyResults, jobs: dict[int, Job]) -> dict[int, Predictor]:
    """These settings, each fitted to all non-test rows."""
    groups: dict[object, list[int]] = {}
    for index, job in jobs.items():
        groups.setdefault(task.method(job).shape(job), []).append(index)
    models = {}
    for name, indices in enumerate(groups.values()):
        own = [jobs[index] for index in indices]
        method = task.method(own[0])
        outcome = results.train_stack(f"figures-{name}", partial(method.refit, own))
        for row, (index, job) in enumerate(zip(indices, own, strict=True)):
            if not outcome["diverged"][row]:
                models[index] = Predictor.of(job, *method.model(job, outcome, row))
    return models


def _fitted_curves(job: Job, models: dict[str, Predictor]) -> Plot:
    data = job.problem.data
    x, y = data.inputs.numbers[:, 0], data.y[:, 0]
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    columns = replace(data.inputs, numbers=grid[:, None], codes=np.empty((len(grid), 0), np.int32))
    some, pad = spaced(len(x), 500), 0.25 * (np.ptp(y) or 1)
    curves = [Series(label=label, x=grid, y=model.outputs(columns)[:, 0]) for label, model in models.items()]
    return Plot(
        name="fitted",
        title="Fitted curves",
        x_label=data.inputs.specs[0].name,
        y_label=data.targets[0].name,
        series=[*curves, Series(label="data", x=x[some], y=y[some], style="data")],
        y_limits=(y.min() - pad, y.max() + pad),
    )


def _coefficient_path(job: Job, key: str, models: dict[float, Predictor]) -> Plot:
    penalties, data = sorted(models), job.problem.data
    features = job.problem.features(job.config, NON_TEST)
    rows = job.problem.splits.train(NON_TEST)
    rows, first = rows[spaced(len(rows))], models[penalties[0]]
    _, gain = standardiser(replace(features, encoder=first.encoder).of(data.inputs, rows), centred=True)
    spread = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
    weights = np.array([next(models[p].module.parameters()).detach().numpy()[0] for p in penalties]) * spread
    names = coefficients(first, data.inputs).terms[-len(spread) :]
    top = np.argsort(-np.abs(weights).mean(axis=0))[:30]
    return Plot(
        name=f"path_{key}",
        title="Coefficient paths",
        caption="Each weight times its term's standard deviation. The ten largest are named.",
        x_label=f"fit.{key}",
        y_label="standardised coefficient",
        series=[
            Series(
                label=names[t] if at < 10 else "", x=penalties, y=weights[:, t], style="line" if at < 10 else "faint"
            )
            for at, t in enumerate(top)
        ],
        log_x=True,
    )


def _descent_paths(task: "SupervisedTask", firsts: dict[int, int]) -> list[Element]:
    """For a line, the way that gradient descent went over the contours of the training loss."""
    drawn = {i: p for i, p in firsts.items() if "path" in task.outcomes[p][0]}
    if not drawn:
        return []
    job, series = task.jobs[next(iter(drawn.values()))], []
    for index, place in list(drawn.items())[:6]:
        outcome, row = task.outcomes[place]
        if not outcome["diverged"][row] and task.jobs[place].problem is job.problem:
            slope, intercept = outcome["path"][row].T
            series.append(Series(label=task.settings[index].label, x=intercept, y=slope, style="marked"))
    if not series:
        return []
    rows = job.problem.splits.train(job.fold)
    design = np.column_stack(
        [np.ones(len(rows)), job.problem.data.inputs.numbers[rows, 0], -job.problem.data.y[rows, 0]]
    )
    design = design[np.isfinite(design).all(axis=1)]
    ends = [np.array([v for line in series for v in getattr(line, axis)]) for axis in "xy"]
    xs, ys = (np.linspace(v.min() - 0.3 * np.ptp(v) - 1e-9, v.max() + 0.3 * np.ptp(v) + 1e-9, 60) for v in ends)
    points = np.stack([*np.meshgrid(xs, ys), np.ones((60, 60))], axis=-1)
    loss = np.einsum("yxi,ij,yxj->yx", points, design.T @ design / len(design), points)
    title = "Descent over the contours of the training loss"
    surface = Surface(x=xs, y=ys, z=loss, style="contour")
    return [
        Plot(
            name="descent",
            title=title,
            caption="Points are epochs.",
            x_label="intercept",
            y_label="slope",
            series=series,
            surface=surface,
        )
    ]


def of_study(task: "SupervisedTask", results: StudyResults, winner: Predictor) -> list[Element]:
    places = task.members_by_setting()
    best = task.jobs[places[results.best][0]]
    data, elements = best.problem.data, list[Element]()
    same = {
        i: task.jobs[own[0]]._replace(fold=NON_TEST)
        for i, own in enumerate(places)
        if task.jobs[own[0]].problem is best.problem
    }
    exact = {index: job for index, job in same.items() if job.config.fit.method == "exact"}
    curve = not data.classes and len(data.inputs.specs) == len(data.inputs.number_names) == data.y.shape[1] == 1
    paths = {}
    for key, other in (("l1", "l2"), ("l2", "l1")):
        rivals = {
            i: j
            for i, j in exact.items()
            if (j.config.model, j.config.data) == (best.config.model, best.config.data) and getattr(j.config.fit, key)
        }
        held = getattr(rivals.get(results.best, next(iter(rivals.values()), best)).config.fit, other)
        if len(line := [i for i, job in rivals.items() if getattr(job.config.fit, other) == held]) >= 3:
            paths[key] = line
    shown = [list(exact)[at] for at in spaced(len(exact), _MOST_CURVES)] if curve else []
    wanted = {*shown, *(index for line in paths.values() for index in line)}
    models = _exact_models(task, results, {index: exact[index] for index in sorted(wanted)})
    if curve:
        curves = {task.settings[index].label: models[index] for index in shown if index in models}
        for place in (p for i in same if i not in exact for p in places[i] if task.jobs[p].fold == NON_TEST):
            if len(curves) < _MOST_CURVES and not results.scores.diverged[place]:
                job, label = task.jobs[place], task.settings[task.members[place].setting].label
                label = f"{label} seed={job.seed}".removeprefix("default ") if task.config.seeds > 1 else label
                curves[label] = Predictor.of(job, *task.method(job).model(job, *task.outcomes[place]))
        elements.append(_fitted_curves(best, curves or {"the saved model": winner}))
        elements += _descent_paths(task, {index: places[index][0] for index in same})
    for key, line in paths.items():
        if solved := {getattr(exact[i].config.fit, key): models[i] for i in line if i in models}:
            elements.append(_coefficient_path(best, key, solved))
    return elements
