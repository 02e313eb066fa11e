"""From the `features` section and a space of states to the description of a basis."""

from dataclasses import replace
from math import log10, prod

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.config.td import Bounds, FeaturesConfig
from fa_torch.errors import UserError
from fa_torch.features.maps import FOURIER, GRID, LISTED, POLYNOMIAL, RADIAL, RAW, Basis
from fa_torch.features.polynomial import all_terms, factors
from fa_torch.features.space import StateSpace, StateVariable

AUTO_STATES = 100_000
AUTO_LOGGED_STATES = 1000
_AUTO_TILED_INPUTS = 4


def _each(bounds: Bounds, name: str, space: StateSpace) -> list[float | None]:
    if not isinstance(bounds, list):
        return [bounds] * len(space)
    if len(bounds) != len(space):
        raise UserError(f"features.{name}: {bounds} has {len(bounds)} numbers, and a state has {len(space)}.")
    return bounds


def with_bounds(space: StateSpace, config: FeaturesConfig) -> StateSpace:
    """The space, with the bounds that the config gives in place of its own."""
    inputs = []
    for own, low, high in zip(space, _each(config.low, "low", space), _each(config.high, "high", space), strict=True):
        if (low, high) != (None, None) and not own.levels:
            low, high = own.low if low is None else low, own.high if high is None else high
            if low >= high:
                raise UserError(f"features.low: {low:g} should be below features.high: {high:g}, for {own.name}.")
            own = StateVariable(own.name, low, high, whole=own.whole and low % 1 == high % 1 == 0)
        inputs.append(own)
    return inputs


def chosen_name(config: FeaturesConfig, space: StateSpace) -> str:
    """What auto stands for. A logged number is a measurement even if it is whole, unless it is the whole state."""
    if config.name != "auto":
        return config.name
    measured = [own for own in space if own.moments]
    if all(own.whole and own.bounded for own in space) and (not measured or len(space) == 1):
        count = prod(own.count for own in space)
        if count <= (AUTO_LOGGED_STATES if measured else AUTO_STATES):
            return "tabular"
    tiled = all(own.bounded and not own.nominal for own in space) and len(space) <= _AUTO_TILED_INPUTS
    return "tiles" if tiled and not measured else "raw"


def _require_size(size: int, limit: int, cause: str, space: StateSpace) -> int:
    if size > limit:
        shown = f"{size:,}" if size < 10**15 else f"about 1e{log10(size):.0f}"
        raise UserError(
            f"features.{cause} on {len(space)} inputs gives {shown} features; the limit is {limit:,}. "
            "Use fewer, another basis, or model.name: mlp."
        )
    return size


def _unit_inputs(name: str, space: StateSpace, counts: list[int]) -> Array:
    """Rows of Basis.inputs that map each range to [0, 1]."""
    if unsuited := [own.name for own in space if not own.bounded]:
        raise UserError(
            f"features.name: {name} needs bounds, and the environment gives none for {', '.join(unsuited[:8])}. Set "
            f"features.low and features.high, each a list of {len(space)} numbers (null keeps the environment's)."
        )
    return np.array([(own.span[0], 1 / own.span[1], count, 0) for own, count in zip(space, counts, strict=True)])


def _centred(own: StateVariable) -> tuple[float, float]:
    """The shift and scale that bring an input to about [-1, 1], as far as its range is known."""
    if own.moments:
        return own.moments[0], 1 / (own.moments[1] or 1.0)
    start, length = own.span
    return (start + length / 2, 2 / length) if own.bounded else (0.0, 1.0)


def _grid(name: str, cause: str, space: StateSpace, counts: list[int], tilings: int) -> Basis:
    inputs = _unit_inputs(name, space, counts)
    sides = [count + (tilings > 1) for count in counts]  # An offset grid needs one more cell to cover the range.
    size = _require_size(tilings * prod(sides), limits.FEATURES, cause, space)
    inputs[:, 3] = np.cumprod([1, *sides[:-1]])
    # Tiling t moves by t (1, 3, 5, ...) / tilings of a cell, so that no diagonal is favoured (Miller and Glanz 1996).
    offsets = np.outer(2 * np.arange(len(space)) + 1, np.arange(tilings)) % tilings / tilings
    return Basis(GRID, size, inputs, offsets=np.vstack([offsets, np.arange(tilings) * prod(sides)]))


def _tabular(space: StateSpace) -> Basis:
    if unsuited := [own.name for own in space if not (own.whole and own.bounded)]:
        raise UserError(
            f"features.name: tabular needs states that can be counted, and {unsuited[0]} is not a bounded whole "
            "number. Use aggregate or tiles."
        )
    return _grid("tabular", "name: tabular", space, [own.count for own in space], 1)


def _raw(space: StateSpace, scale: bool, constant: bool) -> Basis:
    rows = [
        (own.low, 1, own.count, 0) if own.nominal else (*(_centred(own) if scale else (0, 1)), 0, 0) for own in space
    ]
    size = sum(own.count if own.nominal else 1 for own in space) + constant
    _require_size(size, limits.DENSE_FEATURES, "name: raw", space)
    return Basis(RAW, size, np.array(rows, dtype=np.float64))


def _polynomial(config: FeaturesConfig, space: StateSpace) -> Basis:
    terms = [(), *all_terms(len(space), config.degree, config.cross, key="features.degree")]
    inputs = np.array([(*_centred(replace(own, moments=())), 0, 0) for own in space], dtype=np.float64)
    return Basis(POLYNOMIAL, len(terms), inputs, factors=factors(terms, len(space)).astype(np.float64))


def make_basis(config: FeaturesConfig, space: StateSpace, constant: bool = True) -> Basis:
    """constant: whether raw features end in a 1. A network has its own intercepts."""
    name, d = chosen_name(config, space), len(space)
    if name == "raw":
        return _raw(space, config.scale, constant)
    if name == "tabular":
        return _tabular(space)
    if text := [own.name for own in space if own.levels]:
        raise UserError(f"features.name: {name} needs numbers, and {text[0]} holds categories. Use raw or tabular.")
    if name == "polynomial":
        return _polynomial(config, space)
    if name == "aggregate":
        return _grid(name, f"groups: {config.groups}", space, [config.groups] * d, 1)
    if name == "tiles":
        cause = f"tiles: {config.tiles} with {config.tilings} tilings"
        return _grid(name, cause, space, [config.tiles] * d, config.tilings)
    if name == "fourier":
        size = (config.order + 1) ** d if config.cross else 1 + d * config.order
        _require_size(size, limits.DENSE_FEATURES, f"order: {config.order}", space)
        return Basis(FOURIER, size, _unit_inputs(name, space, [config.order + 1] * d), cross=config.cross)
    size = _require_size(config.centers**d, limits.DENSE_FEATURES, f"centers: {config.centers}", space)
    return Basis(RADIAL, size, _unit_inputs(name, space, [config.centers] * d), width=float(config.width))


def listed(table: Array) -> Basis:
    """The basis that looks up row s - 1 of a table, (S, D), for state s."""
    return Basis(LISTED, table.shape[1], np.zeros((1, 4)), rows=np.ascontiguousarray(table, dtype=np.float64))
