"""Typed columns: what the table reader hands to everything else."""

from dataclasses import dataclass
from typing import Literal

from fa_torch.arrays import Array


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
    numeric: bool = False  # The categories are numbers, so 1.0 and 1 are one level.
    levels: tuple[str, ...] = ()  # If they are few: the spellings that new cells are matched to.

    def stated(self) -> dict[str, object]:
        """The fields that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value or name == "name"}

    def __post_init__(self) -> None:
        if type(self.missing) is not tuple or type(self.levels) is not tuple:  # JSON hands back lists.
            object.__setattr__(self, "missing", tuple(self.missing))
            object.__setattr__(self, "levels", tuple(self.levels))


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
