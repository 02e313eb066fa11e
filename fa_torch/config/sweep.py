"""Expand a sweep into its points."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from fa_torch import limits
from fa_torch.config.keys import anchor, flatten, within
from fa_torch.config.section import TaskConfig
from fa_torch.errors import UserError

Grid = dict[str, list[Any]]


def _log_range(name: str, spec: dict[str, Any]) -> list[float]:
    ends, count = spec.get("log"), spec.get("count")
    if not (
        spec.keys() == {"log", "count"}
        and isinstance(ends, list)
        and len(ends) == 2
        and all(type(end) in (int, float) and 1e-150 < end < 1e150 for end in ends)
        and type(count) is int
        and 1 <= count <= limits.SETTINGS
    ):
        raise UserError(
            f"sweep: {name}: {spec} should be a list, or {{log: [low, high], count: n}} with positive ends "
            f"and n from 1 to {limits.SETTINGS:,}."
        )
    low, high = ends
    # Rounding gives 0.01 and not 0.010000000000000002, and lets whole numbers be whole.
    return [float(f"{low * (high / low) ** (i / max(count - 1, 1)):.12g}") for i in range(count)]


def read_grids(schema: type[TaskConfig], sweep: Any, folder: Path) -> list[Grid]:
    """The `sweep` key as a list of grids, with ranges spelled out and paths made absolute."""
    if sweep is None:
        return []
    grids = sweep if isinstance(sweep, list) else [sweep]
    if not grids or not all(isinstance(grid, dict) and grid for grid in grids):
        raise UserError(f"sweep: {sweep!r} is empty or not a grid. Write {{fit.lr: [0.01, 0.1]}}, or remove it.")
    return [{str(name): _choices(schema, str(name), spec, folder) for name, spec in g.items()} for g in grids]


def _choices(schema: type[TaskConfig], name: str, spec: Any, folder: Path) -> list[Any]:
    choices = _log_range(name, spec) if isinstance(spec, dict) else spec
    if not isinstance(choices, list) or not choices:
        raise UserError(f"sweep: {name}: {spec!r} should be a list of at least one value.")
    for choice in choices:
        for leaf in flatten(schema, {name: choice}):
            if any(within(leaf, fixed) for fixed in schema.unsweepable):
                hint = "Use `seeds: n` for several seeds." if leaf == "seed" else "Run a study for each value."
                raise UserError(f"sweep: {leaf} cannot be swept, because all settings share it. {hint}")
    return [anchor(schema, name, choice, folder) for choice in choices]


def points(grids: list[Grid]) -> list[dict[str, Any]]:
    """Every combination in each grid, the last key varying fastest."""
    count = sum(prod(map(len, grid.values())) for grid in grids)
    if count > limits.SETTINGS:
        raise UserError(f"sweep has {count:,} settings; the limit is {limits.SETTINGS:,}. Use shorter lists.")
    return [dict(zip(grid, chosen, strict=True)) for grid in grids or [{}] for chosen in product(*grid.values())]
