"""Recognise numbers that lie far outside the rest, so that they do not set the scale at which an agent learns."""

from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np
import xxhash

from fa_torch.arrays import Array

_GAP = 10.0  # An isolated value is further from its neighbour than this many times the span of the values within.
_FENCE = 12.0  # In typical deviations from the median.
_EARLY_FENCE = 1000.0  # While the sample is too small to trust.
_TRUSTED_SAMPLE = 16
_SAMPLE = 128
_RECENT = 32
_LAGGING_SHARE = 1 / 8  # The share of recent values that may stay behind when a number moves to a new range.
_MOVED_WIDTH = 100.0  # Bounds that widen by this factor at once also mark such a move.
_EXTREMES = 8
_KEPT_BOUNDS = 32


def _median_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """The deviation is the 2/3 quantile of the nonzero distances from the median: about σ for normal values."""
    if len(distinct := set(values)) >= max(_TRUSTED_SAMPLE / 2, len(values) / 3):
        values = list(distinct)  # Among varied values, one that repeats is a code, however common it is.
    median = sorted(values)[(len(values) - 1) // 2]
    distances = sorted([abs(value - median) for value in values if value != median]) or [0.0]
    return median, distances[2 * (len(distances) - 1) // 3]


def _extend_to_gap(low: float, high: float, others: Iterable[float]) -> tuple[float, float]:
    """Widen a range by the other values, nearest first, leaving out the isolated ones."""
    middle = (low + high) / 2
    for value in sorted(others, key=lambda value: abs(value - middle)):
        if low == high or max(low - value, value - high) <= _GAP * (high - low):
            low, high = min(low, value), max(high, value)
    return low, high


def clip_isolated(numbers: Array) -> Array:
    """A copy of (N, columns) numbers, with each column's isolated values moved to the edge of the rest."""
    clipped = np.array(numbers, order="C")
    for column in clipped.T:
        values = column[~np.isnan(column)]
        changes = values[np.diff(values, prepend=np.nan) != 0]
        if len(changes) < _TRUSTED_SAMPLE:
            continue
        median, deviation = _median_and_deviation(np.sort(changes)[:: 1 + len(changes) // 1024].tolist())
        if (far := np.abs(values - median) > _FENCE * deviation).any():
            near = values[~far]
            column.clip(*_extend_to_gap(near.min(), near.max(), np.unique(values[far]).tolist()), out=column)
    return clipped


@dataclass(slots=True)
class UsualRange:
    """The bounds within which one number of a stream of contexts usually lies.

    Only changes of value are sampled, so that neither a stuck sensor nor a number that is mostly 0 fills the sample.
    """

    observed: int = 0
    changes: int = 0
    sample: list[float] = field(default_factory=list)  # A reservoir.
    recent: list[float] = field(default_factory=list)
    former: list[float] = field(default_factory=list)  # The bounds that it moved out of, and may return to.
    lowest: float = inf  # Of the observed values that were within the bounds, and so were learned as numbers.
    highest: float = -inf
    # Each entry is [since, low, high]: the bounds that hold for decisions which got their default reward after `since`.
    history: list[list[float]] = field(default_factory=lambda: [[0, -inf, inf]])

    @property
    def wants_every_value(self) -> bool:
        return self.observed < _RECENT

    def bounds(self, decision: float = inf) -> tuple[float, float]:
        for since, low, high in reversed(self.history):  # noqa: B007
            if since < decision:
                break
        return low, high

    def observe(self, value: float, defaulted: int) -> bool:
        """Count a value. Returns whether what was learned about this number is at a wrong scale, and must be dropped.

        defaulted: the last decision to have got its default reward.
        """
        recent = self.recent
        self.observed += 1
        if recent and value == recent[-1]:
            return False
        self.changes += 1
        recent.append(value)
        del recent[:-_RECENT]
        _, low, high = self.history[-1]
        left = not low <= value <= high and self._recent_share(low, high) <= _LAGGING_SHARE
        returned = bool(self.former) and self._recent_share(*self.former) >= 1 - _LAGGING_SHARE
        restart = left or returned
        slot = len(self.sample) if self.changes <= _SAMPLE else xxhash.xxh32_intdigest(b"", self.changes) % self.changes
        if restart or slot < _SAMPLE:
            before, trusted = [low, high], len(self.sample) > _TRUSTED_SAMPLE
            self.sample[slot : slot + 1] = [value]
            low, high = self._update_bounds(defaulted)
            if restart := restart or (trusted and high - low > _MOVED_WIDTH * (before[1] - before[0])):
                self.sample, self.changes, self.former = recent[:], len(recent), [] if returned else before
                low, high = self._update_bounds(defaulted)
            if restart := restart or self.lowest < low - (high - low) or self.highest > high + (high - low):
                self.lowest, self.highest = inf, -inf
        if low <= value <= high and not self.lowest <= value <= self.highest:
            self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
        return restart

    def _recent_share(self, low: float, high: float) -> float:
        full = len(self.recent) == _RECENT
        return sum(low <= value <= high for value in self.recent) / _RECENT if full else 0.5

    def _update_bounds(self, defaulted: int) -> tuple[float, float]:
        median, deviation = _median_and_deviation(self.sample)
        reach = deviation * (_FENCE if len(self.sample) >= _TRUSTED_SAMPLE else _EARLY_FENCE)
        low, high = self.bounds()
        if reach > 0 and max(abs(median - reach - low), abs(median + reach - high)) > reach / 4:
            earlier = [entry for entry in self.history[1 - _KEPT_BOUNDS :] if entry[0] < defaulted]
            self.history = [*earlier, [defaulted, median - reach, median + reach]]
        return self.bounds()


@dataclass(slots=True)
class ExtremeRewards:
    """The few lowest and highest rewards, each list sorted. Those that are isolated lie outside `bounds`.

    A size of reward that recurs fills its list, and is then no longer isolated.
    """

    lowest: list[float] = field(default_factory=list)
    highest: list[float] = field(default_factory=list)
    observed: int = 0
    # A reward in this range changes neither list, and need not be observed. It is empty at first.
    inner_low: float = inf
    inner_high: float = -inf
    low: float = -inf  # The bounds, which are infinite on a side without an isolated reward.
    high: float = inf

    def observe(self, reward: float) -> bool:
        """Count a reward. Returns whether an earlier one has turned out to be isolated."""
        earlier = [value for value in self.lowest + self.highest if self.low <= value <= self.high]
        insort(self.lowest, reward)
        insort(self.highest, reward)
        del self.lowest[_EXTREMES:], self.highest[:-_EXTREMES]
        self.observed += 1
        if self.observed < 4 * _EXTREMES:
            return False
        self.inner_low, self.inner_high = self.lowest[-1], self.highest[0]
        low, high = _extend_to_gap(self.inner_low, self.inner_high, self.lowest + self.highest)
        self.low, self.high = low if low > self.lowest[0] else -inf, high if high < self.highest[-1] else inf
        return not all(self.low <= value <= self.high for value in earlier)

    def mean_and_variance(self, count: int) -> tuple[float, float]:
        """Of `count` rewards clipped to the bounds, taking those in neither list as uniform over the inner range."""
        middle, others = (self.inner_low + self.inner_high) / 2, max(count - 2 * _EXTREMES, 0)
        offsets = np.clip(self.lowest + self.highest, self.low, self.high) - middle
        total = others + len(offsets)
        squares = np.square(offsets).sum() + others * (self.inner_high - self.inner_low) ** 2 / 12
        return middle + offsets.sum() / total, squares / total - (offsets.sum() / total) ** 2
