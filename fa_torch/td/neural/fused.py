"""Neural agents in a compiled environment on a CPU: the steps of `NeuralTeam` and the Trainer's kernel in one loop.

Each member takes many steps before the next begins, so its networks stay in the cache and no thread waits.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import kernel, part
from fa_torch.models.description import Network
from fa_torch.td.environments.dynamics import STATE, World, post
from fa_torch.td.neural.agents import NeuralTeam
from fa_torch.td.neural.steps import Batch, Books, Encoder, Memory, aim, respond, write_features
from fa_torch.td.rounds import play_rounds
from fa_torch.td.statistics import FINISHED
from fa_torch.training.engines.numba.members import CompiledNetworks, predict_member, train_member


class Outputs(NamedTuple):
    """Each is (M, B, A), or empty if the agent has no use for it."""

    values: Array  # Of the new state, so B is 1.
    later: Array
    choosing: Array
    now: Array


@part
def _copy(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def _play(
    members: Array, ticks: int, world: World, books: Books, encoder: Encoder, memory: Memory, batch: Batch,
    nets: CompiledNetworks, target: Array, inputs: Array, outputs: Outputs,
) -> None:  # fmt: skip
    first_row = np.zeros((len(inputs), 1, 1), np.int32)
    values, later, choosing, now = [own.reshape(len(own), own.shape[1] * own.shape[2]) for own in outputs]
    for m in members:
        me = books.records[m]
        for _ in range(ticks):
            post(world, me, books.streams[m], books.mail[m], memory.last.shape[1])
            write_features(encoder, books.mail[m][STATE:], inputs[m, 0])
            predict_member(nets, m, nets.weights, inputs, first_row, values)
            if respond(m, books, values[m], encoder, memory, batch):
                predict_member(nets, m, target, batch.next_x, batch.rows, later)
                if len(choosing):
                    predict_member(nets, m, nets.weights, batch.next_x, batch.rows, choosing)
                if len(now):
                    predict_member(nets, m, nets.weights, batch.x, batch.rows, now)
                aim(m, me.method, memory.steps, batch, outputs.later, outputs.choosing, outputs.now)
                train_member(nets, m, batch.x, batch.y, batch.rows, batch.lr)
            if batch.copies[m]:
                _copy(nets.weights[m], target[m])
            if me.paused or me.phase >= FINISHED:
                break


class FusedTeam(NeuralTeam):
    def advance(self, seconds: float) -> float:
        world, learner, agent = self.problem.env.source, self.learner, self.problem.config.agent
        assert isinstance(world, World)
        network, count = Network(self.problem.sizes), len(self.records)
        size = agent.replay.batch_size
        shapes = (count, 1), (count, size), (count * agent.double, size), (count * self._off_policy, size)
        outputs = Outputs(*(np.zeros((*shape, network.sizes[-1]), learner.real) for shape in shapes))
        arrays = self._target.weights.numpy(), self._inputs

        def play(members: Array, ticks: int) -> None:
            nets = learner.compiled()
            encoder = self._encoder._replace(phi=self._encoder.phi.copy(), spare=self._encoder.spare.copy())
            _play(members, ticks, world, self._books, encoder, self._memory, self._batch, nets, *arrays, outputs)

        step_seconds = 1e-6 + learner.engine.step_seconds(1 + 3 * size // (2 * agent.replay.every)) / count
        return play_rounds(self, play, step_seconds, seconds)
