"""Stacks of linear agents, in a compiled environment or in Gymnasium's."""

import time
from abc import ABC
from collections.abc import Iterator, Sequence
from math import log

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.features.maps import GRID, Basis, empty_features, features, scratch_size
from fa_torch.features.vectors import FeatureIndex
from fa_torch.jit.decorators import jit_kernel
from fa_torch.td.agent_stack import ALL, AgentStack, TDMemberSpec, padded_zeros
from fa_torch.td.environments.dynamics import CompiledEnv, step_or_reset
from fa_torch.td.environments.factory import GymnasiumFactory
from fa_torch.td.environments.gymnasium import RESET, GymnasiumEnvs
from fa_torch.td.linear.rules import LinearAgentState, learn_and_act, linear_values
from fa_torch.td.linear.traces import NEGLIGIBLE
from fa_torch.td.problem import TDProblem
from fa_torch.td.records import STOPPED, TDArrays, read_transition
from fa_torch.td.statistics import TAGS

_SHORTEST_TURN = 0.002  # Seconds for which one member runs in Gymnasium before the next does.


def linear_bytes(problem: TDProblem) -> int:
    """The memory of one member."""
    size = problem.basis.size
    second = {"tdc": size, "lstd": 3 * size * size}.get(problem.config.agent.name, 0)
    return 8 * (4 * size * problem.n_outputs + second + 3 * scratch_size(problem.basis) + len(TAGS) * 250 + 1200)


class LinearAgents(AgentStack, ABC):
    def __init__(self, problem: TDProblem, specs: Sequence[TDMemberSpec]) -> None:
        super().__init__(problem, specs)
        basis, method, count = problem.basis, problem.config.agent.name, len(specs)
        self._size, phi = basis.size * problem.n_outputs, empty_features(basis)
        traced = self._size if method in ("tdc", "lstd") or self.settings["trace_decay"].any() else 0
        self.agents = LinearAgentState(
            weights=padded_zeros(count, self._size),
            second_weights=padded_zeros(count, basis.size) if method == "tdc" else np.zeros((count, 0)),
            lstd_a=np.zeros((count, basis.size**2 if method == "lstd" else 0)),
            lstd_b=padded_zeros(count, basis.size) if method == "lstd" else np.zeros((count, 0)),
            trace=padded_zeros(count, traced),
            places=padded_zeros(count, traced, dtype=FeatureIndex),
            slots=padded_zeros(count, traced if basis.kind == GRID else 0, dtype=FeatureIndex),
            phi=padded_zeros(count, 2, len(phi), dtype=phi.dtype),
            values=padded_zeros(count, problem.n_outputs),
            scratch=padded_zeros(count, scratch_size(basis)),
            phi_length=len(phi),
            n_outputs=problem.n_outputs,
        )
        self.weights()[:] = problem.first_weights
        if basis.kind != GRID:
            self.agents.places[:, :traced], self.arrays.members["traces"]["n_entries"] = np.arange(traced), traced
        self._ridge = np.array([spec.config.agent.ridge for spec in specs])
        self._chain_features = None if problem.truth is None else features(basis, problem.truth.states)

    def weights(self, members: Array | slice = ALL) -> Array:
        return self.agents.weights[members, : self._size]

    def set_weights(self, members: Array, weights: Array) -> None:
        self.agents.weights[members, : self._size] = weights

    def chain_values(self, members: Array) -> Array:
        assert self._chain_features is not None
        values = np.empty((len(members), len(self._chain_features), 1))
        linear_values(self.agents.weights, members, self._size, self._chain_features, values)
        return values[:, :, 0]

    def evaluate_paused(self) -> None:
        """LSTD first solves (A + ridge I) w = b."""
        for m in np.flatnonzero(self.progress["paused"]) if self.problem.config.agent.name == "lstd" else ():
            a = self.agents.lstd_a[m].reshape(self._size, -1) + self._ridge[m] * np.eye(self._size)
            try:
                self.weights()[m] = np.linalg.solve(a, b := self.agents.lstd_b[m, : self._size])
            except np.linalg.LinAlgError:  # Features so large that the ridge is lost in rounding.
                self.weights()[m] = np.linalg.lstsq(a, b)[0]
        super().evaluate_paused()

    def changing_arrays(self) -> State:
        names = "weights", "second_weights", "lstd_a", "lstd_b", "trace", "places", "slots", "phi"
        return super().changing_arrays() | {name: getattr(self.agents, name) for name in names}


@jit_kernel
def _run_compiled(
    members: Array, n_steps: int, env: CompiledEnv, arrays: TDArrays, agents: LinearAgentState, basis: Basis
) -> None:
    """Each member takes all of its steps before the next begins, so that its weights stay in the cache."""
    for m in members:
        progress = arrays.members[m].progress
        for _ in range(n_steps):
            learn_and_act(arrays, agents, basis, m, step_or_reset(env, arrays, m))
            if progress.paused or progress.phase == STOPPED:
                break


class CompiledLinearAgents(LinearAgents):
    """The whole loop is one kernel, and members spread over threads."""

    def take_steps(self, members: Array, seconds: float, deadline: float) -> None:
        env, basis, active = self.problem.compiled_env, self.problem.basis, self.agents.phi_length
        entries, decay = active, float((self.settings["discount"] * self.settings["trace_decay"]).max())
        if decay > 0:
            entries = min(self._size, round(entries * (1 + log(NEGLIGIBLE) / log(min(decay, 1 - 1e-9)))))
        per_entry = active if self.problem.config.agent.name == "lstd" else 1
        step_time = 4e-8 + 4e-10 * (active * (2 + self.agents.n_outputs) + entries * per_entry)
        self.on_threads(
            lambda some, n: _run_compiled(some, n, env, self.arrays, self.agents, basis), members, seconds, step_time
        )


@jit_kernel
def _actions(m: int, stop: Array, arrays: TDArrays, agents: LinearAgentState, basis: Basis) -> Iterator[int]:
    """Yield each of member m's actions to the environment, and learn from the transition that follows.

    A generator keeps its arguments. Passing them at every step would cost as much as the environment does.
    Numba frees a generator's arrays only if it runs to its end, so the caller sets `stop` and never breaks off.
    """
    members = arrays.members
    while not (stop[0] or members[m].progress.paused or members[m].progress.phase == STOPPED):
        yield RESET if members[m].progress.needs_reset else members[m].progress.action
        learn_and_act(arrays, agents, basis, m, read_transition(arrays.transitions[m]))


class GymnasiumLinearAgents(LinearAgents):
    """Members take turns, each with its own environment in this process."""

    envs: GymnasiumEnvs

    def __init__(self, problem: TDProblem, specs: Sequence[TDMemberSpec]) -> None:
        super().__init__(problem, specs)
        assert isinstance(problem.env.source, GymnasiumFactory)
        self.envs = GymnasiumEnvs(problem.env.source, self.seeds, problem.bounds_check())
        self.arrays, self._turn = self.arrays._replace(transitions=self.envs.transitions), 0

    def take_steps(self, members: Array, seconds: float, deadline: float) -> None:
        self._turn += 1
        m, clock, stop = int(members[self._turn % len(members)]), time.perf_counter, np.zeros(1, dtype=bool)
        step, deadline = self.envs.each[m].step, min(deadline, clock() + max(seconds / len(members), _SHORTEST_TURN))
        for action in _actions(m, stop, self.arrays, self.agents, self.problem.basis):
            step(action)
            if clock() >= deadline:
                stop[0] = True
