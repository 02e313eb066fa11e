"""What each entry of an agent's context vector means."""

from collections.abc import MutableSequence
from typing import Literal, NamedTuple

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.errors import UserError

Vector = MutableSequence[float]  # One context, always an array.array("d"): quicker to make and fill than NumPy's.


class ContextInput(NamedTuple):
    """A number is NaN where its key is missing, and `raw` is a number that is never scaled. The rest are 0 or 1."""

    kind: Literal["number", "raw", "level", "missing", "present"]
    key: str
    level: str = ""

    @property
    def is_number(self) -> bool:
        return self.kind in ("number", "raw")


def check_magnitudes(numbers: Array, names: list[str], source: str, rows: Array) -> None:
    for row, column in np.argwhere(np.abs(numbers) > limits.MAGNITUDE)[:1]:
        raise UserError(
            f"{source}, row {rows[row]}, column {names[column]}: {numbers[row, column]:g} is beyond "
            f"±{limits.MAGNITUDE:g}. Use other units, or list it as a missing value."
        )
