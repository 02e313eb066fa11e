"""What each entry of an agent's context vector means."""

from typing import Literal, NamedTuple


class Input(NamedTuple):
    """A number is NaN where its key is missing, and `raw` is a number that is never scaled. The rest are 0 or 1."""

    kind: Literal["number", "raw", "level", "missing", "present"]
    key: str
    level: str = ""

    @property
    def is_number(self) -> bool:
        return self.kind in ("number", "raw")
