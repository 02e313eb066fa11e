"""From states as environments and users give them to rows of numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError, suggest
from fa_torch.features.space import Input, Space


def flatten(observation: Any) -> Array:
    """An observation's numbers. Those of a dict come in the order of its sorted keys."""
    if isinstance(observation, Mapping):
        observation = [observation[name] for name in sorted(observation, key=str)]
    if isinstance(observation, tuple | list) and not all(map(np.isscalar, observation)):
        return np.concatenate([flatten(part) for part in observation])
    return np.asarray(observation, dtype=np.float64).ravel()


def _cell(own: Input, cell: Any) -> float:
    if not own.levels:
        return float(cell)
    spellings = [str(cell), str(cell).lower(), *([f"{cell:.15g}"] if isinstance(cell, float) else [])]
    if found := [text for text in spellings if text in own.levels]:
        return own.levels.index(found[0])
    raise UserError(f"{own.name}: {cell!r} was not in the log. {suggest(str(cell), own.levels)}")


def _logged(space: Space, state: Any) -> Any:
    """A log's states may be given by column name, and hold text."""
    if hasattr(state, "keys") and not (len(space) == 1 and getattr(state, "name", None) == space[0].name):
        if missing := [own.name for own in space if own.name not in state]:
            raise UserError(f"The state needs {missing[0]}, which is missing.")
        state = np.array([state[own.name] for own in space], dtype=object).T
    cells = np.array(state, dtype=object)
    if not any(own.levels for own in space) or cells.size % len(space):
        return state
    rows = [[_cell(own, cell) for own, cell in zip(space, row, strict=True)] for row in cells.reshape(-1, len(space))]
    return np.array(rows).reshape(cells.shape)


def _as_rows(space: Space, state: Any) -> tuple[Array, bool]:
    if space[0].levels or space[0].moments:
        state = _logged(space, state)
    numbers, d = flatten(state), len(space)
    count = 0 if isinstance(state, Mapping) or not np.iterable(state) else len(state)  # type: ignore[arg-type]
    if len(numbers) == d:  # One state, unless it is the only row of a table.
        return numbers[None], count != 1 or isinstance(state, tuple) or np.isscalar(next(iter(state)))
    if len(numbers) != count * d:
        names = ", ".join(own.name for own in space[:8])
        raise UserError(f"A state has {d} numbers ({names}), but {len(numbers)} were given.")
    return numbers.reshape(-1, d), False


def read_states(space: Space, state: Any, counted: bool) -> tuple[Array, bool]:
    """(N, d), and whether a single state was given. counted: even a logged number must be one of a table's."""
    try:
        states, single = _as_rows(space, state)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"A state is {len(space)} numbers, and this one cannot be read as such: {error}") from None
    if not np.isfinite(states).all():
        raise UserError("A state holds a missing or infinite number.")
    for own, column in zip(space, states.T, strict=True):
        if own.whole and (counted or not own.moments):
            wrong = column[(column < own.low) | (column > own.high) | (column % 1 != 0)]
            if len(wrong):
                raise UserError(f"{own.name}: {wrong[0]:g} should be a whole number from {own.low:g} to {own.high:g}.")
    return states, single
