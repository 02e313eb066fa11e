"""What has been trained so far, by member, so that no rung of halving and no larger study trains it again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fa_torch.arrays import State, nest, unnest
from fa_torch.storage.files import check_format, interpreting, read_arrays, write_arrays
from fa_torch.study.checkpoints import as_arrays, from_arrays
from fa_torch.study.member import Lineage
from fa_torch.study.results import Curve, StackResult
from fa_torch.study.task import Task

KEPT = "members.safetensors"  # In a finished run, for it to grow from.
FORMAT = 1
_REMEDY = "Delete that file and train again: the members that it held are then trained anew."
# By their indices, the members that are wanted, each with the epoch at which to stop early. None is its own end.
Wanted = dict[int, int | None]


class _Entry(NamedTuple):
    """A trained stack, in terms that hold for any study that has its members."""

    result: StackResult
    lineages: list[Lineage]
    lengths: list[tuple[int, ...]]
    stop: int | None
    states: State  # From which its members can go on, along axis 0. Empty if they cannot.


def _rows(task: Task[Any], result: StackResult, rows: list[int]) -> StackResult:
    if rows == list(range(len(result.members))):
        return result
    curves = {tag: Curve(steps, values[rows]) for tag, (steps, values) in result.curves.items()}
    members = [result.members[row] for row in rows]
    return replace(result, members=members, outcome=task.take(result.outcome, rows), curves=curves)


class Trained:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._places: dict[Lineage, list[tuple[_Entry, int]]] = defaultdict(list)  # A member's stacks, and its row.
        self.kept: set[Lineage] = set()  # The members that came from a finished run.

    def _add(self, entry: _Entry) -> None:
        self._entries.append(entry)
        for row, lineage in enumerate(entry.lineages):
            self._places[lineage].append((entry, row))

    def add(self, task: Task[Any], result: StackResult, stop: int | None) -> None:
        outcome = {name: values for name, values in result.outcome.items() if not name.startswith("state/")}
        lineages = [task.lineages[index] for index in result.members]
        lengths = [task.lengths[task.members[index].setting] for index in result.members]
        self._add(_Entry(replace(result, outcome=outcome), lineages, lengths, stop, unnest("state", result.outcome)))

    def forget_unusable(self, task: Task[Any]) -> None:
        """Before a larger study is trained."""
        entries, self._entries, self._places = self._entries, [], defaultdict(list)
        for entry in entries:
            if task.is_reusable(entry.result):
                self._add(entry)

    def _find(self, task: Task[Any], member: int, stop: int | None) -> tuple[_Entry, int] | None:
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
        entries: dict[int, _Entry] = {}
        members: dict[int, dict[int, int]] = defaultdict(dict)  # For each stack, by row.
        for position, member in enumerate(sorted(wanted)):
            found = self._find(task, member, wanted[member])
            assert found is not None, "train comes first"
            entries[id(found[0])], members[id(found[0])][found[1]] = found[0], position
        return [
            replace(_rows(task, entries[key].result, list(own)), members=list(own.values()))
            for key, own in members.items()
        ]

    def write(self, task: Task[Any], best: int, folder: Path) -> None:
        """Keep what a larger study could use. best: the winning setting."""
        winners = {task.lineages[index] for index in task.members_by_setting()[best]}
        self.forget_unusable(task)
        present = {(task.lineages[index], task.lengths[member.setting]) for index, member in enumerate(task.members)}
        entries = [own for own in self._entries if not present.isdisjoint(zip(own.lineages, own.lengths, strict=True))]
        arrays, headers, room = State(), list[dict[str, Any]](), task.state_bytes
        for entry in reversed(entries):  # The latest states are the ones most worth their room.
            room -= sum(values.nbytes for values in entry.states.values())
            for part in _parts(task, entry if room >= 0 else entry._replace(states={}), winners):
                own, header = _as_arrays(part)
                arrays |= nest(str(len(headers)), own)
                headers.append(header)
        if headers:
            write_arrays(folder / KEPT, arrays, {"format": FORMAT, "stacks": headers})

    @classmethod
    def read(cls, folder: Path) -> "Trained":
        """What the finished run in this folder has kept, if anything."""
        trained = cls()
        if (path := folder / KEPT).is_file():
            arrays, header = read_arrays(path, remedy=_REMEDY)
            check_format(path, header.get("format"), FORMAT, _REMEDY)
            by_stack: dict[str, State] = defaultdict(dict)
            for name, values in arrays.items():
                by_stack[name.partition("/")[0]][name.partition("/")[2]] = values
            with interpreting(path, _REMEDY):
                for number, own in enumerate(header["stacks"]):
                    trained._add(_from_arrays(by_stack[str(number)], own))
        trained.kept = set(trained._places)
        return trained


def _parts(task: Task[Any], entry: _Entry, winners: set[Lineage]) -> Iterable[_Entry]:
    """The stack, without what only the winner's first seed needs, and so in two parts if it has that."""
    extra = task.winner_only
    if not any(name.startswith(extra) for name in entry.result.outcome):
        yield entry
        return
    wins = [lineage in winners and lineage.seed == task.config.seed and not entry.stop for lineage in entry.lineages]
    for flag in dict.fromkeys(wins):
        rows = [row for row, own in enumerate(wins) if own == flag]
        result = _rows(task, entry.result, rows)
        outcome = {name: values for name, values in result.outcome.items() if flag or not name.startswith(extra)}
        lineages, lengths = [entry.lineages[row] for row in rows], [entry.lengths[row] for row in rows]
        states = {name: values[rows] for name, values in entry.states.items()}
        yield _Entry(replace(result, outcome=outcome), lineages, lengths, entry.stop, states)


def _as_arrays(entry: _Entry) -> tuple[State, dict[str, Any]]:
    arrays, header = as_arrays(replace(entry.result, members=[]))
    settings: dict[tuple[str, Sequence[int]], int] = {}
    members = [
        (settings.setdefault((setting, length), len(settings)), seed, -1 if fold is None else fold)
        for (setting, seed, fold), length in zip(entry.lineages, entry.lengths, strict=True)
    ]
    arrays |= nest("state", entry.states) | {"members": np.array(members)}
    return arrays, header | {"settings": list(settings), "stop": entry.stop}


def _from_arrays(arrays: State, header: dict[str, Any]) -> _Entry:
    members, settings = arrays["members"].tolist(), header["settings"]
    lineages = [Lineage(settings[setting][0], seed, None if fold < 0 else fold) for setting, seed, fold in members]
    lengths = [tuple(settings[setting][1]) for setting, _, _ in members]
    result = replace(from_arrays(arrays, header), members=list(range(len(members))))
    return _Entry(result, lineages, lengths, header["stop"], unnest("state", arrays))
