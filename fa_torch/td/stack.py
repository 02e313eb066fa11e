"""A stack for the runner: teams in this process, and for Gymnasium in workers too."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.study.task import Curve
from fa_torch.td.agent_stack import Entrant, Team
from fa_torch.td.problem import Problem
from fa_torch.td.statistics import TAGS, VALUE_ERROR
from fa_torch.td.workers import Crew, Pool

TeamKind = Callable[[Problem, Sequence[Entrant]], Team]


class TDStack:
    seconds = 0.25  # Of a slice.
    engine = "numba"

    def __init__(
        self, problems: Sequence[Problem], entrants: Sequence[Entrant], kind: TeamKind, pool: Pool, device: torch.device
    ) -> None:
        """problems: each member's. They have the same points on their curves, but their shapes may differ."""
        self._problems, self._entrants, self._kind, self._pool = problems, entrants, kind, pool
        self._hands = min(pool.size, len(entrants))
        self.device, self.progress = device, 0.0

    @cached_property
    def _teams(self) -> dict[tuple[int, int], list[int]]:
        """The members of each team, by its hand and its shape. Dealing them out like cards evens the work."""
        teams: dict[tuple[int, int], list[int]] = {}
        for m, problem in enumerate(self._problems):
            teams.setdefault((m % self._hands, id(problem)), []).append(m)
        return teams

    @cached_property
    def _crew(self) -> Crew:
        builders = [
            partial(self._kind, self._problems[members[0]], [self._entrants[m] for m in members])
            for members in self._teams.values()
        ]
        return Crew(self._pool, builders, [hand for hand, _ in self._teams])

    @cached_property
    def _shares(self) -> list[float]:
        return [0.0] * len(self._teams)

    def _note(self, shares: list[float]) -> None:
        self._shares[:] = shares
        mean = np.average(shares, weights=[len(members) for members in self._teams.values()])
        self.progress = 1.0 if min(shares) == 1 else min(float(mean), 0.999)

    def advance(self) -> None:
        homes = self._crew.homes
        busy = [home for home, share in zip(homes, self._shares, strict=True) if share < 1]
        self._note(self._crew.call("advance", [(self.seconds / max(1, busy.count(home)),) for home in homes]))

    def _in_order(self, parts: Sequence[Array]) -> Array:
        """The teams' rows, in the order of the stack's members."""
        return np.concatenate(parts)[np.argsort(np.concatenate(list(self._teams.values())))]

    @cached_property
    def _ending(self) -> tuple[list[State], list[Array]]:
        """The teams' outcomes and curves, which outlast the teams."""
        ending = self._crew.call("outcome"), self._crew.call("final_curves")
        self._crew.call("close")
        return ending

    def curves(self) -> dict[str, Curve]:
        parts = self._ending[1] if self.progress == 1 else self._crew.call("final_curves")
        reached, problem = min(part.shape[2] for part in parts), self._problems[0]
        values = self._in_order([part[:, :, :reached] for part in parts])
        tags = TAGS[:VALUE_ERROR] if problem.truth is None else TAGS
        return {tag: Curve(problem.points[:reached], values[:, place]) for place, tag in enumerate(tags)}

    def state(self) -> State:
        state = {"hands": np.array([self._hands])}
        for place, own in enumerate(self._crew.call("state")):
            state |= nest(str(place), own)
        return state

    def restore(self, state: State) -> None:
        self._hands = int(state["hands"][0])  # The teams stay as they were, even if the cores are now more or fewer.
        self._crew.call("restore", [(unnest(str(place), state),) for place in range(len(self._teams))])
        self._note(self._crew.call("progress"))

    def outcome(self) -> State:
        """A number for each member under each name, and under weights/ and members/, those of each team."""
        outcomes, teams = self._ending[0], list(self._teams.values())
        outcome = {}
        for name in dict.fromkeys(name for own in outcomes for name in own if name != "weights"):
            parts = [own.get(name, np.full(len(team), np.nan)) for own, team in zip(outcomes, teams, strict=True)]
            outcome[name] = self._in_order(parts)
        for place, (own, team) in enumerate(zip(outcomes, teams, strict=True)):
            outcome |= {f"weights/{place}": own["weights"], f"members/{place}": np.array(team)}
        return outcome
