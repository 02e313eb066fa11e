"""The plots that every task gets: learning curves, and the selecting metric against each swept number."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fa_torch.report.elements import Plot, Series, spans_decades
from fa_torch.study.curves import Curves
from fa_torch.study.intervals import Bounds, mean_and_margin
from fa_torch.study.ranking import swept_keys
from fa_torch.study.results import Scores
from fa_torch.study.search_plots import sampled_ranges, search_plots
from fa_torch.study.task import Task

_MOST_LINES = 8


def learning_curves(task: Task[Any], curves: Mapping[int, Curves], order: list[int]) -> list[Plot]:
    plots = []
    for tag in task.plotted or dict.fromkeys(tag for found in curves.values() for tag in found):
        series = []
        for index in [index for index in order if tag in curves.get(index, {})][:_MOST_LINES]:
            steps, values = curves[index][tag]
            mean, margin = mean_and_margin(values.T)
            if np.isfinite(mean).any():
                low, high = task.bounds(index).get(tag, Bounds()).interval(mean, margin)
                series.append(Series(label=task.settings[index].label, x=steps, y=mean, low=low, high=high))
        totals = all((np.diff(line.y) >= 0).all() for line in series)  # A log scale would hide steady growth.
        log_y = not totals and spans_decades([y for line in series for y in line.y], 1.7)
        name, title = "curve_" + re.sub(r"\W", "_", tag), f"Learning curve: {tag}"
        plot = Plot(name=name, title=title, x_label=task.step_name, y_label=tag, series=series, log_y=log_y)
        plot.caption = "The best settings first, each as the mean of its members with a 95% interval."
        plots += [plot] if series else []
    return plots


def parameter_studies(task: Task[Any], scores: Scores, order: list[int]) -> list[Plot]:
    """One line for each combination of the other swept keys. Samples and stopped settings lie on no such lines."""
    if sampled_ranges(task) or not np.isnan(scores.stopped_at).all():
        return search_plots(task, scores, order[0])
    select, plots = task.study.select, []
    companion = select.replace("valid_", "train_")
    for number, name in enumerate(swept_keys(task)):
        lines: dict[str, list[int]] = defaultdict(list)
        for index in order:
            setting = task.settings[index]
            if type(setting.swept.get(name)) in (int, float) and select in scores.settings[index]:
                lines[" ".join(f"{k}={setting.shown(k)}" for k in setting.swept if k != name)].append(index)
        if max(map(len, lines.values()), default=0) < 3:
            continue
        series = []
        for label, indices in sorted(list(lines.items())[: _MOST_LINES + 4], key=lambda line: min(line[1])):
            indices.sort(key=lambda index: task.settings[index].swept[name])
            x = [task.settings[index].swept[name] for index in indices]
            y, low, high = np.array([scores.settings[index][select] for index in indices]).T
            series.append(Series(label=label or select, x=x, y=y, low=low, high=high, style="marked"))
            if len(lines) == 1 and companion != select and all(companion in scores.settings[i] for i in indices):
                trained = [scores.settings[index][companion].value for index in indices]
                series.append(Series(label=companion, x=x, y=trained, style="dashed"))
        plot = Plot(
            name=f"sweep_{number}", title=f"{select} against {name}", x_label=name, y_label=select, series=series
        )
        plot.log_x = spans_decades([x for line in series for x in line.x], 1.4)
        drawn = [y for line in series if line.style == "marked" for y in line.y if np.isfinite(y)]
        if spans_decades(drawn, 1.7) and len(lines) > 1:  # Huge losses would flatten those that are worth comparing.
            least, usual = min(drawn), float(np.median(drawn))
            top = max(2 * least, min(20 * least, 3 * usual - 2 * least))
            plot.y_limits = least - 0.05 * (top - least), top
        elif spans_decades(drawn, 1.7):
            plot.log_y, plot.y_limits = True, (min(drawn) / 30, min(max(drawn), min(drawn) * 1e6) * 3)
        plots.append(plot)
    return plots
