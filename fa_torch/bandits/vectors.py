"""Context vectors from a table's columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.inputs import ContextInput
from fa_torch.bandits.outliers import clip_isolated
from fa_torch.data.columns import Columns
from fa_torch.data.encoding import fit_levels
from fa_torch.errors import UserError


@dataclass(frozen=True)
class InputTable:
    """N context vectors, with the numbers first. The one-hot part is stored as places."""

    inputs: list[ContextInput]
    numbers: Array  # (N, numbers)
    ones: Array  # (N, C) int32: the inputs that are 1, and -1 for none.

    @classmethod
    def of(cls, columns: Columns, min_rows: int, most_levels: int, standardize: bool = True) -> Self:
        """Rare and missing categories get no input, which pools them."""
        inputs = [ContextInput("number" if standardize else "raw", name) for name in columns.number_names]
        ones = []
        for name, absent in zip(columns.number_names, np.isnan(columns.numbers).T, strict=True):
            if absent.any():
                ones.append(np.where(absent, len(inputs), -1))
                inputs.append(ContextInput("missing", name))
        fitted = fit_levels(columns, np.arange(len(columns)), min_rows, most_levels)
        for name, codes, levels, own in zip(
            columns.category_names, columns.codes.T, columns.levels, fitted, strict=True
        ):
            places = {level: place for place, level in enumerate(filter(None, own.kept), len(inputs))}
            ones.append(np.array([*(places.get(level, -1) for level in levels), -1])[codes])
            inputs += [ContextInput("level", name, level) for level in places]
        table = np.array(ones, dtype=np.int32).reshape(len(ones), len(columns)).T
        return cls(inputs, clip_isolated(columns.numbers), np.array(table, order="C"))

    def vectors(self, rows: Array) -> Array:
        """Rows of any shape -> (..., D)."""
        numbers, ones = self.numbers[rows], self.ones[rows]
        if not ones.size:
            return numbers
        x = np.zeros((*rows.shape, len(self.inputs) + 1))  # The last entry takes every -1.
        x[..., : numbers.shape[-1]] = numbers
        np.put_along_axis(x, ones, 1.0, axis=-1)
        return np.ascontiguousarray(x[..., :-1])


def check_magnitudes(numbers: Array, names: list[str], source: str, rows: Array) -> None:
    for row, column in np.argwhere(np.abs(numbers) > limits.MAGNITUDE)[:1]:
        raise UserError(
            f"{source}, row {rows[row]}, column {names[column]}: {numbers[row, column]:g} is beyond "
            f"±{limits.MAGNITUDE:g}. Use other units, or list it as a missing value."
        )
