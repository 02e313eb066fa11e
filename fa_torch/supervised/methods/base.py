"""What the task asks of a method of fitting, and the result of one member."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.study.task import Stack, StudyResults
from fa_torch.supervised.fitted import FittedModel
from fa_torch.supervised.metrics import as_records, metric_sums
from fa_torch.supervised.prepared import FitSpec

# The names under which a stack's outcome, and so a checkpoint, holds these fields of `FitResult`.
STORED_AS = {"status": "diverged", "train_sums": "train_tally", "valid_sums": "valid_tally"}
_ABSENT = np.empty(0)


class FitResult(NamedTuple):
    """One member's row of its stack's outcome. An array that the stack did not keep is empty."""

    diverged: bool  # The fit failed, or a loss is not finite.
    status: int  # 0, or why the fit failed.
    train_sums: Array  # See `metrics`.
    valid_sums: Array = _ABSENT
    valid_outputs: Array = _ABSENT  # (rows, K), padded to the longest fold.
    weights: Array = _ABSENT
    means: Array = _ABSENT  # Exact: (T, 1), of the features over the training rows.
    rank: float = np.nan  # Exact: of the centred features.
    left_out: Array = _ABSENT  # Closed-form leave-one-out: (K, N) residuals.
    valid_margin: float = np.nan  # Closed-form leave-one-out: half the width of the mse's interval.
    block_errors: Array = _ABSENT  # Closed-form leave-one-out: the mse of each block of rows, as in `block_means`.
    epochs: float = np.nan
    width: int = 0  # Gradient descent: of the stack's inputs, with padding.
    path: Array = _ABSENT  # Gradient descent on a line: (points, 2) slopes and intercepts.


def fit_results(outcome: State, classify: bool) -> list[FitResult]:
    columns = {name: outcome[key] for name in FitResult._fields[1:] if (key := STORED_AS.get(name, name)) in outcome}
    diverged = columns["status"] > 0
    for name in columns.keys() & {"train_sums", "valid_sums"}:
        diverged |= ~np.isfinite(as_records(columns[name], classify)["loss"]).all(axis=1)
    if "width" in columns:  # Stored once for the stack.
        columns["width"] = columns["width"].repeat(len(diverged))
    fields = (columns.get(name, repeat(FitResult._field_defaults.get(name))) for name in FitResult._fields[1:])
    return list(map(FitResult, diverged, *fields))


def sums_on_rows(specs: Sequence[FitSpec], outputs: Array, rows: Array) -> Array:
    """The metric sums of the outputs (M, n, K) that members with the same data gave for these rows."""
    thresholds = np.array([0.5 if spec.config.threshold == "auto" else spec.config.threshold for spec in specs])
    return metric_sums(outputs, specs[0].data.y[rows], specs[0].prepared.y_centre, thresholds)


class Method(ABC):
    supports_data_parallel = False

    def __init__(self, specs: Sequence[FitSpec]) -> None:
        """specs: all of the study's members that it will fit."""
        self._specs = specs

    @abstractmethod
    def check(self, spec: FitSpec) -> None:
        """Refuse a setting that cannot run, before any work starts."""

    @abstractmethod
    def stack_key(self, spec: FitSpec) -> Hashable:
        """Equal for members that can share a stack."""

    def max_stack_size(self, spec: FitSpec) -> int:
        return len(self._specs)

    @abstractmethod
    def build(self, specs: Sequence[FitSpec], data_parallel: bool = False, widest_fold: bool = True) -> Stack:
        """A stack at its start. Its outcome holds the weights unless its members are fitted to folds.

        widest_fold: pad inputs to the widest of all folds, not just the stack's, so that members can change stacks.
        """

    def predictions(self, specs: Sequence[FitSpec]) -> Stack:
        """One setting's members again, with their out-of-fold predictions."""
        return self.build(specs)

    def refit(self, specs: Sequence[FitSpec]) -> Stack:
        """A stack whose members are wanted for their weights, and not for their scores."""
        return self.build(specs)

    @abstractmethod
    def model(self, spec: FitSpec, result: FitResult) -> FittedModel: ...

    @abstractmethod
    def remedy(self, status: int) -> str:
        """What to change when a fit fails."""


class TrainedMember(NamedTuple):
    spec: FitSpec
    method: Method
    result: FitResult


def train_extra(
    results: StudyResults, name: str, method: Method, build: Callable[[list[FitSpec]], Stack], specs: list[FitSpec]
) -> list[TrainedMember]:
    """Fit models that are not members of the study, as one stack with checkpoints."""
    outcome = results.train_stack(name, lambda: build(specs))
    return list(map(TrainedMember, specs, repeat(method), fit_results(outcome, bool(specs[0].data.classes))))
