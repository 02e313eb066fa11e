"""Figures that compare a study's settings: fitted curves, coefficient paths and descent paths."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fa_torch.data.encoding import standardiser
from fa_torch.data.splits import NON_TEST
from fa_torch.report.elements import Element, Plot, Series, Surface
from fa_torch.study.task import StudyResults
from fa_torch.supervised.coefficients import term_names
from fa_torch.supervised.methods.base import TrainedMember, train_extra
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.prepared import FitSpec
from fa_torch.supervised.report.model_plots import spaced

_MOST_CURVES = 10


def _exact_models(members: dict[int, TrainedMember], results: StudyResults) -> dict[int, Predictor]:
    """By index, the settings of these members, each fitted to all non-test rows."""
    specs, stacks = {index: own.spec._replace(fold=NON_TEST) for index, own in members.items()}, defaultdict(list)
    for index, spec in specs.items():
        stacks[members[index].method.stack_key(spec)].append(index)
    models = {}
    for name, indices in enumerate(stacks.values()):
        method = members[indices[0]].method
        fitted = train_extra(results, f"figures-{name}", method, method.refit, [specs[index] for index in indices])
        for index, (spec, _, result) in zip(indices, fitted, strict=True):
            if not result.status:
                models[index] = Predictor.of(spec, method.model(spec, result))
    return models


def _fitted_curves(spec: FitSpec, models: dict[str, Predictor]) -> Plot:
    data = spec.data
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


def _coefficient_path(spec: FitSpec, key: str, models: dict[float, Predictor]) -> Plot:
    penalties, data = sorted(models), spec.data
    features = spec.prepared.features(spec.config, NON_TEST)
    rows = spec.splits.train(NON_TEST)
    rows, first = rows[spaced(len(rows))], models[penalties[0]]
    _, gain = standardiser(replace(features, encoder=first.encoder).of(data.inputs, rows), centred=True)
    spread = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
    weights = np.array([next(models[p].module.parameters()).detach().numpy()[0] for p in penalties]) * spread
    names = term_names(first, data.inputs)[1:]
    top = np.argsort(-np.abs(weights).mean(axis=0))[:30]
    series = [Series(label=names[term], x=penalties, y=weights[:, term]) for term in top[:10]]
    return Plot(
        name=f"path_{key}",
        title="Coefficient paths",
        caption="Each weight times its term's standard deviation. The ten largest are named.",
        x_label=f"fit.{key}",
        y_label="standardised coefficient",
        series=series + [Series(x=penalties, y=weights[:, term], style="faint") for term in top[10:]],
        log_x=True,
    )


def _descent_paths(members: dict[str, TrainedMember]) -> list[Element]:
    """For a line, the path of gradient descent over the contours of the training loss. members: by label."""
    drawn = {label: member for label, member in members.items() if member.result.path.size}
    series = [
        Series(label=label, x=result.path[:, 1], y=result.path[:, 0], style="marked")
        for label, (_, _, result) in list(drawn.items())[:6]
        if not result.status
    ]
    if not series:
        return []
    spec = next(iter(drawn.values())).spec
    rows = spec.splits.train(spec.fold)
    design = np.column_stack([np.ones(len(rows)), spec.data.inputs.numbers[rows, 0], -spec.data.y[rows, 0]])
    design = design[np.isfinite(design).all(axis=1)]
    ends = [np.array([v for line in series for v in getattr(line, axis)]) for axis in "xy"]
    xs, ys = (np.linspace(v.min() - 0.3 * np.ptp(v) - 1e-9, v.max() + 0.3 * np.ptp(v) + 1e-9, 60) for v in ends)
    points = np.stack([*np.meshgrid(xs, ys), np.ones((60, 60))], axis=-1)
    loss = np.einsum("yxi,ij,yxj->yx", points, design.T @ design / len(design), points)
    title, surface = "Descent over the contours of the training loss", Surface(x=xs, y=ys, z=loss, style="contour")
    plot = Plot(name="descent", title=title, x_label="intercept", y_label="slope", series=series, surface=surface)
    plot.caption = "Points are epochs."
    return [plot]


def _penalty_path(exact: dict[int, TrainedMember], best: int, spec: FitSpec, key: str) -> dict[float, int]:
    """By their penalty `key`, the settings that differ from the best one in nothing else, if there are several."""
    other, shared = "l2" if key == "l1" else "l1", (spec.config.model, spec.config.data)
    fits = {
        i: own.spec.config.fit for i, own in exact.items() if (own.spec.config.model, own.spec.config.data) == shared
    }
    fits = {index: fit for index, fit in fits.items() if getattr(fit, key)}
    held = getattr(fits.get(best, next(iter(fits.values()), spec.config.fit)), other)
    path = {getattr(fit, key): index for index, fit in fits.items() if getattr(fit, other) == held}
    return path if len(path) >= 3 else {}


def sweep_plots(
    labels: list[str], trained: list[list[TrainedMember]], results: StudyResults, saved: Predictor
) -> list[Element]:
    """labels and trained: of each setting. Only those that read the best one's data are drawn."""
    best, elements = trained[results.best][0].spec, list[Element]()
    if not best.data.has_columns:
        return []
    firsts = {index: own[0] for index, own in enumerate(trained) if own[0].spec.prepared is best.prepared}
    exact = {index: member for index, member in firsts.items() if member.spec.config.fit.method == "exact"}
    inputs = best.data.inputs
    is_curve = not best.data.classes and len(inputs.specs) == len(inputs.number_names) == best.data.y.shape[1] == 1
    paths = {key: _penalty_path(exact, results.best, best, key) for key in ("l1", "l2")}
    shown = [list(exact)[at] for at in spaced(len(exact), _MOST_CURVES)] if is_curve else []
    wanted = {*shown, *paths["l1"].values(), *paths["l2"].values()}
    models = _exact_models({index: exact[index] for index in sorted(wanted)}, results)
    if is_curve:
        curves = {labels[index]: models[index] for index in shown if index in models}
        for label, (spec, method, result) in ((labels[i], own) for i in firsts if i not in exact for own in trained[i]):
            if spec.fold == NON_TEST and len(curves) < _MOST_CURVES and not result.diverged:
                label = f"{label} seed={spec.seed}".removeprefix("default ") if spec.config.seeds > 1 else label
                curves[label] = Predictor.of(spec, method.model(spec, result))
        elements.append(_fitted_curves(best, curves or {"the saved model": saved}))
        elements += _descent_paths({labels[index]: member for index, member in firsts.items()})
    for key, path in paths.items():
        if solved := {penalty: models[index] for penalty, index in path.items() if index in models}:
            elements.append(_coefficient_path(best, key, solved))
    return elements
