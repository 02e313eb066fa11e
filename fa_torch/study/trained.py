"""What has been trained so far, by member, so that no rung of halving and no larger study trains it again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fa_torch.arrays import State, unnest
from fa_torch.study.member import Lineage
from fa_torch.study.results import Curve, StackResult
from fa_torch.study.task import Task

# By their indices, the members that are wanted, each with the epoch at which to stop early. None is its own end.
Wanted = dict[int, int | None]


class TrainedStack(NamedTuple):
    """A trained stack, in terms that hold for any study that has its members."""

    result: StackResult
    lineages: list[Lineage]
    lengths: list[tuple[int, ...]]
    stop: int | None
    states: State  # From which its members can go on, along axis 0. Empty if they cannot.


def take_rows(task: Task[Any], result: StackResult, rows: list[int]) -> StackResult:
    if rows == list(range(len(result.members))):
        return result
    curves = {tag: Curve(steps, values[rows]) for tag, (steps, values) in result.curves.items()}
    members = [result.members[row] for row in rows]
    return replace(result, members=members, outcome=task.take(result.outcome, rows), curves=curves)


class Trained:
    def __init__(self, kept: Iterable[TrainedStack] = ()) -> None:
        """kept: by the finished run that this study grows from."""
        self._entries: list[TrainedStack] = []
        self._places: dict[Lineage, list[tuple[TrainedStack, int]]] = defaultdict(list)  # With the member's row.
        for entry in kept:
            self._add(entry)
        self.kept = set(self._places)

    def _add(self, entry: TrainedStack) -> None:
        self._entries.append(entry)
        for row, lineage in enumerate(entry.lineages):
            self._places[lineage].append((entry, row))

    def add(self, task: Task[Any], result: StackResult, stop: int | None) -> None:
        outcome = {name: values for name, values in result.outcome.items() if not name.startswith("state/")}
        lineages = [task.lineages[index] for index in result.members]
        lengths = [task.lengths[task.members[index].setting] for index in result.members]
        states = unnest("state", result.outcome)
        states = states if stop or np.any(states.get("extendable")) else {}
        self._add(TrainedStack(replace(result, outcome=outcome), lineages, lengths, stop, states))

    def forget_unusable(self, task: Task[Any]) -> None:
        """Before a larger study is trained."""
        entries, self._entries, self._places = self._entries, [], defaultdict(list)
        for entry in entries:
            if task.is_reusable(entry.result):
                self._add(entry)

    def _find(self, task: Task[Any], member: int, stop: int | None) -> tuple[TrainedStack, int] | None:
        length = task.lengths[task.members[member].setting]
        places = self._places.get(task.lineages[member], ())
        return next(((own, row) for own, row in places if own.stop == stop and own.lengths[row] == length), None)

    def missing(self, task: Task[Any], wanted: Wanted) -> Wanted:
        return {member: stop for member, stop in sorted(wanted.items()) if not self._find(task, member, stop)}

    def state(self, task: Task[Any], member: int, stop: int | None) -> State | None:
        """The furthest state from which a member can go on to this stop. `done` says how far that is."""
        length = task.lengths[task.members[member].setting]
        usable = [
            (entry.states, row)
            for entry, row in self._places.get(task.lineages[member], ())
            if entry.states and (stop is None or entry.states["done"][row] <= stop)
            if entry.lengths[row] == length or (entry.lengths[row] < length and entry.states["extendable"][row])
        ]
        states, row = max(usable, key=lambda place: place[0]["done"][place[1]], default=(None, 0))
        return states and {name: values[row, ...] for name, values in states.items()}

    def results(self, task: Task[Any], wanted: Wanted) -> list[StackResult]:
        """Numbered as the members of `task.only(sorted(wanted))`."""
        entries: dict[int, TrainedStack] = {}
        members: dict[int, dict[int, int]] = defaultdict(dict)  # For each stack, by row.
        for position, member in enumerate(sorted(wanted)):
            found = self._find(task, member, wanted[member])
            assert found is not None, "train comes first"
            entries[id(found[0])], members[id(found[0])][found[1]] = found[0], position
        return [
            replace(take_rows(task, entries[key].result, list(own)), members=list(own.values()))
            for key, own in members.items()
        ]

    def of_study(self, task: Task[Any]) -> list[TrainedStack]:
        """The stacks that hold some of this study's members, and that a larger study could use."""
        self.forget_unusable(task)
        present = {(task.lineages[index], task.lengths[member.setting]) for index, member in enumerate(task.members)}
        return [own for own in self._entries if not present.isdisjoint(zip(own.lineages, own.lengths, strict=True))]
