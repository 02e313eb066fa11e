"""Each setting's paired difference from the best setting, in numbers and in words."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from fa_torch.arrays import Array
from fa_torch.report.elements import number
from fa_torch.study.intervals import Bounds, Estimate, PairedScores, paired_difference

_NAMES_LENGTH = 130  # Characters of the headline.
TIED_MARK = "≈"


def from_winner(values: Array, paired: PairedScores, winner: int, bounds: Bounds) -> list[Estimate]:
    """Each value less the winner's, with a 95% interval. values: (settings,), NaN for those that are not compared.

    The best of many equal settings leads by luck, so the intervals widen with the number of contenders. That
    starts at all settings, and falls to those whose intervals still cover zero.
    """
    with np.errstate(invalid="ignore"):
        differences = values - values[winner]
    n_contenders = int(np.isfinite(differences).sum())
    while True:
        _, margins = paired_difference(paired.values, paired.values[winner], paired.overlap, n_contenders)
        if (remaining := int((np.abs(differences) <= margins).sum())) >= n_contenders:
            break
        n_contenders = remaining
    low, high = bounds.of_differences().interval(differences, margins)
    return list(map(Estimate, differences.tolist(), low.tolist(), high.tolist()))


def covers_zero(difference: Estimate) -> bool:
    return difference.low <= 0 <= difference.high


def cell(difference: Estimate) -> str:
    """For a table."""
    value, low, high = (("+" if end > 0 else "") + number(end, digits=3) for end in difference)
    if np.isnan(difference.low):
        return value
    return f"{value} ({low} to {high})" + f" {TIED_MARK}" * covers_zero(difference)


def in_words(labels: Sequence[str], differences: Sequence[Estimate], over: str, noun: str) -> str:
    """labels and differences: of the compared settings or runs other than the winner, from the best down."""
    known = [(label, own) for label, own in zip(labels, differences, strict=True) if not np.isnan(own.low)]
    if not known:
        return f"No paired interval can be formed over {over}, so the lead of the best {noun} may be luck."
    tied = [label for label, own in known if covers_zero(own)]
    if not tied:
        label, nearest = known[0]
        whom = f"the other {noun}" if len(known) == 1 else f"all {len(known):,} other {noun}s"
        return f"Paired over {over}, the best beats {whom}. The next, {label}, differs by {cell(nearest)}."
    n_named = max(1, sum(length <= _NAMES_LENGTH for length in accumulate(map(len, tied))))
    named = "; ".join(tied[:n_named])
    if len(tied) > n_named:
        named += f"; and {len(tied) - n_named:,} more, marked {TIED_MARK} in the table"
    count = f"{len(tied):,} {noun}{'s' * (len(tied) > 1)}"
    return f"Paired over {over}, {count} cannot be told from the best: {named}."
