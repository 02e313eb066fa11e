"""Linear agents in a compiled environment: the whole loop is one kernel, and members spread over threads."""

from fa_torch.arrays import Array
from fa_torch.compiled.jit import kernel
from fa_torch.features.maps import Basis
from fa_torch.td.environments.dynamics import STATE, World, tick
from fa_torch.td.linear.agents import LinearTeam
from fa_torch.td.linear.rules import Minds, Sizes, one_mind, react
from fa_torch.td.rounds import play_rounds
from fa_torch.td.statistics import FINISHED


@kernel
def _play(
    members: Array, ticks: int, world: World, records: Array, mail: Array, minds: Minds, sizes: Sizes, basis: Basis
) -> None:
    """Each member takes all of its ticks before the next begins, so that its weights stay in the cache."""
    for m in members:
        me, mind, x = records[m], one_mind(minds, sizes, m), mail[m][STATE : STATE + len(basis.inputs)]
        for _ in range(ticks):
            react(me, mind, sizes, basis, x, tick(world, me, mind.streams, x))
            if me.paused or me.phase >= FINISHED:
                break


class CompiledTeam(LinearTeam):
    def advance(self, seconds: float) -> float:
        world, basis = self.problem.env.source, self.problem.basis
        assert isinstance(world, World)

        def play(members: Array, ticks: int) -> None:
            _play(members, ticks, world, self.records, self.mail, self.minds, self.sizes, basis)

        return play_rounds(self, play, self.step_seconds(), seconds)
