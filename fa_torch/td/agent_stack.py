"""Members of one shape that advance together in one process: their records, curves and scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fa_torch.arrays import Array, State
from fa_torch.compiled.streams import stream_keys
from fa_torch.config.td import TDConfig
from fa_torch.td import statistics
from fa_torch.td.environments.dynamics import STATE
from fa_torch.td.problem import Problem
from fa_torch.td.statistics import (
    DIVERGED,
    FINISHED,
    GREEDY,
    RECORD,
    STALLED,
    TAGS,
    TD_ERROR,
    TRAINING,
    TRIAL,
    VALUE_ERROR,
)

_MARKS = 1024  # With more episodes than this in a run of steps, the last tenth starts at a rounded episode.
_VALUE_BLOW_UP = 20.0  # A final value error this many times any true value or first weight is divergence.
_LINE = 128  # Bytes. Two threads that write within one cache line slow each other.
ALL = slice(None)


class Entrant(NamedTuple):
    config: TDConfig
    seed: int


def rows(*shape: int, dtype: DTypeLike = np.float64) -> Array:
    """Zeros, with spare room after each row."""
    return np.zeros((*shape[:-1], shape[-1] + _LINE // np.dtype(dtype).itemsize), dtype)


def _last_tenth_from(episodes: Any) -> Any:
    return episodes * 9 // 10


def _record(problem: Problem, config: TDConfig) -> Array:
    agent, limit = config.agent, problem.limit
    lr = agent.lr or (0.0 if agent.name == "lstd" else 1e-3 if problem.neural else problem.default_lr)
    trial_every = -(-problem.budget // config.keep_best) if config.keep_best else 0
    settings = {
        "method": getattr(statistics, agent.name.upper()),
        "trace": getattr(statistics, agent.trace.upper()),
        "discount": agent.discount,
        "trace_decay": agent.trace_decay,
        "lr": lr,
        "first_lr": lr,
        "final_lr": lr if agent.final_lr is None else agent.final_lr,
        "second_lr": agent.second_lr or (problem.default_lr if agent.name == "tdc" else 0.0),
        "epsilon": agent.epsilon,
        "first_epsilon": agent.epsilon,
        "final_epsilon": agent.epsilon if agent.final_epsilon is None else agent.final_epsilon,
        "epsilon_fraction": agent.epsilon_fraction,
        "scheduled": (agent.final_lr, agent.final_epsilon) != (None, None),
        "geometric": agent.schedule == "geometric",
        "target_every": agent.target_every,
        "by_steps": problem.by_steps,
        "budget": problem.budget,
        "width": problem.points[0],
        "point_ends": problem.points[0],
        "measured": problem.truth is not None or agent.name == "lstd",
        "limit": limit or 0,
        "give_up": 0 if limit or problem.by_steps or config.env.name == "table" else config.give_up_steps,
        "greedy_budget": config.greedy_episodes if agent.controls else 0,
        "greedy_limit": limit or config.greedy_steps,
        "trial_every": trial_every,
        "next_trial": trial_every,
        "best_trial": -np.inf,
        "stride": 1 if problem.by_steps else max(1, _last_tenth_from(problem.budget)),
        "late_from": _last_tenth_from(problem.budget),
        "largest_reward": 1.0,
        "fresh": True,
    }
    record = np.zeros((), RECORD)
    for name, value in settings.items():
        record[name] = value
    return record


class Team(ABC):
    def __init__(self, problem: Problem, entrants: Sequence[Entrant]) -> None:
        self.problem, self.seeds, count = problem, [entrant.seed for entrant in entrants], len(entrants)
        configs = {id(entrant.config): entrant.config for entrant in entrants}
        records = {key: _record(problem, config) for key, config in configs.items()}
        self.records = np.zeros(count, RECORD)
        for m, entrant in enumerate(entrants):
            self.records[m] = records[id(entrant.config)]
        self.streams = rows(count, 2, dtype=np.uint64)
        self.streams[:, statistics.WORLD] = stream_keys(self.seeds, "environment")
        self.streams[:, statistics.AGENT] = stream_keys(self.seeds, "agent")
        self.mail = rows(count, STATE + len(problem.space))
        self.curves = np.full((count, len(TAGS), len(problem.points)), np.nan)
        self.marks = np.zeros((count, _MARKS if problem.by_steps else 4))

    @abstractmethod
    def advance(self, seconds: float) -> float:
        """Work for about this long, and return `progress`."""

    @abstractmethod
    def weights(self, members: Array | slice = ALL) -> Array:
        """(len(members), P)"""

    @abstractmethod
    def set_weights(self, members: Array, weights: Array) -> None: ...

    @abstractmethod
    def chain_values(self, members: Array) -> Array:
        """(len(members), S), these members' values of the states whose true values are known."""

    def close(self) -> None:  # noqa: B027
        """Let go of any environments."""

    def running(self) -> Array:
        return np.flatnonzero(self.records["phase"] < FINISHED)

    def progress(self) -> float:
        records = self.records
        clock = records["steps" if self.problem.by_steps else "episodes"]
        shares = np.where(records["phase"] < FINISHED, 0.999 * clock / self.problem.budget, 1.0)
        return min(float(shares.mean()), 0.999) if len(self.running()) else 1.0

    def measure(self) -> None:
        """Serve the members that have paused: find their value errors, or judge their trials."""
        records, truth = self.records, self.problem.truth
        members = np.flatnonzero(records["paused"])
        records["paused"] = False
        if len(tried := members[records["phase"][members] == TRIAL]):
            self._judge(tried)
        if truth is not None and len(members):
            with np.errstate(over="ignore", invalid="ignore"):
                squares = np.square(self.chain_values(members) - truth.values) * truth.weights
                self.curves[members, VALUE_ERROR, records["point"][members] - 1] = np.sqrt(squares.sum(axis=1))

    @cached_property
    def _best(self) -> Array:
        """The weights that did best in a trial."""
        return self.weights()[:, : None if self.records["trial_every"].any() else 0].copy()

    def _judge(self, members: Array) -> None:
        """Keep weights that did no worse than any before. After the last trial, go back to the kept ones."""
        records = self.records
        better = members[records["greedy_gain"][members] >= records["best_trial"][members]]
        self._best[better], records["best_trial"][better] = self.weights(better), records["greedy_gain"][better]
        for name in ("greedy_gain", "greedy_episodes", "greedy_cut"):
            records[name][members] = 0
        last = records["point"][members] == len(self.problem.points)
        self.set_weights(members[last], self._best[members[last]])
        records["phase"][members] = np.where(last, GREEDY, TRAINING)
        records["epsilon"][members] = np.where(last, 0.0, records["training_epsilon"][members])

    def final_curves(self) -> Array:
        """(M, tags, T), at the points that every member still training has reached."""
        training = self.records["phase"] < GREEDY
        return self.curves[:, :, : self.records["point"][training].min(initial=self.curves.shape[2])]

    def _scores(self) -> State:
        records, members = self.records, np.arange(len(self.records))
        ended = records["episodes"].clip(min=1)
        mark = _last_tenth_from(ended) // records["stride"]
        late_errors = self.curves[:, TD_ERROR, _last_tenth_from(self.curves.shape[2]) :]
        scores = {
            "return": records["total_gain"] / ended,
            "final_return": (records["total_gain"] - self.marks[members, mark]) / (ended - mark * records["stride"]),
            "episode_steps": records["total_age"] / ended,
            "td_error": np.sqrt(np.square(late_errors).mean(axis=1)),
        }
        if records["greedy_budget"].any():
            scores["greedy_return"] = records["greedy_gain"] / records["greedy_episodes"]
        if not self.problem.config.agent.controls:
            scores["return_error"] = np.sqrt(records["miss_squares"].clip(min=0) / records["late_steps"])
        if self.problem.truth is not None:
            errors = self.curves[:, VALUE_ERROR]
            scores |= {"value_rmse": errors[:, -1], "mean_value_rmse": errors.mean(axis=1)}
        return scores

    def outcome(self) -> State:
        records, weights, truth = self.records, self.weights(), self.problem.truth
        with np.errstate(all="ignore"):
            scores = self._scores()
        diverged = (records["phase"] >= DIVERGED) | ~np.isfinite(weights).all(axis=1)
        if truth is not None:
            scale = max(1.0, np.abs(truth.values).max(), np.abs(self.problem.first_weights).max())
            diverged |= ~(scores["value_rmse"] < _VALUE_BLOW_UP * scale)
        counts = {name: records[name].copy() for name in ("steps", "episodes", "greedy_cut")}
        return scores | counts | {"diverged": diverged, "stalled": records["phase"] == STALLED, "weights": weights}

    def arrays(self) -> State:
        """Everything that changes as it learns."""
        own = {name: getattr(self, name) for name in ("streams", "mail", "curves", "marks")}
        return own | {"records": self.records.view(np.uint8), "best": self._best}

    def state(self) -> State:
        return self.arrays()

    def restore(self, state: State) -> None:
        for name, array in self.arrays().items():
            array[...] = state[name]
