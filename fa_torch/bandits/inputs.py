"""What each entry of an agent's context vector means."""

from typing import Any, Literal, NamedTuple

Vector = Any  # One context, as an array.array of float64, which is quicker to make and fill than NumPy's.


class ContextInput(NamedTuple):
    """A number is NaN where its key is missing, and `raw` is a number that is never scaled. The rest are 0 or 1."""

    kind: Literal["number", "raw", "level", "missing", "present"]
    key: str
    level: str = ""

    @property
    def is_number(self) -> bool:
        return self.kind in ("number", "raw")
