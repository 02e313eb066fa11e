"""What a basis needs to know of the states that it will be given."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite


@dataclass(frozen=True)
class StateVariable:
    """One number of a state."""

    name: str
    low: float = -inf
    high: float = inf
    whole: bool = False  # It takes only the whole numbers from low to high,
    nominal: bool = False  # which stand for categories.
    levels: Sequence[str] = ()  # The text that those numbers stand for, if any.
    moments: Sequence[float] = ()  # The mean and the standard deviation, where the states are known ahead.

    @property
    def bounded(self) -> bool:
        return isfinite(self.low) and isfinite(self.high)

    @property
    def count(self) -> int:
        """How many values a whole input takes."""
        return int(self.high - self.low) + 1

    @property
    def span(self) -> tuple[float, float]:
        """Where its range starts, and its length. A whole number stands in the middle of a cell of length 1."""
        if self.whole:
            return self.low - 0.5, self.high - self.low + 1
        return self.low, (self.high - self.low) or 1.0


StateSpace = Sequence[StateVariable]
