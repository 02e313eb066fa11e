"""What a task hands to the report: plain plots and tables, which report.json stores."""

from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from fa_torch.storage.files import interpreting, read_json


def _as_lists(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


if TYPE_CHECKING:
    Numbers: TypeAlias = Any  # Arrays go in, and lists come out.
    Rows: TypeAlias = Any
else:
    Numbers = Annotated[list[float], BeforeValidator(_as_lists)]
    Rows = Annotated[list[list[float]], BeforeValidator(_as_lists)]


class _Plain(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)


class Series(_Plain):
    label: str = ""  # Without one it stays out of the legend.
    x: Numbers
    y: Numbers
    low: Numbers | None = None
    high: Numbers | None = None
    style: Literal["line", "dashed", "points", "marked", "guide", "data", "faint", "star"] = "line"


class Surface(_Plain):
    """z[row][column] at y[row], x[column], drawn under a plot's series."""

    x: Numbers
    y: Numbers
    z: Rows
    label: str = ""
    style: Literal["heat", "contour"] = "heat"


class _Element(_Plain):
    name: str  # Of its file in figures/. Never a user's text.
    title: str
    caption: str = ""


class Plot(_Element):
    kind: Literal["plot"] = "plot"
    x_label: str
    y_label: str
    series: list[Series] = []
    surface: Surface | None = None
    x_ticks: list[str] = []  # Labels for 0, 1, ..., where x is a choice and not a number.
    log_x: bool = False
    log_y: bool = False
    y_limits: tuple[float, float] | None = None


class Bars(_Element):
    kind: Literal["bars"] = "bars"
    x_label: str
    labels: list[str]
    values: Numbers


class TextTable(_Element):
    kind: Literal["sheet"] = "sheet"
    header: list[str]
    rows: list[list[str]]


Element = Annotated[Plot | Bars | TextTable, Field(discriminator="kind")]


class Page(_Plain):
    """All that report.html shows."""

    format: int = 1
    title: str
    headline: list[str]  # The answer, in sentences.
    notes: list[str]
    ranking: TextTable
    exhibits: list[Element]
    config: str


def read_page(folder: Path) -> Page:
    with interpreting(path := folder / "report.json"):
        return Page.model_validate(read_json(path))


def spans_decades(values: Iterable[float], decades: float) -> bool:
    """Whether the values suit a logarithmic axis."""
    finite = [value for value in values if isfinite(value)]
    return bool(finite) and bool(min(finite) > 0 and max(finite) / min(finite) >= 10**decades)


def number(value: float, digits: int = 4) -> str:
    """A few significant digits, as a person would write them."""
    if value != value:
        return "–"
    return f"{value:,.0f}" if 1000 <= float(f"{abs(value):.{digits}g}") < 1e12 else f"{value:.{digits}g}"
