"""From states as environments and users give them to rows of numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError, suggest
from fa_torch.features.space import StateSpace, StateVariable

Shapes = Mapping[str, Sequence[int]]  # Of each array in a Gymnasium observation, by a name such as observation[goal].


def flatten(observation: Any) -> Array:
    """An observation's numbers. Those of a dict come in the order of its sorted keys."""
    if isinstance(observation, Mapping):
        observation = [observation[name] for name in sorted(observation, key=str)]
    if isinstance(observation, tuple | list) and not all(map(np.isscalar, observation)):
        return np.concatenate([flatten(part) for part in observation])
    return np.asarray(observation, dtype=np.float64).ravel()


def check_layout(observation: Any, name: str, names: Sequence[str], shapes: Shapes, fault: str) -> None:
    """Refuse an observation, or its part `name`, whose numbers `flatten` would give to the wrong inputs.

    names: those of the inputs in this part, such as observation[goal][0]. A flat row of its numbers is accepted.
    """
    children: dict[str, list[str]] = {}
    for own in names:
        if own != name:
            children.setdefault(own[len(name) + 1 :].removesuffix("]").partition("][")[0], []).append(own)
    parts: dict[str, Any] = {}
    if isinstance(observation, Mapping):
        parts = {str(key): part for key, part in observation.items()}
        if name in shapes or parts.keys() != children.keys():
            wanted = "no keys" if name in shapes or not children else f"the keys {list(children)}"
            raise UserError(f"{fault}: {name} should have {wanted}, and it has {list(parts)}.")
    elif (count := len(flatten(observation))) != len(names):
        raise UserError(f"{fault}: {name} should hold {len(names)} numbers, and it holds {count}.")
    elif name in shapes:
        shape = np.squeeze(observation).shape
        if len(shape) > 1 and list(shape) != [length for length in shapes[name] if length != 1]:
            raise UserError(f"{fault}: {name} should have the shape {tuple(shapes[name])}, and it has {shape}.")
    elif isinstance(observation, tuple | list) and len(observation) == len(children):
        parts = dict(zip(children, observation, strict=True))
    for key, part in parts.items():
        check_layout(part, f"{name}[{key}]", children[key], shapes, fault)


def _cell(own: StateVariable, cell: Any) -> float:
    if not own.levels:
        return float(cell)
    spellings = [str(cell), str(cell).lower(), *([f"{cell:.15g}", f"{cell:.17g}"] if isinstance(cell, float) else [])]
    if found := [text for text in spellings if text in own.levels]:
        return own.levels.index(found[0])
    raise UserError(f"{own.name}: {cell!r} was not in the log. {suggest(str(cell), own.levels)}")


def _by_name(space: StateSpace, state: Any) -> Any:
    """The states of a log or a built-in environment may be given by the inputs' names. A log's may hold text."""
    if isinstance(state, list | tuple) and any(hasattr(row, "keys") for row in state):
        return np.array([_by_name(space, row) for row in state])
    if hasattr(state, "keys") and not (len(space) == 1 and getattr(state, "name", None) == space[0].name):
        if missing := [own.name for own in space if own.name not in state]:
            raise UserError(f"The state needs {missing[0]}, which is missing.")
        state = np.array([state[own.name] for own in space], dtype=object).T
    cells = np.array(state, dtype=object)
    if not any(own.levels for own in space) or cells.size % len(space):
        return state
    rows = [[_cell(own, cell) for own, cell in zip(space, row, strict=True)] for row in cells.reshape(-1, len(space))]
    return np.array(rows).reshape(cells.shape)


def _as_rows(space: StateSpace, shapes: Shapes, state: Any) -> tuple[Array, bool]:
    names = [own.name for own in space]
    from_gymnasium = names[0].partition("[")[0] == "observation" and not (space[0].levels or space[0].moments)
    if not from_gymnasium:
        state = _by_name(space, state)
    numbers, d = flatten(state), len(space)
    count = 0 if isinstance(state, Mapping) or not np.iterable(state) else len(state)  # type: ignore[arg-type]
    single = isinstance(state, Mapping) or len(numbers) == d
    if single and count == 1:  # It may be the only row of a table.
        single = isinstance(state, tuple) or np.isscalar(next(iter(state)))
    if not single and len(numbers) != count * d:
        raise UserError(f"A state has {d} numbers ({', '.join(names[:8])}), but {len(numbers)} were given.")
    rows = [state] if single else state if isinstance(state, list | tuple) else np.asarray(state)
    if isinstance(rows, np.ndarray) and rows.dtype != object:
        rows = rows[:1]  # They all have one shape.
    if not from_gymnasium:
        names, shapes = [f"observation[{j}]" for j in range(d)], {"observation": [d]}
    for row in rows:
        check_layout(row, "observation", names, shapes, "This is not a state of the agent's environment")
    return numbers.reshape(-1, d), single


def read_states(space: StateSpace, shapes: Shapes, state: Any) -> tuple[Array, bool]:
    """(N, d), and whether a single state was given."""
    try:
        states, single = _as_rows(space, shapes, state)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"A state is {len(space)} numbers, and this one cannot be read as such: {error}") from None
    if not np.isfinite(states).all():
        raise UserError("A state holds a missing or infinite number.")
    return states, single
