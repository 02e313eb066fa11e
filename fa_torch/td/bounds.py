"""Refuse states that lie so far outside a basis's bounds that its features cannot tell them apart.

Margins are in widths of an input's range.
"""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.features.maps import FOURIER, GRID, LISTED, RADIAL, SCALE, SHIFT, Basis
from fa_torch.features.space import StateSpace

# By basis, for the environment's own bounds. raw and polynomial do not clip, so only a wrong scale harms them.
_MARGINS = {"tabular": 0.0, "raw": 10.0, "polynomial": 1.0}
_CLIPPED_MARGIN = 0.1
_TOLERATED_SHARE = 0.02
# Bounds from the config may be meant to clip, so they are refused only if they miss most states by far.
_WIDE_MARGIN = 1.0
_TOLERATED_SHARE_IF_GIVEN = 0.5
_FEWEST_OUTSIDE = 10


class BoundsCheck:
    """Counts the training states beyond each limit. Arrays are (2, d), for the lower and the upper side."""

    def __init__(self, declared: StateSpace, space: StateSpace, basis_name: str, scaled: bool) -> None:
        """space: the declared one, with the config's bounds. scaled: whether raw features use the bounds."""
        self.space, self.seen, self.outside = space, 0, np.zeros((2, len(space)), np.int64)
        self.limits, self.tolerated_share = np.tile([[-np.inf], [np.inf]], len(space)), np.ones((2, len(space)))
        margin = _MARGINS.get(basis_name, _CLIPPED_MARGIN)
        for j, (own, used) in enumerate(zip(declared, space, strict=True)):
            if used.bounded and not used.nominal and (scaled or basis_name != "raw"):
                given, (start, width) = np.array([used.low != own.low, used.high != own.high]), used.span
                margins = width * np.where(given, max(margin, _WIDE_MARGIN), margin)
                self.limits[:, j] = start - margins[0], start + width + margins[1]
                self.tolerated_share[:, j] = np.where(given, _TOLERATED_SHARE_IF_GIVEN, _TOLERATED_SHARE)

    def add(self, states: Array, source: str) -> None:
        """Count (N, d) more states, and refuse if too many of all so far were outside."""
        outside = np.array([states < self.limits[0], states > self.limits[1]])
        self.seen, self.outside = self.seen + len(states), self.outside + outside.sum(axis=1)
        too_many = (self.outside >= _FEWEST_OUTSIDE) & (self.outside > self.tolerated_share * self.seen)
        for j in np.flatnonzero(too_many.any(axis=0)).tolist():
            own = self.space[j]
            raise UserError(
                f"{source}: {own.name} was far outside its bounds, {own.low:g} to {own.high:g}, in "
                f"{self.outside[:, j].sum():,} of {self.seen:,} states; it lately ran from {states[:, j].min():g} to "
                f"{states[:, j].max():g}. The features cannot represent such states. Set features.low and "
                "features.high to its real range."
            )


def check_states(declared: StateSpace, basis_name: str, basis: Basis, states: Array) -> None:
    """For a trained agent: refuse states that fit neither its environment's space nor its basis's bounds."""
    clips = basis.kind in (GRID, FOURIER, RADIAL)
    for j, (own, column) in enumerate(zip(declared, states.T, strict=True)):
        low, high, margin = own.low, own.high, np.inf
        if basis.kind != LISTED and not own.nominal:
            shift, width = basis.inputs[j, SHIFT], 1 / basis.inputs[j, SCALE]
            if clips:  # It maps its bounds to [0, 1].
                low, high, margin = min(low, shift), max(high, shift + width), _WIDE_MARGIN * width
            elif (shift, width) != (0, 1):  # It maps them to [-1, 1].
                low, high = min(low, shift - width), max(high, shift + width)
        if own.whole and (basis_name == "tabular" or not own.moments):
            low, high = np.ceil(low), np.floor(high)
            for value in column[(column < low) | (column > high) | (column % 1 != 0)]:
                raise UserError(f"{own.name}: {value:g} should be a whole number from {low:g} to {high:g}.")
        for value in column[(column < low - margin) | (column > high + margin)]:
            raise UserError(
                f"{own.name}: {value:g} is far outside {low:g} to {high:g}, where the agent's features "
                "end. Check the state, or train with features.low and features.high that include it."
            )
