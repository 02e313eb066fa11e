"""Names for the NumPy arrays that pass between packages."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Array]  # Everything that a checkpoint must hold, by name.


def nest(prefix: str, state: State) -> State:
    """Put a part's state under a prefix, beside the state of other parts."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def unnest(prefix: str, state: State) -> State:
    """Take back what `nest` put under a prefix."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in state.items() if name.startswith(start)}
