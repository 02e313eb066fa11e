"""Typed columns: what the table reader hands to everything else."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.constancy import rounded_constants


@dataclass(frozen=True)
class ColumnSpec:
    """How one column was read. A saved model keeps these as JSON, to read new tables the same way."""

    name: str
    kind: Literal["number", "category", "date"]
    missing: tuple[str, ...] = ()  # Sentinels, beyond the usual spellings.
    decimal: str | None = None  # The decimal mark, if the table showed one.
    separator: str | None = None  # Of the file: with another one, its decimal mark is not taken on trust.
    unit: str = ""  # Typed beside each number, such as $ or %.
    date_order: str | None = None  # dmy, mdy or ymd, if the dates needed one.
    date_mark: str = ""  # What lay between day and month: the order holds only for dates written so.
    numeric: bool = False  # The categories are numbers, so 1.0 and 1 are one level unless it is verbatim.
    levels: tuple[str, ...] = ()  # Unless they are IDs: the spellings that new cells are matched to.
    verbatim: bool = False  # Text that was declared a category: each spelling is a level, even NA.
    span: tuple[float, ...] = ()  # The least and the greatest number in training, if known.
    empty: bool = False  # No training row had a value, so new cells are not read.

    @property
    def peak(self) -> float:
        """The largest absolute value in training, or 0 if none is known."""
        return max(-self.span[0], self.span[1]) if self.span else 0.0

    def stated(self) -> dict[str, object]:
        """The fields that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value or name == "name"}

    def __post_init__(self) -> None:
        # JSON hands back lists.
        if type(self.missing) is not tuple or type(self.levels) is not tuple or type(self.span) is not tuple:
            for name in ("missing", "levels", "span"):
                object.__setattr__(self, name, tuple(getattr(self, name)))


def _extremes(numbers: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column, or NaN if it has none."""
    # NumPy is slow to reduce across short rows, and a long column is still in the cache for its second pass.
    by_column = numbers.shape[1] < 8 or (numbers.flags.f_contiguous and len(numbers) > 10_000)
    blocks = np.split(numbers, numbers.shape[1], axis=1) if by_column and numbers.shape[1] else [numbers]
    ends = [[extreme.reduce(block, axis=0, initial=np.nan) for extreme in (np.fmin, np.fmax)] for block in blocks]
    low, high = np.concatenate(ends, axis=1)
    return low, high


@dataclass(frozen=True)
class Columns:
    """Some columns of a table, N rows long."""

    specs: tuple[ColumnSpec, ...]
    numbers: Array  # (N, number and date columns) float64, NaN where missing. Dates are days since 1970.
    codes: Array  # (N, category columns) int32 places in `levels`, -1 where missing.
    levels: tuple[tuple[str, ...], ...]  # For each category column, its distinct values, sorted.

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def number_names(self) -> list[str]:
        return [spec.name for spec in self.specs if spec.kind != "category"]

    @property
    def category_names(self) -> list[str]:
        return [spec.name for spec in self.specs if spec.kind == "category"]

    def take(self, rows: Array | slice) -> "Columns":
        return Columns(self.specs, self.numbers[rows], self.codes[rows], self.levels)

    def measured(self) -> tuple["Columns", list[str]]:
        """Training columns with their spans, and the names of those made constant as they varied only by rounding."""
        numbers = self.numbers
        low, high = _extremes(numbers)
        if constants := rounded_constants(numbers, low, high):
            numbers = numbers.copy(order="K")  # They may be the caller's own array.
        for place, value in constants.items():
            numbers[~np.isnan(numbers[:, place]), place] = low[place] = high[place] = value
        spans, levels = zip(low.tolist(), high.tolist(), strict=True), iter(self.levels)
        specs = []
        for spec in self.specs:
            if spec.kind == "category":
                specs.append(spec if next(levels) else replace(spec, empty=True))
            else:
                span = next(spans)
                specs.append(replace(spec, span=span) if span[0] <= span[1] else replace(spec, empty=True))
        names = self.number_names
        return replace(self, specs=tuple(specs), numbers=numbers), [names[place] for place in constants]
