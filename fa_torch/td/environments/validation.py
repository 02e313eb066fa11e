"""Check what a user's environment returns from reset() and step(), and say what is wrong with it."""

from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.td.states import flatten


def _numbers(name: str, observation: Any, size: int) -> Array:
    try:
        numbers = flatten(observation)
    except (TypeError, ValueError):
        numbers = None
    if numbers is None or len(numbers) != size:
        raise UserError(
            f"{name} returned the observation {repr(observation)[:80]}, and its observation_space holds {size} numbers."
        )
    return numbers


def read_reset(name: str, result: Any, size: int) -> Array:
    """The first state's `size` numbers."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise UserError(f"{name}: reset() should return (observation, info), not {repr(result)[:80]}.")
    return _numbers(name, result[0], size)


def read_step(name: str, result: Any, size: int) -> tuple[Array, float, bool, bool]:
    """A step's state, reward, and whether it terminated or was truncated. A terminal observation may be anything."""
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise UserError(
            f"{name}: step() should return (observation, reward, terminated, truncated, info), not {repr(result)[:80]}."
        )
    try:
        reward, terminated, truncated = (float(np.asarray(part).item()) for part in result[1:4])
    except (TypeError, ValueError):
        raise UserError(
            f"{name}: step() should return one number as the reward, and then two flags, not {repr(result[1:4])[:80]}."
        ) from None
    x = np.zeros(size) if terminated else _numbers(name, result[0], size)
    return x, reward, bool(terminated), bool(truncated)
