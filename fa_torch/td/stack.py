"""A stack for the runner: an `AgentStack` for each shape of member, and with Gymnasium for each process too."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.study.results import Curve
from fa_torch.td.agent_stack import AgentStack, TDMemberSpec
from fa_torch.td.problem import TDProblem
from fa_torch.td.statistics import TAGS
from fa_torch.td.workers import RemoteObjects, WorkerPool

MakeAgents = Callable[[TDProblem, Sequence[TDMemberSpec]], AgentStack]


class TDStack:
    seconds = 0.25  # Of a slice.
    engine = "numba"

    def __init__(
        self, problems: Sequence[TDProblem], specs: Sequence[TDMemberSpec], make: MakeAgents, pool: WorkerPool,
        device: torch.device,
    ) -> None:  # fmt: skip
        """problems: each member's. They have the same points on their curves, but their shapes may differ."""
        self._problems, self._specs, self._make, self._pool = problems, specs, make, pool
        self.device, self.progress = device, 0.0
        self._assign(min(pool.size, len(specs)))

    def _assign(self, n_processes: int) -> None:
        """Group the members by process and shape. They go to the processes in turn, which evens the work."""
        groups: dict[tuple[int, int], list[int]] = {}
        for m, problem in enumerate(self._problems):
            groups.setdefault((m % n_processes, id(problem)), []).append(m)
        self._n_processes, self._processes = n_processes, [process for process, _ in groups]
        self._groups, self._shares_done = list(groups.values()), [0.0] * len(groups)

    @cached_property
    def _stacks(self) -> RemoteObjects:
        makers = [partial(self._make, self._problems[own[0]], [self._specs[m] for m in own]) for own in self._groups]
        return RemoteObjects(self._pool, makers, self._processes)

    def _set_progress(self, shares: list[float]) -> None:
        mean = np.average(shares, weights=[len(group) for group in self._groups])
        self._shares_done, self.progress = shares, 1.0 if min(shares) == 1 else min(float(mean), 0.999)

    def advance(self) -> None:
        processes = self._stacks.processes
        busy = [process for process, share in zip(processes, self._shares_done, strict=True) if share < 1]
        seconds = [(self.seconds / max(1, busy.count(process)),) for process in processes]
        self._set_progress(self._stacks.call("advance", seconds))

    def _in_order(self, parts: Sequence[Array]) -> Array:
        """The groups' rows, in the order of the stack's members."""
        return np.concatenate(parts)[np.argsort(np.concatenate(self._groups))]

    @cached_property
    def _outcomes_and_curves(self) -> tuple[list[State], list[Array]]:
        """Of each finished group. Fetching them closes the groups."""
        results = self._stacks.call("outcome"), self._stacks.call("final_curves")
        self._stacks.call("close")
        return results

    def curves(self) -> dict[str, Curve]:
        parts = self._outcomes_and_curves[1] if self.progress == 1 else self._stacks.call("final_curves")
        reached, problem = min(part.shape[2] for part in parts), self._problems[0]
        values = self._in_order([part[:, :, :reached] for part in parts])
        curves = {tag: Curve(problem.points[:reached], values[:, place]) for place, tag in enumerate(TAGS)}
        return {tag: curve for tag, curve in curves.items() if tag != "value_rmse" or problem.truth is not None}

    def state(self) -> State:
        state = {"processes": np.array([self._n_processes])}
        for place, own in enumerate(self._stacks.call("state")):
            state |= nest(str(place), own)
        return state

    def restore(self, state: State) -> None:
        """The groups stay as they were saved, even if the cores are now more or fewer."""
        self._assign(int(state["processes" if "processes" in state else "hands"][0]))  # The second is format 1's name.
        self._stacks.call("restore", [(unnest(str(place), state),) for place in range(len(self._groups))])
        self._set_progress(self._stacks.call("share_done"))

    def outcome(self) -> State:
        """A number for each member under each name, and under weights/ and members/, those of each group."""
        groups, outcome = list(zip(self._outcomes_and_curves[0], self._groups, strict=True)), {}
        for name in dict.fromkeys(name for own, _ in groups for name in own if name != "weights"):
            outcome[name] = self._in_order([own.get(name, np.full(len(group), np.nan)) for own, group in groups])
        for place, (own, group) in enumerate(groups):
            outcome |= {f"weights/{place}": own["weights"], f"members/{place}": np.array(group)}
        return outcome
