"""Agents of one shape that advance together in one process: their loop, evaluation, results and checkpoints."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fa_torch.arrays import Array, State
from fa_torch.config.td import TDConfig
from fa_torch.jit.streams import stream_keys
from fa_torch.jit.threads import n_threads, parallel_for
from fa_torch.td import records
from fa_torch.td.environments.gymnasium import GymnasiumEnvs, PooledEnvs
from fa_torch.td.migration import from_format_1
from fa_torch.td.problem import TDProblem
from fa_torch.td.records import GREEDY, MEMBER, PARTS, STATE, STOPPED, TRAINING, TRIAL, TDArrays, TDMember
from fa_torch.td.statistics import TAGS, VALUE_ERROR, last_tenth_from, metrics

_HISTORY = 1024  # With more episodes than this in a run of steps, the last tenth starts at a rounded episode.
_VALUE_DIVERGENCE = 20.0  # A final value error this many times any true value or first weight is divergence.
ALL = slice(None)


class TDMemberSpec(NamedTuple):
    config: TDConfig
    seed: int


def padded_zeros(*shape: int, dtype: DTypeLike = np.float64) -> Array:
    """Each row is longer by a cache line, which keeps members apart."""
    return np.zeros((*shape[:-1], shape[-1] + records.CACHE_LINE // np.dtype(dtype).itemsize), dtype)


def _first_record(problem: TDProblem, config: TDConfig) -> TDMember:
    member: TDMember = np.zeros(1, MEMBER).view(np.recarray)[0]
    settings, progress, sums = member.settings, member.progress, member.statistics
    agent, limit = config.agent, problem.limit
    lr = agent.lr or (0.0 if agent.name == "lstd" else 1e-3 if problem.neural else problem.default_lr)
    settings.method, settings.controls = records.METHODS[agent.name], agent.controls
    settings.discount, settings.trace_decay = agent.discount, agent.trace_decay
    settings.replacing, settings.true_online = agent.trace == "replacing", agent.trace == "true_online"
    settings.first_lr = progress.lr = lr
    settings.final_lr = lr if agent.final_lr is None else agent.final_lr
    settings.second_lr = agent.second_lr or (problem.default_lr if agent.name == "tdc" else 0.0)
    settings.first_epsilon = progress.epsilon = agent.epsilon
    settings.final_epsilon = agent.epsilon if agent.final_epsilon is None else agent.final_epsilon
    settings.epsilon_fraction, settings.target_every = agent.epsilon_fraction, agent.target_every
    settings.scheduled = (agent.final_lr, agent.final_epsilon) != (None, None)
    settings.geometric = agent.schedule == "geometric"
    settings.by_steps, settings.budget = problem.by_steps, problem.budget
    settings.point_every = progress.next_point_at = problem.points[0]
    settings.trial_every = progress.next_trial_at = -(-problem.budget // config.keep_best) if config.keep_best else 0
    settings.last_tenth_from = int(last_tenth_from(problem.budget))
    settings.pauses_at_points = problem.truth is not None or agent.name == "lstd"
    settings.episode_limit, settings.greedy_limit = limit or 0, limit or config.greedy_steps
    settings.give_up_limit = 0 if limit or problem.by_steps or config.env.name == "table" else config.give_up_steps
    settings.greedy_budget = config.greedy_episodes if agent.controls else 0
    sums.history_stride = 1 if problem.by_steps else max(1, settings.last_tenth_from)
    sums.best_trial_return, sums.largest_reward, progress.needs_reset = -np.inf, 1.0, True
    return member


class AgentStack(ABC):
    envs: GymnasiumEnvs | PooledEnvs | None = None  # A compiled environment's state is all in `arrays`.

    def __init__(self, problem: TDProblem, specs: Sequence[TDMemberSpec]) -> None:
        self.problem, self.seeds, count = problem, [spec.seed for spec in specs], len(specs)
        configs = {id(spec.config): spec.config for spec in specs}
        first = np.array([_first_record(problem, config) for config in configs.values()], MEMBER)
        places = {key: place for place, key in enumerate(configs)}
        members = first[[places[id(spec.config)] for spec in specs]]
        self.settings, self.progress, self.statistics = members["settings"], members["progress"], members["statistics"]
        self.arrays = TDArrays(
            members=members,
            transitions=padded_zeros(count, STATE + len(problem.space)),
            streams=padded_zeros(count, 2, dtype=np.uint64),
            curves=np.full((count, len(TAGS), len(problem.points)), np.nan),
            return_history=np.zeros((count, _HISTORY if problem.by_steps else 4)),
            n_inputs=len(problem.space),
            n_actions=len(problem.env.actions),
        )
        self.arrays.streams[:, records.ENV_STREAM] = stream_keys(self.seeds, "environment")
        self.arrays.streams[:, records.AGENT_STREAM] = stream_keys(self.seeds, "agent")

    @abstractmethod
    def take_steps(self, members: Array, seconds: float, deadline: float) -> None:
        """Step the running members, each up to its next pause, in a slice of `seconds` that ends at `deadline`."""

    @abstractmethod
    def weights(self, members: Array | slice = ALL) -> Array:
        """(len(members), P)"""

    @abstractmethod
    def set_weights(self, members: Array, weights: Array) -> None: ...

    @abstractmethod
    def chain_values(self, members: Array) -> Array:
        """(len(members), S), these members' values of the states whose true values are known."""

    def advance(self, seconds: float) -> float:
        """Work for about this long, and return `share_done`."""
        deadline = time.perf_counter() + seconds
        while len(members := np.flatnonzero(self.progress["phase"] != STOPPED)):
            self.take_steps(members, seconds, deadline)
            self.evaluate_paused()
            if time.perf_counter() >= deadline:
                break
        return self.share_done()

    def on_threads(self, run: Callable[[Array, int], None], members: Array, seconds: float, step_time: float) -> None:
        """Call run(some members, n_steps) on each thread, for half a slice. step_time: a guess at one member's step."""
        n_steps = max(1, int(seconds / 2 * min(n_threads(), len(members)) / (len(members) * step_time)))
        to_pause = self.progress["steps"].max() / max(1, self.progress["points"].max())  # Judged by the points so far.
        expected = min(n_steps, to_pause) if to_pause and self.settings["pauses_at_points"][0] else n_steps
        parallel_for(
            lambda start, stop: run(members[start:stop], n_steps), len(members), len(members) * expected * step_time
        )

    def share_done(self) -> float:
        running = self.progress["phase"] != STOPPED
        elapsed = self.progress["steps" if self.problem.by_steps else "episodes"]
        shares = np.where(running, 0.999 * elapsed / self.problem.budget, 1.0)
        return min(float(shares.mean()), 0.999) if running.any() else 1.0

    def evaluate_paused(self) -> None:
        """Score the trials or find the value errors of the members that have paused, and let them go on."""
        truth, members = self.problem.truth, np.flatnonzero(self.progress["paused"])
        self.progress["paused"] = False
        if len(tried := members[self.progress["phase"][members] == TRIAL]):
            self._end_trials(tried)
        if truth is not None and len(members):
            with np.errstate(over="ignore", invalid="ignore"):
                errors = np.sqrt((np.square(self.chain_values(members) - truth.values) * truth.weights).sum(axis=1))
            self.arrays.curves[members, VALUE_ERROR, self.progress["points"][members] - 1] = errors

    @cached_property
    def _best(self) -> Array:
        """The weights that did best in a trial."""
        return self.weights()[:, : None if self.settings["trial_every"].any() else 0].copy()

    def _end_trials(self, members: Array) -> None:
        """Keep weights that did no worse than any before. After the last trial, go back to the kept ones."""
        progress, sums = self.progress, self.statistics
        better = members[sums["greedy_return"][members] >= sums["best_trial_return"][members]]
        self._best[better], sums["best_trial_return"][better] = self.weights(better), sums["greedy_return"][better]
        for name in ("greedy_return", "greedy_episodes", "greedy_truncated"):
            sums[name][members] = 0
        last = progress["points"][members] == len(self.problem.points)
        self.set_weights(members[last], self._best[members[last]])
        progress["phase"][members] = np.where(last, GREEDY, TRAINING)
        progress["epsilon"][members] = np.where(last, 0.0, progress["training_epsilon"][members])

    def final_curves(self) -> Array:
        """(M, tags, T), at the points that every member still training has reached."""
        training = np.isin(self.progress["phase"], [TRAINING, TRIAL])
        return self.arrays.curves[:, :, : self.progress["points"][training].min(initial=len(self.problem.points))]

    def outcome(self) -> State:
        progress, weights, truth = self.progress, self.weights(), self.problem.truth
        found = metrics(self.arrays, truth is not None)
        diverged = progress["diverged"] | progress["stalled"] | ~np.isfinite(weights).all(axis=1)
        if truth is not None:
            scale = max(1.0, np.abs(truth.values).max(), np.abs(self.problem.first_weights).max())
            diverged |= ~(found["value_rmse"] < _VALUE_DIVERGENCE * scale)
        found |= {name: progress[name].copy() for name in ("steps", "episodes", "stalled")}
        return found | {"greedy_cut": self.statistics["greedy_truncated"], "diverged": diverged, "weights": weights}

    def changing_arrays(self) -> State:
        """Views of what a checkpoint saves and restores in place."""
        arrays, members = self.arrays, self.arrays.members
        views = {f"members/{name}": members[part][name] for part in PARTS for name in PARTS[part].names or ()}
        views |= {"streams": arrays.streams, "curves": arrays.curves, "return_history": arrays.return_history}
        return views | {"transitions": arrays.transitions[:, : STATE + arrays.n_inputs], "best": self._best}

    def state(self) -> State:
        if self.envs is None:
            return self.changing_arrays()
        histories = self.envs.histories()
        ends = np.cumsum([len(history) for history in histories])
        return self.changing_arrays() | {"histories": np.concatenate(histories), "history_ends": ends}

    def restore(self, state: State) -> None:
        if "records" in state:
            state = from_format_1(state, self.changing_arrays())
        for name, array in self.changing_arrays().items():
            array[...] = state[name]
        if self.envs is None:
            return
        in_episode = ~self.progress["needs_reset"] & (self.progress["phase"] != STOPPED)
        histories = np.split(state["histories"], state["history_ends"][:-1])
        if (lost := self.envs.replay(histories, in_episode, np.array(state["transitions"][:, STATE:]))).any():
            warnings.warn(
                "The environment did not repeat an episode from its seed and actions, so that episode starts afresh, "
                "and results will differ from an unbroken run's. Draw its random numbers from self.np_random.",
                stacklevel=2,
            )
            self.progress["needs_reset"][lost] = True
            self.progress["episode_steps"][lost] = self.statistics["episode_return"][lost] = 0

    def close(self) -> None:
        if self.envs is not None:
            self.envs.close()
