"""Typed columns: what the table reader hands to everything else."""

from dataclasses import dataclass
from typing import Literal

from fa_torch.arrays import Array


@dataclass(frozen=True)
class ColumnSpec:
    """How one column was read. A saved model keeps these as JSON, to read new tables the same way."""

    name: str
    kind: Literal["number", "category", "date"]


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
