"""Linear agents, whatever their environment."""

from abc import ABC
from collections.abc import Sequence
from math import log

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.features.maps import GRID, blank, features, spare_size
from fa_torch.features.vectors import Place
from fa_torch.td.agent_stack import ALL, Entrant, Team, rows
from fa_torch.td.linear.rules import Minds, Sizes, linear_values
from fa_torch.td.linear.traces import NEGLIGIBLE
from fa_torch.td.problem import Problem
from fa_torch.td.statistics import TAGS


def linear_bytes(problem: Problem) -> int:
    """The memory of one member."""
    size = problem.basis.size
    second = {"tdc": size, "lstd": 3 * size * size}.get(problem.config.agent.name, 0)
    return 8 * (4 * size * problem.n_outputs + second + 3 * spare_size(problem.basis) + len(TAGS) * 250 + 1200)


class LinearTeam(Team, ABC):
    def __init__(self, problem: Problem, entrants: Sequence[Entrant]) -> None:
        super().__init__(problem, entrants)
        basis, method, count = problem.basis, problem.config.agent.name, len(entrants)
        self._size, phi = basis.size * problem.n_outputs, blank(basis)
        traced = self._size if method in ("tdc", "lstd") or self.records["trace_decay"].any() else 0
        self.sizes = Sizes(len(phi), problem.n_outputs, len(problem.env.actions))
        self.minds = Minds(
            weights=rows(count, self._size),
            second=rows(count, {"tdc": basis.size, "lstd": basis.size * (basis.size + 1)}.get(method, 0)),
            phi=rows(count, 2, len(phi), dtype=phi.dtype),
            values=rows(count, problem.n_outputs),
            spare=rows(count, spare_size(basis)),
            trace=rows(count, traced),
            places=rows(count, traced, dtype=Place),
            slots=rows(count, traced if basis.kind == GRID else 0, dtype=Place),
            streams=self.streams,
            curves=self.curves,
            marks=self.marks,
        )
        self.weights()[:] = problem.first_weights
        if basis.kind != GRID:
            self.minds.places[:, :traced], self.records["traced"] = np.arange(traced), traced
        self._ridge = np.array([entrant.config.agent.ridge for entrant in entrants])
        self._chain_features = None if problem.truth is None else features(basis, problem.truth.states)

    def step_seconds(self) -> float:
        """A guess at one core's time for a step of the slowest member."""
        entries, fading = self.sizes.phi, float((self.records["discount"] * self.records["trace_decay"]).max())
        if fading > 0:
            entries = min(self._size, round(entries * (1 + log(NEGLIGIBLE) / log(min(fading, 1 - 1e-9)))))
        per_entry = self.sizes.phi if self.problem.config.agent.name == "lstd" else 1
        return 4e-8 + 4e-10 * (self.sizes.phi * (2 + self.sizes.outputs) + entries * per_entry)

    def weights(self, members: Array | slice = ALL) -> Array:
        return self.minds.weights[members, : self._size]

    def set_weights(self, members: Array, weights: Array) -> None:
        self.minds.weights[members, : self._size] = weights

    def chain_values(self, members: Array) -> Array:
        assert self._chain_features is not None
        values = np.empty((len(members), len(self._chain_features), 1))
        linear_values(self.minds.weights, members, self._size, self._chain_features, values)
        return values[:, :, 0]

    def measure(self) -> None:
        if self.problem.config.agent.name == "lstd":
            for m in np.flatnonzero(self.records["paused"]):
                self.weights()[m] = _fixed_point(self.minds.second[m], self._size, self._ridge[m])
        super().measure()

    def arrays(self) -> State:
        return super().arrays() | self.minds._asdict()


def _fixed_point(sums: Array, size: int, ridge: float) -> Array:
    """The w for which (A + ridge I) w = b."""
    a, b = sums[: size * size].reshape(size, size) + ridge * np.eye(size), sums[size * size : size * (size + 1)]
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:  # Features so large that the ridge is lost in rounding.
        return np.linalg.lstsq(a, b)[0]
