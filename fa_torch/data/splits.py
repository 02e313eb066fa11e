"""Divide rows at random but evenly by class, by whole groups, or in time order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.seeds import generator


@dataclass(frozen=True)
class Strata:
    """What a split must respect, for each of N rows."""

    n_rows: int
    labels: Array | None = None  # Each part gets its share of each class.
    groups: Array | None = None  # Rows of one group stay together.
    times: Array | None = None  # Later parts hold later rows, and rows of one time stay together.

    def _line_up(self, rows: Array, rng: np.random.Generator, large_first: bool) -> tuple[Array, Array, Array]:
        """Put the units (rows, groups or times) in line, class by class.

        Returns each row's place in line, and the size and class of the unit in each place.
        """
        together = self.groups if self.times is None else self.times
        if together is None:
            unit, sizes = np.arange(len(rows)), np.ones(len(rows), dtype=np.int64)
        else:
            _, unit, sizes = np.unique(together[rows], return_inverse=True, return_counts=True)
        kinds = np.zeros(len(sizes), dtype=np.int16)
        if self.times is not None:
            return unit, sizes, kinds
        if self.labels is not None:  # A group counts as its rarest class.
            labels = self.labels[rows].astype(np.int64)
            rarity = np.argsort(np.argsort(-np.bincount(labels), kind="stable")).astype(np.int16)
            np.maximum.at(kinds, unit, rarity[labels])
        order = rng.permutation(len(sizes))
        if large_first and together is not None:
            order = order[np.argsort(-sizes[order], kind="stable")]
        order = order[np.argsort(kinds[order], kind="stable")]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return places[unit], sizes[order], kinds[order]

    def _units(self) -> str:
        return "distinct times" if self.times is not None else "groups" if self.groups is not None else "rows"

    def hold_out(self, rows: Array, fraction: float, seed: int, purpose: str, key: str) -> Array:
        """A flag for each of the rows: true for about that fraction, the latest if rows have times."""
        places, sizes, kinds = self._line_up(rows, generator(seed, purpose), large_first=False)
        if len(sizes) < 2:
            raise UserError(f"{key}: {fraction} needs at least 2 {self._units()} to divide, and there is {len(sizes)}.")
        totals = np.bincount(kinds, sizes)
        # How far through its class the middle of each unit lies.
        position = (np.cumsum(sizes) - sizes / 2 - (np.cumsum(totals) - totals)[kinds]) / totals[kinds]
        held = position > 1 - fraction
        held[position.argmax()], held[position.argmin()] = True, False
        if not held.any():
            held[-1] = True
        flags: Array = held[places]
        return flags

    def deal(self, rows: Array, n_parts: int | None, seed: int, key: str = "validation.folds") -> Array:
        """Each row's part, from 0. None gives each row, or each group, a part of its own."""
        if n_parts is None and self.groups is None:
            return np.arange(len(rows))
        places, sizes, _ = self._line_up(rows, generator(seed, "folds"), large_first=True)
        n_parts = n_parts or max(2, len(sizes))
        if len(sizes) < n_parts:
            raise UserError(
                f"{key} needs at least {n_parts} {self._units()}, and there are {len(sizes)} outside the test."
            )
        index = np.arange(len(sizes))
        if self.times is not None:
            # Even shares of the rows, with no part left empty by a time that many rows share.
            wanted = np.searchsorted(np.cumsum(sizes) - sizes / 2, np.arange(1, n_parts) * len(rows) / n_parts)
            steps = np.arange(1, n_parts)
            cuts = np.maximum.accumulate((wanted - steps).clip(0, len(sizes) - n_parts)) + steps
            parts = np.searchsorted(cuts, index, "right")
        elif self.groups is None:
            parts = index % n_parts
        else:  # Each round gives its largest group to the part with the fewest rows so far.
            parts, filled = np.empty_like(index), np.zeros(n_parts)
            for start in range(0, len(sizes), n_parts):
                turn = index[start : start + n_parts]
                turn = turn[np.argsort(-sizes[turn], kind="stable")]
                parts[turn] = np.argsort(filled, kind="stable")[: len(turn)]
                filled[parts[turn]] += sizes[turn]
        dealt: Array = parts[places]
        return dealt


TEST = -1  # The part of the test rows.
# Besides folds 0, 1, ..., a model may be fitted to:
NON_TEST = -1
EVERY_ROW = -2


@dataclass(frozen=True)
class Splits:
    part: Array  # (N,) each row's part.
    n_folds: int
    ordered: bool  # Fold f trains on parts 0 ... f and validates on part f + 1, not on part f against the rest.

    @classmethod
    def make(cls, strata: Strata, folds: int | str | None, test_fraction: float, seed: int) -> "Splits":
        rows, part = np.arange(strata.n_rows), np.full(strata.n_rows, TEST)
        if test_fraction > 0:
            rows = rows[~strata.hold_out(rows, test_fraction, seed, "test", "validation.test_fraction")]
        ordered = strata.times is not None
        if folds is None:
            part[rows] = 0
            return cls(part, 0, False)
        if len(rows) < 2:
            raise UserError(f"validation.folds: {folds} needs at least 2 rows, and there is {len(rows)}.")
        part[rows] = strata.deal(rows, None if isinstance(folds, str) else folds + ordered, seed)
        return cls(part, int(part.max()) + 1 - ordered, ordered)

    @cached_property
    def longest(self) -> int:
        """The most rows that any part has, the test apart."""
        return int(np.bincount(self.part + 1)[1:].max())

    def valid_part(self, fold: int) -> int:
        return fold + self.ordered

    def trains_on(self, fold: int, part: Array) -> Array:
        """Whether a fold is fitted to each of these parts."""
        if fold < 0:
            return part >= (0 if fold == NON_TEST else TEST)
        flags: Array = (part != TEST) & ((part <= fold) if self.ordered else (part != fold))
        return flags

    def train(self, fold: int) -> Array:
        return np.flatnonzero(self.trains_on(fold, self.part))

    def valid(self, fold: int) -> Array:
        return np.flatnonzero(self.part == self.valid_part(fold)) if fold >= 0 else np.arange(0)

    @property
    def test(self) -> Array:
        return np.flatnonzero(self.part == TEST)
