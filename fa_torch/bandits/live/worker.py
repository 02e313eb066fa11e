"""One process's view of a log: the arms on offer, and a model that keeps up with what all workers record."""

import os
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.live import checks
from fa_torch.bandits.live.checks import Action
from fa_torch.bandits.live.log import ArmStatus, LogHead, MemoryLog, latest_plausible
from fa_torch.bandits.live.model import LiveModel, check_size, warm_up
from fa_torch.bandits.live.store import EventLog, Store
from fa_torch.config import keys
from fa_torch.config.bandit import LiveConfig
from fa_torch.errors import UserError, suggest
from fa_torch.jit.streams import stream_keys

DELAY_SECONDS = 0.05  # A call reads the log if the last reading is older than this,
DELAY_CALLS = 16  # or this many decisions ago.
_SNAPSHOT_EVENTS = 10_000
_KEPT_OFFERS = 256
_REMEMBERED = ("agent", "reward_window", "default_reward", "feedback", "max_inputs")  # For later openings of a store.
_POLICY_KEYS = ("alpha", "gamma", "epsilon", "delta")  # They change how an agent chooses, not what it learns.


class Offer(NamedTuple):
    """The arms to choose from."""

    arms: Array
    places: list[int]  # The same, as a list.
    names: list[Action]
    bits: bytes  # As the log stores them.


def read_config(keywords: Mapping[str, Any]) -> LiveConfig:
    config = keys.from_keywords(LiveConfig, keywords, LiveConfig.defaults)
    if config.feedback == "clicks" and config.reward_window == inf:
        raise UserError('feedback="clicks" counts silence, which an infinite reward_window forbids. Change one.')
    return config


def model_name(config: LiveConfig) -> str:
    """Configs with one name learn the same from a log, and so share a snapshot."""
    agent = config.agent.model_dump_json(exclude=set(_POLICY_KEYS))
    return f"{agent} {float(config.default_reward)} {config.max_inputs}"


class LiveWorker:
    """Hold `lock` around every use."""

    def __init__(
        self, actions: list[Action] | None, store: Path | None, keywords: dict[str, Any], start: SavedAgent | None
    ) -> None:
        config = read_config(keywords)
        if actions is None and not (store and store.is_file()):
            raise UserError("actions is required, unless store names a file that already holds a bandit.")
        if store and "history" in keywords:
            raise UserError("history would not be used, because a store keeps every decision. Remove it.")
        if config.fsync and not store:
            raise UserError("fsync would not be used without a store. Name one, or remove fsync.")
        check_size(config, len(actions or ()))
        self.lock, self._start, self._path = threading.Lock(), start, store
        self.log: EventLog = Store(store, config.fsync) if store else MemoryLog(config.history)
        with self.lock:
            _WORKERS.add(self)
            with self.log.transaction():
                opening = self._register(actions, keywords)
            self._name, self._arm_changes, self._saved = model_name(self.config), -1, 0
            self._model_is_consistent = False
            self.model = LiveModel(self.config, len(self.log.arms()), start)
            self.reseed(None if config.seed is None else int(stream_keys([config.seed], f"opening {opening}")[0]))
            self.catch_up(eager=True)
            warm_up(self.config)

    def _register(self, actions: list[Action] | None, keywords: dict[str, Any]) -> int:
        """Merge the given config and arms with the stored ones. Returns how often it has been opened."""
        stored = self.log.get("opened") or {"count": 0, "actions": [], "keywords": {}}
        keywords = stored["keywords"] | keywords
        self.config = read_config(keywords)
        known = [str(name) for name, _ in self.log.arms()]
        if self._start and any(own != other for own, other in zip(self._start.arms, known, strict=False)):
            raise UserError("store: its actions are not those of the run. Start the run's agent with a new store.")
        listed = [str(name) for name in actions or ()]
        self.register_arms([*(self._start.arms if self._start else ()), *(actions or ())], "known")
        statuses = {str(name): status for name, status in self.log.arms()}
        for name in actions or ():
            if statuses[str(name)] == "known":
                self.log.set_arm(name, "listed")
        self._listed = {str(name): name for name in actions or stored["actions"]}
        if not self._listed:
            raise UserError(f"actions is required, because {self._path} holds no bandit: it is new, or damaged.")
        remembered = {name: keywords[name] for name in _REMEMBERED if name in keywords}
        opened = {"count": stored["count"] + 1, "actions": actions if listed else stored["actions"]}
        self.log.put("opened", opened | {"keywords": remembered})
        return int(stored["count"])

    def register_arms(self, names: Iterable[Action], status: ArmStatus) -> None:
        """Give a place to each of these that has none."""
        known = {str(name) for name, _ in self.log.arms()}
        new = {str(name): name for name in names if str(name) not in known}
        if len(known) + len(new) > limits.ARMS:
            raise UserError(f"That would make {len(known) + len(new):,} actions; the limit is {limits.ARMS:,}.")
        check_size(self.config, len(known) + len(new))
        for name in new.values():
            self.log.set_arm(name, status)

    def reseed(self, stream: int | None) -> None:
        self.tag = secrets.token_hex(6)
        self.model.agent.streams[0] = secrets.randbits(64) if stream is None else stream

    def offer_of(self, names: Any) -> Offer:
        """Some of the active arms."""
        try:
            return self._offers[tuple(names) if type(names) is list else names]
        except (KeyError, TypeError):
            names = checks.actions(names)
        if any(str(name) not in self.active for name in names):
            self.catch_up()  # Another worker may just have added it.
        for name in names:
            if str(name) not in self.active:
                problem = "is retired" if str(name) in self.places else "is not an action of this bandit"
                raise UserError(f"{name!r} {problem}. {suggest(str(name), self.active)}")
        if len(self._offers) >= _KEPT_OFFERS:
            self._offers.clear()
        offer = self._offers[tuple(names)] = self._offer([self.active[str(name)] for name in names])
        return offer

    def _offer(self, places: list[int]) -> Offer:
        bits = sum(1 << place for place in places).to_bytes(len(self.names) // 8 + 1, "little")
        return Offer(np.array(places, dtype=np.int64), places, [self.names[place] for place in places], bits)

    def _read_arms(self, head: LogHead) -> None:
        arms = self.log.arms()
        self.names = [self._listed.get(str(name), name) for name, _ in arms]
        self.places = {str(name): place for place, name in enumerate(self.names)}
        offered = [status == "added" or (status == "listed" and str(name) in self._listed) for name, status in arms]
        self.active = {name: place for name, place in self.places.items() if offered[place]}
        self.offer = self._offer(list(self.active.values()))
        self._offers: dict[tuple[Action, ...], Offer] = {}
        self.model.add_arms(len(arms))
        self._arm_changes = head.arms

    def catch_up(self, eager: bool = False) -> None:
        """Read the log. eager: also count the unanswered decisions that are overdue, though inside the window."""
        log, model, now, window = self.log, self.model, time.time(), self.config.reward_window
        if isinstance(log, Store):
            self._load_snapshot_if_behind(log)
            model, self._model_is_consistent = self.model, False  # Its position lags until this reading ends.
        head = log.head()
        if head.arms != self._arm_changes:
            self._read_arms(head)
        expired = model.position.settled
        if window < inf and expired < head.decisions:
            expired = log.last_expired(now - window, latest_plausible(now, window), expired, head.decisions)
        if eager and window < inf and expired < head.decisions:
            if head.rewards != model.position.seen:  # New rewards may show that more is overdue.
                model.read(log, head, max(expired, model.last_overdue(head)))
            expired = max(expired, model.last_overdue(head))
        model.read(log, head, expired)
        self._model_is_consistent, self.due_at = True, time.monotonic() + DELAY_SECONDS
        if eager:
            self.calls_left = DELAY_CALLS
        if isinstance(log, MemoryLog):
            log.trim()
        elif model.position.progress - self._saved >= _SNAPSHOT_EVENTS:
            self.save(_SNAPSHOT_EVENTS)

    def _load_snapshot_if_behind(self, store: Store) -> None:
        """Load the snapshot at the start, after an interrupted reading, and after a long time without calls."""
        if self._model_is_consistent and (
            time.monotonic() < self.due_at + 1
            or store.saved_progress(self._name) < self.model.position.progress + 2 * _SNAPSHOT_EVENTS
        ):
            return
        found = store.snapshot(self._name)
        if found and (self._start is None or found[0]["counts"]["run"] == self._start.digest):
            self.model.restore(*found)
            self._saved = self.model.position.progress
        elif not self._model_is_consistent:
            old, self.model = self.model, LiveModel(self.config, len(store.arms()), self._start)
            self.model.agent.streams[:], self._saved = old.agent.streams, 0
            if self._start:
                store.save_snapshot(self._name, 0, *self.model.snapshot())

    def save(self, min_events: int) -> None:
        """Write a snapshot, if this model is at least so many events ahead of the stored one."""
        if isinstance(self.log, Store) and self._model_is_consistent:
            self._saved, progress = self.log.saved_progress(self._name), self.model.position.progress
            if progress - self._saved >= min_events:
                self.log.save_snapshot(self._name, progress, *self.model.snapshot())
                self._saved = progress


_WORKERS: WeakSet[LiveWorker] = WeakSet()
_FORKING = threading.Lock()
_locked_for_fork: list[LiveWorker] = []


def _before_fork() -> None:
    _FORKING.acquire()
    _locked_for_fork[:] = _WORKERS
    for worker in _locked_for_fork:
        worker.lock.acquire()
        worker.log.disconnect()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().lock.release()
    _FORKING.release()


def _in_child() -> None:
    for worker in (worker for worker in _locked_for_fork if hasattr(worker, "model")):
        worker.reseed(None)
        if worker.config.agent.name == "neural":
            sys.modules["torch"].set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
