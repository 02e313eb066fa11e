"""What a service may hand to a live bandit, in the plain types that its log stores."""

import os
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch import limits
from fa_torch.errors import UserError

Action = str | int
Context = dict[str, str | float]


def number(value: Any, what: str) -> float:
    if not isinstance(value, Real | Decimal | np.bool_):
        raise UserError(f"{what} is {repr(value)[:60]}, and should be a number.")
    if not (value == value and abs(int(value) if isinstance(value, Integral) else float(value)) <= limits.MAGNITUDE):
        raise UserError(f"{what} is {str(value)[:60]}, and should be a finite number within ±{limits.MAGNITUDE:g}.")
    return int(value) if isinstance(value, Integral | np.bool_) else float(value)


def path(value: Any, what: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise UserError(f"{what} is {repr(value)[:60]}, and should be a path.")
    return Path(value).expanduser()


def _text(value: str, what: str) -> str:
    try:
        return value.encode().decode()  # A subclass, such as an enum, becomes its plain text.
    except UnicodeEncodeError:
        raise UserError(f"{what} {value[:60]!r} is not valid Unicode. Decode it with errors='replace'.") from None


def context(given: Any) -> Context:
    """A value of None means that its key is missing."""
    if not hasattr(given, "items"):
        raise UserError(f"A context is a dict of numbers and strings, not a {type(given).__name__}.")
    plain: Context = {}
    for key, value in given.items():
        if not isinstance(key, str):
            raise UserError(f"The context's key {repr(key)[:60]} should be a string.")
        if isinstance(value, str):
            plain[_text(key, "The key")] = _text(value, "The context's value")
        elif isinstance(value, Real | Decimal | np.bool_):
            plain[_text(key, "The key")] = number(value, f"The context's {key[:60]!r}")
        elif value is not None:
            kind = type(value).__name__
            raise UserError(f"The context's {key[:60]!r} is a {kind}; it should be a number or a string.")
    return plain


def action(name: Any) -> Action:
    if isinstance(name, str) and name.strip():
        return _text(name, "The action")
    if isinstance(name, Integral) and not isinstance(name, bool):
        return int(name)
    raise UserError(f"An action is a name or a whole number, not {repr(name)[:60]}.")


def actions(names: Any) -> list[Action]:
    if isinstance(names, str | bytes | Mapping) or not isinstance(names, Iterable):
        raise UserError(f"actions should be a list, such as ['a', 'b'], not {repr(names)[:60]}.")
    found: dict[str, Action] = {}
    for name in map(action, names):
        if str(name) in found:
            raise UserError(f"actions lists {name!r} twice. Keep one.")
        if len(found) == limits.ARMS:
            raise UserError(f"actions lists more than the limit of {limits.ARMS:,}.")
        found[str(name)] = name
    if not found:
        raise UserError("actions is empty. List at least one.")
    return list(found.values())
