"""Expand a sweep into its points."""

from collections.abc import Callable, Iterator
from itertools import cycle, product
from math import prod
from pathlib import Path
from typing import Any

from fa_torch import limits
from fa_torch.config.keys import Flat, flatten, unused_key, validate, with_absolute_paths, within
from fa_torch.config.search import read_range, sobol_points
from fa_torch.config.section import TaskConfig
from fa_torch.errors import UserError

Grid = dict[str, list[Any] | dict[str, Any]]  # For each key, its choices or a range to sample.
Point = dict[str, Any]
DEFAULT_SAMPLES = 27
_MOST_REPEATS = 1000  # After this many draws in a row give no new setting, there are taken to be none left.


def read_grids(schema: type[TaskConfig], sweep: Any, folder: Path) -> list[Grid]:
    """The `sweep` key as a list of grids, with counted ranges spelled out and paths made absolute."""
    if sweep is None:
        return []
    grids = sweep if isinstance(sweep, list) else [sweep]
    if not grids or not all(isinstance(grid, dict) and grid for grid in grids):
        raise UserError(f"sweep: {sweep!r} is empty or not a grid. Write {{fit.lr: [0.01, 0.1]}}, or remove it.")
    return [{str(name): _choices(schema, str(name), spec, folder) for name, spec in g.items()} for g in grids]


def _choices(schema: type[TaskConfig], name: str, spec: Any, folder: Path) -> list[Any] | dict[str, Any]:
    if not isinstance(spec, list | dict) or spec == []:
        raise UserError(f"sweep: {name}: {spec!r} should be a list of at least one value.")
    for leaf in (leaf for choice in spec for leaf in flatten(schema, {name: choice})) if type(spec) is list else [name]:
        if any(within(leaf, fixed) for fixed in schema.unsweepable):
            hint = "Use `seeds: n` for several seeds." if leaf == "seed" else "Run a study for each value."
            raise UserError(f"sweep: {leaf} cannot be swept, because all settings share it. {hint}")
    if isinstance(spec, list):
        return [with_absolute_paths(schema, name, choice, folder) for choice in spec]
    numbers = read_range(schema, name, spec)
    return numbers.spaced(spec["count"]) if "count" in spec else spec


def is_sampled(grid: Grid) -> bool:
    return any(isinstance(spec, dict) for spec in grid.values())


def _samples(schema: type[TaskConfig], grid: Grid, seed: int, stream: int) -> Iterator[Point]:
    """Each key, be it a range or a list, is one dimension of the sequence, whatever order the keys are written in."""
    ranges = {name: read_range(schema, name, spec) for name, spec in grid.items() if isinstance(spec, dict)}
    for point in sobol_points(len(grid), seed, stream):
        share = dict(zip(sorted(grid), point, strict=True))
        yield {
            name: spec[int(share[name] * len(spec))] if isinstance(spec, list) else ranges[name].quantile(share[name])
            for name, spec in grid.items()
        }


def points(schema: type[TaskConfig], grids: list[Grid], base: Flat, n_distinct: Callable[[], int]) -> Iterator[Point]:
    """Every combination in each grid of lists, the last key varying fastest; then samples of the other grids in turn.

    base: the keys that are not swept. n_distinct: how many different settings the points so far have made.
    """
    shared = validate(TaskConfig, {k: v for k, v in base.items() if k in ("task", "seed") or within(k, "search")})
    listed, sampled = [g for g in grids or [{}] if not is_sampled(g)], [g for g in grids if is_sampled(g)]
    if shared.search.samples and not sampled:
        raise unused_key("search.samples", shared.search.samples, "the sweep has no range without a count")
    n_samples = (shared.search.samples or DEFAULT_SAMPLES) if sampled else 0
    count = n_samples + sum(prod(map(len, grid.values())) for grid in listed)
    if count > limits.SETTINGS:
        raise UserError(f"sweep has {count:,} settings; the limit is {limits.SETTINGS:,}. Use shorter lists.")
    yield from (dict(zip(grid, chosen, strict=True)) for grid in listed for chosen in product(*grid.values()))
    wanted, repeats = n_distinct() + n_samples, 0
    for sequence in cycle([_samples(schema, grid, shared.seed, stream) for stream, grid in enumerate(sampled)]):
        if (before := n_distinct()) == wanted or repeats == _MOST_REPEATS:
            return
        yield next(sequence)
        repeats = repeats + 1 if n_distinct() == before else 0
