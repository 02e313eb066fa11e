"""Draw an element as a PNG."""

import warnings
from io import BytesIO
from textwrap import shorten
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fa_torch.report.elements import Bars, Plot, Series, Surface

_STYLE: Any = {
    "text.parse_math": False,  # A column may be called "$ per $".
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.fontsize": 7.5,
}
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "--"},
    "marked": {"marker": "o", "markersize": 3},
    "points": {"linestyle": "", "marker": "o", "markeredgewidth": 0},
    "data": {"linestyle": "", "marker": "o", "markersize": 3.5, "color": "0.15"},
    "star": {"linestyle": "", "marker": "*", "markersize": 12, "color": "gold", "markeredgecolor": "0.15"},
    "faint": {"color": "0.75", "linewidth": 0.7, "zorder": 1},
    "guide": {"linestyle": ":", "color": "0.4"},
}


def _brief(label: str, width: int) -> str:
    return label if len(label) <= width else shorten(label, width, placeholder="…").strip("…")[: width - 1] + "…"


def _drawable(values: Any) -> Any:
    values = np.array(values, dtype=float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def _surface(axes: Axes, surface: Surface) -> None:
    z = _drawable(surface.z)
    if surface.style == "contour":
        levels = np.unique(np.nanquantile(z, np.linspace(0.04, 0.95, 12) ** 2))
        axes.contour(surface.x, surface.y, z, levels=levels, colors="0.7", linewidths=0.7)
    else:
        axes.grid(False)
        axes.figure.colorbar(axes.pcolormesh(surface.x, surface.y, z, shading="nearest"), label=surface.label)


def _series(axes: Axes, series: Series, log_y: bool) -> Any:
    look = _LINE_STYLES[series.style]
    if series.style == "points":
        look = look | ({"markersize": 5} if len(series.x) < 100 else {"markersize": 3, "alpha": 0.45})
    [line] = axes.plot(_drawable(series.x), _drawable(series.y), **look)
    if series.low is not None and series.high is not None:
        low = np.maximum(series.low, np.array(series.y) / 3) if log_y else series.low
        axes.fill_between(series.x, _drawable(low), _drawable(series.high), color=line.get_color(), alpha=0.15, lw=0)
    return line


def _plot(axes: Axes, plot: Plot) -> None:
    if plot.surface:
        _surface(axes, plot.surface)
    if len(plot.series) > 10:
        axes.set_prop_cycle(color=mpl.colormaps["tab20"](np.r_[0:20:2, 1:20:2]))
    lines = [(_series(axes, series, plot.log_y), _brief(series.label, 70)) for series in plot.series]
    axes.set(xlabel=_brief(plot.x_label, 70), ylabel=_brief(plot.y_label, 50))
    if not plot.log_x and plot.series and all(x.is_integer() for series in plot.series for x in series.x):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    for axis, log, set_scale in ((axes.xaxis, plot.log_x, axes.set_xscale), (axes.yaxis, plot.log_y, axes.set_yscale)):
        if log:  # The default labels are mathtext, which is off.
            set_scale("log")
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(mpl.ticker.NullLocator())
    if plot.x_ticks:
        slanted: dict[str, Any] = {"rotation": 25, "ha": "right"} if sum(map(len, plot.x_ticks)) > 50 else {}
        axes.set_xticks(range(len(plot.x_ticks)), [_brief(label, 36) for label in plot.x_ticks], **slanted)
    if plot.y_limits:
        axes.set_ylim(*plot.y_limits)
    labelled = [(line, label) for line, label in lines if label not in ("", "default")]
    if labelled:
        longest = max(len(label) for _, label in labelled)
        n_columns = max(1, 84 // (longest + 6))
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": n_columns}
        starred = any(
            series.style == "star" for series in plot.series
        )  # Inside, the legend's star would pass for a point.
        crowded = len(labelled) > 5 or longest > 35 or starred
        axes.legend(*zip(*labelled, strict=True), framealpha=0.7, edgecolor="none", **(below if crowded else {}))
        if crowded:
            axes.figure.figure.set_figheight(4 + 0.16 * -(-len(labelled) // n_columns))


def draw(element: Plot | Bars) -> bytes:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Data has no positive|Attempting to set")
        figure = Figure(figsize=(6, 3.8), layout="tight")
        axes = figure.subplots()
        if isinstance(element, Plot):
            _plot(axes, element)
        else:
            places = range(len(element.labels))
            axes.barh(places, _drawable(element.values))
            axes.set_yticks(places, [_brief(label, 36) for label in element.labels])
            axes.set(xlabel=element.x_label)
            axes.invert_yaxis()
        axes.set_title(_brief(element.title, 70), loc="left", fontweight="bold")
        figure.savefig(picture := BytesIO(), format="png", dpi=130)
    return picture.getvalue()
