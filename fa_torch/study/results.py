"""What training yields: each stack's result, and the scores of members and settings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.study.intervals import Estimate


class Curve(NamedTuple):
    steps: Array  # (T,) whole numbers, the same for all members of a setting. A few hundred at most.
    values: Array  # (M, T), NaN where a member has no value.


@dataclass(frozen=True)
class StackResult:
    members: list[int]  # Indices into the task's members, in the stack's order.
    outcome: State
    curves: dict[str, Curve]
    device: str
    engine: str


@dataclass(frozen=True)
class Scores:
    members: dict[str, Array]  # By metric, a value for each of the task's members.
    diverged: Array  # A flag for each of them.
    settings: list[dict[str, Estimate]]  # For each setting, by metric.
    # For each setting, the share of its full work at which halving stopped it. NaN for one that finished.
    stopped_at: Array = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        if not len(self.stopped_at):
            object.__setattr__(self, "stopped_at", np.full(len(self.settings), np.nan))
