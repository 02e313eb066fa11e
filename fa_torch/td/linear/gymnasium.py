"""Linear agents in Gymnasium environments. It imports no torch, so that worker processes start quickly."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.compiled.jit import kernel
from fa_torch.features.maps import Basis
from fa_torch.td.agent_stack import Entrant
from fa_torch.td.environments.dynamics import STATE, read_step
from fa_torch.td.environments.factory import Recipe
from fa_torch.td.environments.gymnasium import RESET, Players, begin_again, pack, unpack
from fa_torch.td.linear.agents import LinearTeam
from fa_torch.td.linear.rules import Minds, Sizes, one_mind, react
from fa_torch.td.problem import Problem
from fa_torch.td.statistics import FINISHED

_SHORTEST_TURN = 0.002


@kernel
def _orders(
    m: int, late: Array, records: Array, mail: Array, minds: Minds, sizes: Sizes, basis: Basis
) -> Iterator[int]:
    """Yield a member's next order, and learn from the mail that answers it.

    A generator keeps its arguments. Passing them at every step would cost as much as the environment does.
    Numba frees a generator's arrays only if it runs to its end, so the caller sets `late` and never breaks off.
    """
    mind, own = one_mind(minds, sizes, m), mail[m]
    x = own[STATE:]
    while not (late[0] or records[m].paused or records[m].phase >= FINISHED):
        yield RESET if records[m].fresh else records[m].action
        react(records[m], mind, sizes, basis, x, read_step(own))


class GymnasiumTeam(LinearTeam):
    def __init__(self, problem: Problem, entrants: Sequence[Entrant]) -> None:
        super().__init__(problem, entrants)
        assert isinstance(problem.env.source, Recipe)
        self._players = Players(problem.env.source, self.seeds, problem.bounds_check())
        self.mail, self._turn = self._players.mail, 0

    def advance(self, seconds: float) -> float:
        deadline = time.perf_counter() + seconds
        while len(members := self.running()):
            self._turn += 1
            turn = min(seconds, max(seconds / len(members), _SHORTEST_TURN))
            self._play(int(members[self._turn % len(members)]), min(deadline, time.perf_counter() + turn))
            self.measure()
            if time.perf_counter() >= deadline:
                break
        return self.progress()

    def _play(self, m: int, deadline: float) -> None:
        obey, clock, late = self._players.each[m].obey, time.perf_counter, np.zeros(1, dtype=bool)
        for order in _orders(m, late, self.records, self.mail, self.minds, self.sizes, self.problem.basis):
            obey(order)
            if clock() >= deadline:
                late[0] = True

    def state(self) -> State:
        return super().state() | pack(self._players.histories())

    def restore(self, state: State) -> None:
        super().restore(state)
        playing = ~self.records["fresh"] & (self.records["phase"] < FINISHED)
        begin_again(self.records, self._players.replay(unpack(state), playing, np.array(state["mail"][:, STATE:])))

    def close(self) -> None:
        self._players.close()
