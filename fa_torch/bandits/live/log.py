"""The record of arms, decisions and rewards, from which every worker's model follows.

Decisions and rewards are each numbered from 1, in the order in which they were recorded.
"""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

from fa_torch.bandits.live.checks import Action, Context
from fa_torch.errors import UserError

DECISION_ID = re.compile(r"([0-9a-f]{12})-([1-9][0-9]{0,17})")  # A tag and a number.
# listed: by some worker's `actions`. added: by add_action, for every worker. known: only from an imported table.
ArmStatus = Literal["listed", "added", "known", "retired"]


class Event(NamedTuple):
    """Something to learn about a decision."""

    number: int
    arm: int
    context: Context
    reward: float | None  # None if none came in time.
    imported: bool = False
    replaces: int = 0  # The number of an earlier imported decision whose default reward this corrects.


class DecisionRow(NamedTuple):
    number: int
    tag: str  # Of the process that made it. With the number, it is the decision's ID. If imported, `Event.replaces`.
    time: float
    arm: int
    propensity: float | None  # None for a row of an imported table.
    offered: bytes  # A bit for each arm, lowest first.
    context: Context
    reward: float | None


class ImportedRow(NamedTuple):
    number: int
    arm: int
    reward: float


class LogHead(NamedTuple):
    rewards: int  # The number of the last reward,
    decisions: int  # and of the last decision.
    arms: int  # A count that rises whenever the arms change.


_Fields = tuple[str, float, int, float | None, bytes, Context]  # Those of a `DecisionRow` from tag to context.


def latest_plausible(now: float, window: float) -> float:
    """A decision with a later time was made under a wrong clock. It is as old as the one before it."""
    return now + max(window, 1.0)


def already_rewarded(decision_id: str) -> UserError:
    return UserError(f"The decision {decision_id} already has a reward, which stands.")


class MemoryLog:
    """The latest decisions of one process, with the methods of `Store`, which documents them.

    The model learns each reward at once, so `events` never lists one.
    """

    transaction = nullcontext

    def __init__(self, history: int) -> None:
        self.history, self.dropped = history, 0  # Decisions up to `dropped` are no longer held.
        self._rows: dict[int, _Fields] = {}
        self._rewards: dict[int, float] = {}
        self._arms: dict[str, tuple[Action, ArmStatus]] = {}
        settings: dict[str, Any] = {}
        imported: dict[str, ImportedRow] = {}
        self.get, self.put = settings.get, settings.__setitem__
        self.find_imported, self.remember_imported = imported.get, imported.__setitem__
        self._dropped_tags: set[str] = set()
        self._n_rewards = self._n_decisions = self._n_changes = 0

    def head(self) -> LogHead:
        return LogHead(self._n_rewards, self._n_decisions, self._n_changes)

    def arms(self) -> list[tuple[Action, ArmStatus]]:
        return list(self._arms.values())

    def set_arm(self, name: Action, status: ArmStatus) -> None:
        self._arms[str(name)] = name, status
        self._n_changes += 1

    def add_decision(
        self, tag: str, time: float, arm: int, propensity: float | None, offered: bytes, context: Context
    ) -> int:
        self._n_decisions = number = self._n_decisions + 1
        self._rows[number] = tag, time, arm, propensity, offered, context
        return number

    def add_reward(self, decision_id: str, number: int, reward: float) -> int:
        if number in self._rewards:
            raise already_rewarded(decision_id)
        self._rewards[number] = reward
        self._n_rewards += 1
        return self._n_rewards

    def find(self, number: int) -> DecisionRow | None:
        return DecisionRow(number, *self._rows[number], self._rewards.get(number)) if number in self._rows else None

    def has_decision(self, tag: str, number: int) -> bool:
        return self._rows[number][0] == tag if number in self._rows else tag in self._dropped_tags

    def last_expired(self, expiry: float, latest: float, start: int, stop: int) -> int:
        start = max(start, stop - self.history)  # These are about to be dropped, and can wait no longer.
        for number in range(start + 1, stop + 1):
            _, time, *_ = self._rows[number]
            if expiry < time <= latest:
                return number - 1
        return stop

    def events(self, seen: int, rewards: int, settled: int, expired: int) -> Iterator[Event]:
        for number in range(settled + 1, expired + 1):
            if number not in self._rewards:
                _, _, arm, _, _, context = self._rows[number]
                yield Event(number, arm, context, None)

    def disconnect(self) -> None:
        pass

    def trim(self) -> None:
        for number in range(self.dropped + 1, self._n_decisions - self.history + 1):
            self._dropped_tags.add(self._rows.pop(number)[0])
            self._rewards.pop(number, None)
            self.dropped = number

    def rows(self) -> list[DecisionRow]:
        return [row for row in map(self.find, self._rows) if row]
