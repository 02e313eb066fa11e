"""The plots of a search: the selecting metric against each swept key, and where halving stopped each setting."""

from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.report.elements import Plot, Series, spans_decades
from fa_torch.study.ranking import selecting_values, swept_keys
from fa_torch.study.results import Scores
from fa_torch.study.task import Task

_MOST_CHOICES = 20


def sampled_ranges(task: Task[Any]) -> dict[str, dict[str, Any]]:
    sweep = task.study.resolved.get("sweep", [])
    grids = sweep if isinstance(sweep, list) else [sweep]
    return {name: spec for grid in grids for name, spec in grid.items() if isinstance(spec, dict)}


def _series(x: Array, y: Array, stopped_at: Array, best: int) -> list[Series]:
    """The settings that finished, those that stopped at each share of the work, and the winner."""
    groups = {"finished": np.isnan(stopped_at)}
    for share in np.unique(stopped_at[~np.isnan(stopped_at)])[::-1]:
        groups[f"stopped at {100 * share:.3g}%"] = stopped_at == share
    labels = [f"{label} ({own.sum():,})" if len(groups) > 1 else "" for label, own in groups.items()]
    series = [
        Series(label=label, x=x[own], y=y[own], style="points")
        for label, own in zip(labels, groups.values(), strict=True)
    ]
    return [*series, Series(label="best", x=x[[best]], y=y[[best]], style="star")]


def _against_key(task: Task[Any], name: str, spec: dict[str, Any] | None) -> tuple[Array, dict[str, Any]]:
    """Each setting's place on the key's axis, NaN where the key does not apply, and the fields of that axis."""
    values = [setting.swept.get(name, np.nan) for setting in task.settings]
    if spec:  # A range of layer sizes gives one layer.
        values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
    if all(type(value) in (int, float) for value in values):
        return np.array(values, float), {"log_x": "log" in spec if spec else spans_decades(values, 1.4)}
    shown = [setting.shown(name) if name in setting.swept else None for setting in task.settings]
    choices = sorted(set(shown) - {None}, key=lambda choice: (len(str(choice)), choice))
    places = {choice: place for place, choice in enumerate(choices)}
    offsets = 0.4 * (
        np.arange(len(shown)) / len(shown) - 0.5
    )  # So that the points of one choice do not hide each other.
    x = np.array([places.get(choice, np.nan) for choice in shown]) + offsets
    return x, {"x_ticks": choices if len(choices) <= _MOST_CHOICES else []}


def _score_limits(y: Array, lowest_wins: bool) -> tuple[tuple[float, float] | None, str]:
    """Limits that leave out scores so bad that they would flatten the rest, and a sentence that says so."""
    losses = y[np.isfinite(y)] * (1 if lowest_wins else -1)
    if not len(losses):
        return None, ""
    least, usual = losses.min(), np.quantile(losses, 0.75, method="lower")
    top = least + 4 * (usual - least)
    if usual == least or losses.max() <= least + 2 * (top - least):
        return None, ""
    low, high = sorted(np.array([least - 0.05 * (top - least), top]) * (1 if lowest_wins else -1))
    return (low, high), f" The worst {(losses > top).sum():,} lie off the scale."


def search_plots(task: Task[Any], scores: Scores, best: int) -> list[Plot]:
    select, ranges, stopped_at = task.study.select, sampled_ranges(task), scores.stopped_at
    y, halved = selecting_values(task, scores), not np.isnan(stopped_at).all()
    limits, cut = _score_limits(y, task.config.metrics()[select] == "min")
    caption = "Each point is a setting" + ", with its score when it stopped" * halved + "." + cut
    plots = []
    for number, name in enumerate(swept_keys(task)):
        x, axis = _against_key(task, name, ranges.get(name))
        plot = Plot(name=f"sweep_{number}", title=f"{select} against {name}", x_label=name, y_label=select, **axis)
        plot.series, plot.y_limits, plot.caption = _series(x, y, stopped_at, best), limits, caption
        plot.log_y = spans_decades(y[y <= limits[1]] if limits else y, 1.7)
        if plot.log_y and limits:
            plot.y_limits = np.nanmin(y) / 1.3, limits[1]
        plots.append(plot)
    if halved:
        work = 100 * np.nan_to_num(stopped_at, nan=1)
        plot = Plot(name="stopped", title="When each setting stopped", x_label="setting", y_label="% of its full work")
        plot.series, plot.y_limits = _series(np.arange(len(work)), work, stopped_at, best), (0, 105)
        plot.caption = "Settings count from 0, in the order of results.csv."
        plots.append(plot)
    return plots
