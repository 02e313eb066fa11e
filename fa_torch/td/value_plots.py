"""The learned value function, where states have one or two dimensions."""

from typing import Literal

import numpy as np

from fa_torch.arrays import Array
from fa_torch.features.space import StateVariable
from fa_torch.report.elements import Plot, Series, Surface
from fa_torch.study.intervals import mean_and_margin
from fa_torch.td.policy import ValueFunction
from fa_torch.td.problem import TDProblem

_MOST_SEEDS = 100


def _axis(problem: TDProblem, place: int, points: int) -> Array:
    own: StateVariable = problem.space[place]
    low, high = own.low, own.high
    if not own.bounded:
        seen = problem.typical_states()[:, place]
        low, high = seen.min(), seen.max()
    return np.unique(np.linspace(low, high, points).round()) if own.whole else np.linspace(low, high, points)


def _name(own: StateVariable) -> str:
    return f"{own.name} (categories in sorted order)" if own.levels else own.name


def value_plots(problem: TDProblem, weights: Array) -> list[Plot]:
    """weights: (seeds, P), of the best setting's members that did not diverge."""
    space, weights, function = problem.space, weights[:_MOST_SEEDS], ValueFunction.of(problem)
    if len(space) > 2 or not len(weights):
        return []
    label = "value of the best action" if problem.config.agent.controls else "value"
    caption = f"The best setting, as the mean of {len(weights)} seeds." if len(weights) > 1 else "The best setting."
    plot = Plot(name="value", title="Learned value function", caption=caption, x_label=_name(space[0]), y_label=label)
    if len(space) == 2:
        x, y = _axis(problem, 0, 60), _axis(problem, 1, 60)
        grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        z = function.values(weights, grid).max(axis=2).mean(axis=0).reshape(len(y), len(x))
        plot.surface, plot.y_label = Surface(x=x, y=y, z=z, label=label), _name(space[1])
        return [plot]
    x = _axis(problem, 0, 1000) if problem.truth is None else problem.truth.states[:, 0]
    mean, margin = mean_and_margin(function.values(weights, x[:, None]).max(axis=2).T)
    style: Literal["marked", "line"] = "marked" if len(x) <= 50 else "line"
    plot.series = [Series(label="learned", x=x, y=mean, low=mean - margin, high=mean + margin, style=style)]
    if problem.truth is not None:
        plot.series.append(Series(label="true", x=x, y=problem.truth.values, style="guide"))
    return [plot]
