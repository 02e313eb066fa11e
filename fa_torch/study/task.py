"""What the runner asks of a task: to plan stacks, build them, score them, and conclude."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch

from fa_torch.arrays import Array, State
from fa_torch.config.study import C, Setting, Study, read_study
from fa_torch.report.elements import Element
from fa_torch.study.intervals import Bounds, Estimate, PairedScores, mean_and_margin
from fa_torch.study.member import Lineage, Member, lineages, member_ids
from fa_torch.study.results import Curve, Scores, StackResult

if TYPE_CHECKING:
    import pandas as pd

_STATE_BYTES, _SEARCH_STATE_BYTES = 2**22, 2**26


class Stack(Protocol):
    """Members that advance together. Results must not depend on where slices end or resume."""

    @property
    def device(self) -> torch.device:
        """Where its arithmetic really runs."""

    @property
    def engine(self) -> str:
        """The name of what does that arithmetic."""

    @property
    def progress(self) -> float:
        """From 0 to exactly 1, when it is finished."""

    def advance(self) -> None:
        """Work for a fraction of a second, so that signals and checkpoints never wait long."""

    def curves(self) -> dict[str, Curve]:
        """By TensorBoard tag, the points that are final so far."""

    def state(self) -> State:
        """All that `restore` needs to carry on exactly, in a stack built anew for the same members."""

    def restore(self, state: State) -> None: ...

    def outcome(self) -> State:
        """All that the task needs of a finished stack."""


@runtime_checkable
class Continuable(Protocol):
    """A stack whose members can stop early, and go on in other stacks, with no effect on their results.

    Under state/, its outcome may hold each member's state along axis 0. `done` counts the epochs or rounds so far,
    and `extendable` says whether they would have been the same had the member been set to train for longer.
    """

    def continue_from(self, states: Sequence[State]) -> None:
        """Start from one such state for each member. All have the same `done`."""

    def end_at(self, stop: int | None, most_bytes: int | None) -> None:
        """End early after this many epochs, and put the states in the outcome unless they are larger than this."""


class Rung(NamedTuple):
    """How far halving trains a setting before a cut."""

    n_members: int  # The setting's first n.
    stop: int | None  # The epoch at which they stop early.
    share: float  # Of the setting's full work.


@dataclass(frozen=True)
class StudyResults:
    """A trained and scored study, from which its task draws the conclusion."""

    best: int  # An index into the task's settings.
    scores: Scores
    stacks: list[StackResult]
    folder: Path  # The task writes model/ and any tables of its own here.
    # train_stack(name, build) trains a further stack, with checkpoints, and returns its outcome.
    train_stack: Callable[[str, Callable[[], Stack]], State]
    grown: bool = False  # A smaller study has been concluded on the same rows before.


@dataclass
class Conclusion:
    headline: list[str]  # The answer, in sentences.
    shown: list[str]  # The metrics that the ranked table shows, after the one that selects.
    metrics: dict[str, float] = field(default_factory=dict)  # Further metrics of the best setting.
    summary: dict[str, Any] = field(default_factory=dict)  # Further entries of summary.json.
    elements: list[Element] = field(default_factory=list)


class Task(ABC, Generic[C]):
    """The constructor reads and checks the data, so that mistakes surface before any work starts.

    It must not ask for the device, because `submit` builds a task on a login node.
    """

    step_name = "step"  # What the steps of curves count.
    plotted: tuple[str, ...] | None = None  # The curves that the report draws; None for all.
    independent = True  # A setting's members are independent, so their mean curve has an interval.
    supports_data_parallel = False  # Whether ranks can train one stack together.
    length_keys: tuple[str, ...] = ()  # The keys that say how long a member trains. A study may grow in them.
    split_keys: tuple[str, ...] = ()  # Those that `frozen_keys` may set.
    winner_only: tuple[str, ...] = ()  # Name prefixes of the outcome arrays that only the winner needs.
    in_saved_model: tuple[str, ...] = ()  # Prefixes of those that `from_saved_model` restores.
    refit_members = 0.0  # The work of `conclude`, in members.

    def __init__(self, study: Study[C], frame: "pd.DataFrame | None") -> None:
        self.study, self.config, self._frame = study, study.config, frame
        self.settings: list[Setting[C]] = study.settings
        self.members = [Member(i, seed) for i in range(len(self.settings)) for seed in self.seeds]
        self.fingerprint = ""  # A hash of the data, to notice a change before resuming.
        self.notes: list[str] = []  # What was done with the data. Printed first, and kept in the report.
        self.started_in_format_1 = False  # Set by the runner: checkpoints may come from version 0.1.
        self.data_parallel = False  # Set by the runner: every rank builds every stack, and takes part of each batch.

    @property
    def seeds(self) -> range:
        return range(self.config.seed, self.config.seed + self.config.seeds)

    @cached_property
    def member_ids(self) -> list[str]:
        return member_ids(self.settings, self.members)

    @cached_property
    def lengths(self) -> list[tuple[int, ...]]:
        """For each setting, its values of `length_keys`, with 0 for null."""
        return [tuple(attrgetter(name)(own.config) or 0 for name in self.length_keys) for own in self.settings]

    @cached_property
    def lineages(self) -> list[Lineage]:
        return lineages(self.settings, self.members, self.length_keys + self.split_keys, self.lengths)

    @property
    def state_bytes(self) -> int:
        """The most that a finished run keeps of its members' states, for them to be trained further."""
        return _SEARCH_STATE_BYTES if self.config.search.halving else _STATE_BYTES

    def remade(self, study: Study[C]) -> Self:
        """The task of another study, with the same DataFrame if there is one."""
        return type(self)(study, self._frame)

    def with_keys(self, values: Mapping[str, object]) -> Self:
        if not values:
            return self
        study = read_study(self.study.resolved, [f"{name}={value}" for name, value in values.items()])
        return self.remade(replace(study, name=self.study.name))

    def only(self, members: Sequence[int]) -> Self:
        """This task with some of its members, given in rising order. Its settings stay."""
        if len(members) == len(self.members):
            return self
        part = copy(self)
        part.members = [self.members[index] for index in members]
        for name in ("member_ids", "lineages"):
            if name in vars(self):
                setattr(part, name, [vars(self)[name][index] for index in members])
        return part

    def rung(self, setting: int, n_members: int, share: float) -> Rung:
        """About this share of the work of a setting with n_members. A variance needs at least two members."""
        chosen = min(n_members, max(2, round(share * n_members)))
        return Rung(chosen, None, chosen / n_members)

    def take(self, outcome: State, rows: list[int]) -> State:
        """The outcome of some of a stack's members."""
        return {name: values[rows] for name, values in outcome.items()}

    def from_saved_model(self, folder: Path, outcome: State, members: list[tuple[int, int]]) -> State:
        """The rest of a stack's outcome, from a finished run. members: each one's setting in that run, and seed."""
        return {}

    def is_reusable(self, stack: StackResult) -> bool:
        """Whether these members would have had the very same results in a larger study."""
        return True

    def frozen_keys(self, earlier: Study[C]) -> dict[str, float]:
        """The values of `split_keys` with which this study has the splits of a smaller one, where it would not."""
        return {}

    def has_splits_of(self, other: Self) -> bool:
        """other: this task with fewer settings."""
        return True

    def as_started(self, keys: Container[str]) -> Self:
        """The task that continues a run which recorded these config keys, and so lacks any that came later."""
        return self

    def describe(self) -> str:
        """Such as: 200 members (8 settings × 5 folds × 5 seeds)."""
        distinct = [len(set(values)) for values in zip(*self.members, strict=True)]
        counts = {"setting": distinct[0], "fold": distinct[2], "seed": distinct[1]}
        parts = " × ".join(f"{count:,} {name}s" for name, count in counts.items() if count > 1)
        return f"{len(self.members):,} members ({parts})" if parts else "1 member"

    @abstractmethod
    def plan(self, workers: int) -> list[list[int]]:
        """Partition the members into stacks, with at least one for each worker where that is possible."""

    @abstractmethod
    def build(self, members: list[int]) -> Stack:
        """A stack at its start. It may be asked for any part of a planned one."""

    @abstractmethod
    def score(self, finished: list[StackResult]) -> Scores:
        """A pure function of the stacks' results. A setting without members has no estimates."""

    @abstractmethod
    def conclude(self, results: StudyResults) -> Conclusion:
        """Save the model, and say what was found. It may be called again after an interruption."""

    def bounds(self, setting: int) -> Mapping[str, Bounds]:
        """By metric or curve, the values that it can take. No interval reaches beyond them."""
        return {}

    def paired_scores(self, finished: list[StackResult], scores: Scores) -> PairedScores:
        """What settings are compared on. By default, their seeds."""
        values = np.full((len(self.settings), len(self.seeds)), np.nan)
        settings, seeds, _ = zip(*self.members, strict=True)
        values[settings, np.array(seeds) - self.config.seed] = scores.members.get(self.study.select, np.nan)
        return PairedScores(values, f"{len(self.seeds):,} seeds" if len(self.seeds) > 1 else "one seed")

    def remedy(self, finished: list[StackResult]) -> str | None:
        """What to change when every member diverged. None if that is a result to report like any other."""
        return "Lower the step size."

    def partition(
        self, shape: Callable[[Member], Hashable], most: Callable[[Member], int], workers: int
    ) -> list[list[int]]:
        """Group members of one shape into even stacks of at most `most`, keeping settings whole if they fit."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, member in enumerate(self.members):
            groups[shape(member)].append(index)
        stacks: list[list[int]] = []
        for indices in groups.values():
            count = -(-len(indices) // max(1, most(self.members[indices[0]])))
            if len(groups) < 4 * workers:
                count = -(-count // workers) * workers
            n_settings = len({self.members[index].setting for index in indices})
            whole = len(indices) % n_settings == 0 and n_settings >= count * (1 if workers == 1 else 4)
            units = np.array(indices).reshape(n_settings if whole else len(indices), -1)
            stacks += [part.ravel().tolist() for part in np.array_split(units, min(count, len(units)))]
        return stacks

    def collect(self, finished: Sequence[StackResult], name: str) -> Array:
        """One number per member from the stacks' outcomes, in the members' order. NaN where there is none."""
        values = np.full(len(self.members), np.nan)
        for stack in finished:
            if name in stack.outcome:
                values[stack.members] = stack.outcome[name]
        return values

    def members_by_setting(self) -> list[Array]:
        """For each setting, the indices of its members."""
        settings = np.array([member.setting for member in self.members])
        counts = np.bincount(settings, minlength=len(self.settings))
        return np.split(np.argsort(settings, kind="stable"), np.cumsum(counts)[:-1])

    def over_seeds(self, metrics: Mapping[str, Array], diverged: Array) -> Scores:
        """Each setting's mean with its interval, over the members that did not diverge."""
        kept = {name: np.where(diverged, np.nan, values) for name, values in metrics.items()}
        table, settings = np.array(list(kept.values())), list[dict[str, Estimate]]()
        for setting, places in enumerate(self.members_by_setting()):
            if not len(places):
                settings.append({})
                continue
            bounds, found = self.bounds(setting), np.transpose(mean_and_margin(table[:, places])).tolist()
            settings.append({n: bounds.get(n, Bounds()).estimate(*own) for n, own in zip(kept, found, strict=True)})
        return Scores(kept, diverged, settings)
