"""Divide rows at random but evenly by class, by whole groups, in time order, or by groups and time together."""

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
    omitted: Array | None = None  # Flags the rows that no split may train or score on, such as those without a time.

    def _order_units(self, rows: Array, rng: np.random.Generator, large_first: bool) -> tuple[Array, Array, Array]:
        """Order the units (rows, groups or times) class by class.

        Returns each row's unit's position, and the size and class of the unit in each position.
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
        places, sizes, kinds = self._order_units(rows, generator(seed, purpose), large_first=False)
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

    def scored_periods(self, rows: Array, period: Array, seed: int, key: str) -> Array:
        """For each row, the one period in which its group is scored. A model scored there never sees the group.

        The chance of a period is the share of the group's rows that lie in it, so a group within one period
        loses no rows, and groups that last throughout are shared out evenly.
        """
        if self.groups is None or self.times is None:
            return period
        group = np.unique(self.groups[rows], return_inverse=True)[1]
        remaining = np.bincount(group)
        order, chosen = generator(seed, "periods").permutation(len(remaining)), np.full(len(remaining), -1)
        for now in range(int(period.max()) + 1):
            counts = np.bincount(group[period == now], minlength=len(remaining))
            free = order[(chosen[order] < 0) & (counts[order] > 0)]
            if not len(free):
                raise UserError(
                    f"{key}: {len(remaining):,} groups are too few to score each later period on groups of its own. "
                    "Use fewer folds, or remove validation.group to score the future of known groups."
                )
            chance = counts[free] / remaining[free]
            taken = (np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0) | (chance == 1)
            taken[chance.argmin()] &= chance.min() == 1 or not taken.all()  # Leave one for later periods.
            chosen[free[taken] if taken.any() else free[chance.argmax()]] = now
            remaining -= counts
        scored: Array = chosen[group]
        return scored

    def divide(self, rows: Array, fraction: float, seed: int, purpose: str, key: str) -> tuple[Array, Array]:
        """The rows to train on, and those held out. With both groups and times, some are neither."""
        held = self.hold_out(rows, fraction, seed, purpose, key)
        of_held_group = self.scored_periods(rows, held.astype(np.int64), seed, key) == 1
        return rows[~held & ~of_held_group], rows[held & of_held_group]

    def assign_parts(self, rows: Array, n_parts: int | None, seed: int, key: str = "validation.folds") -> Array:
        """Each row's part, from 0. None gives each row, or each group, a part of its own."""
        if n_parts is None and self.groups is None:
            return np.arange(len(rows))
        places, sizes, _ = self._order_units(rows, generator(seed, "folds"), large_first=True)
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
        else:
            parts = _balance(sizes, n_parts)
        return np.asarray(parts[places])


def _balance(sizes: Array, n_parts: int) -> Array:
    """Each group's part. Groups are assigned in rounds, the largest of a round to the part with the fewest rows."""
    parts, filled, start = np.empty(len(sizes), dtype=np.int64), np.zeros(n_parts), 0
    run_ends = np.append(np.flatnonzero(np.diff(sizes)) + 1, len(sizes))
    while start < len(sizes):
        turn = start + np.argsort(-sizes[start : start + n_parts], kind="stable")
        emptiest = np.argsort(filled, kind="stable")[: len(turn)]
        # Rounds of groups of one size all go the same way.
        rounds = max(1, (run_ends[np.searchsorted(run_ends, start, "right")] - start) // n_parts)
        parts[turn + n_parts * np.arange(rounds)[:, None]] = emptiest
        filled[emptiest] += rounds * sizes[turn]
        start += rounds * n_parts
    return parts


TEST = -1  # The part of the test rows.
# Besides folds 0, 1, ..., a model may be fitted to:
NON_TEST = -1
EVERY_ROW = -2


@dataclass(frozen=True)
class Splits:
    """Rows that every fold treats alike make a part. Part p is the rows that fold p validates on, or period p.

    Further parts hold the rows of groups that are scored in another period, and the rows that only the fit to
    every row uses.
    """

    part: Array  # (N,) each row's part.
    n_folds: int
    ordered: bool  # Fold f trains on periods 0 ... f and validates on part f + 1, not on part f against the rest.
    period: Array  # Of each part. -1 for the last two, which are the omitted rows and the test rows.
    scored_in: Array  # For each part, the period in which its groups are scored.

    @classmethod
    def make(cls, strata: Strata, folds: int | str | None, test_fraction: float, seed: int) -> "Splits":
        rows = np.arange(strata.n_rows) if strata.omitted is None else np.flatnonzero(~strata.omitted)
        test, ordered = rows[:0], strata.times is not None and folds is not None
        if test_fraction > 0:
            rows, test = strata.divide(rows, test_fraction, seed, "test", "validation.test_fraction")
        if folds is None:
            period = scored_in = np.zeros(len(rows), dtype=np.int64)
        elif len(rows) < 2:
            raise UserError(f"validation.folds: {folds} needs at least 2 rows, and there is {len(rows)}.")
        else:
            period = strata.assign_parts(rows, None if isinstance(folds, str) else folds + ordered, seed)
            scored_in = strata.scored_periods(rows, period, seed, "validation.folds")
        count, elsewhere = int(period.max()) + 1, period != scored_in
        pairs, places = np.unique(period[elsewhere] * count + scored_in[elsewhere], return_inverse=True)
        part = np.full(strata.n_rows, count + len(pairs))
        part[rows], part[test] = period, TEST
        part[rows[elsewhere]] = count + places
        periods, scored = (np.concatenate([np.arange(count), more, [-1, -1]]) for more in np.divmod(pairs, count))
        return cls(part, 0 if folds is None else count - ordered, ordered, periods, scored)

    @cached_property
    def longest(self) -> int:
        """The most rows that any part has, the test and the omitted rows apart."""
        return int(np.bincount(self.part + 1)[1 : len(self.period) - 1].max())

    def valid_part(self, fold: int) -> int:
        return fold + self.ordered

    def trains_on(self, fold: int, part: Array) -> Array:
        """Whether a fold is fitted to each of these parts."""
        allowed = (self.period >= 0) | (fold == EVERY_ROW)
        if fold >= 0:
            allowed &= self.scored_in != self.valid_part(fold)
            allowed &= (self.period <= fold) | (not self.ordered)
        flags: Array = allowed[part]
        return flags

    def train(self, fold: int) -> Array:
        return np.flatnonzero(self.trains_on(fold, self.part))

    def valid(self, fold: int) -> Array:
        return np.flatnonzero(self.part == self.valid_part(fold)) if fold >= 0 else np.arange(0)

    @property
    def test(self) -> Array:
        return np.flatnonzero(self.part == TEST)
