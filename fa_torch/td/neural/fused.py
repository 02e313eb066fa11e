"""Neural agents in a compiled environment on a CPU: the step of `NeuralAgents` and the numba engine in one loop.

Each member takes many steps before the next begins, so its networks stay in the cache and no thread waits.
"""

from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.features.maps import DenseEncoder, dense_encoder, encode_dense
from fa_torch.jit.decorators import jit_without_allocation
from fa_torch.td.environments.dynamics import CompiledEnv, step_and_store
from fa_torch.td.neural.agents import NeuralAgents
from fa_torch.td.neural.steps import BatchValues, TDBatch, TDReplay, act, td_targets
from fa_torch.td.records import STATE, STOPPED, TDArrays
from fa_torch.training.engines.numba.members import CompiledNetworks, predict_member, train_member


class _ActingBuffers(NamedTuple):
    inputs: Array  # (M, 1, D), the features of each member's new state,
    outputs: Array  # and (M, A), its values.
    rows: Array  # (M, 1, 1) zeros.


@jit_without_allocation
def _run_fused(
    members: Array, n_steps: int, env: CompiledEnv, arrays: TDArrays, encoder: DenseEncoder, replay: TDReplay,
    batch: TDBatch, online: CompiledNetworks, target: Array, values: BatchValues, acting: _ActingBuffers,
) -> None:  # fmt: skip
    """target: (M, P), the weights of the target networks."""
    width = values.target_next[0].size  # The engine writes each member's outputs as one row.
    target_next = values.target_next.reshape(-1, width)
    online_next, online_now = values.online_next.reshape(-1, width), values.online.reshape(-1, width)
    for m in members:
        member = arrays.members[m]
        for _ in range(n_steps):
            step_and_store(env, arrays, m)
            encode_dense(encoder, arrays.transitions[m][STATE:], acting.inputs[m, 0])
            predict_member(online, m, online.weights, acting.inputs, acting.rows, acting.outputs)
            if act(arrays, m, acting.outputs[m], encoder, replay, batch):
                predict_member(online, m, target, batch.next_x, batch.rows, target_next)
                if len(online_next):
                    predict_member(online, m, online.weights, batch.next_x, batch.rows, online_next)
                if len(online_now):
                    predict_member(online, m, online.weights, batch.x, batch.rows, online_now)
                td_targets(m, member.settings.method, replay.transitions, batch, values)
                train_member(online, m, batch.x, batch.y, batch.rows, batch.lr)
            if batch.copy_to_target[m]:
                for i in range(target.shape[1]):
                    target[m, i] = online.weights[m, i]
            if member.progress.paused or member.progress.phase == STOPPED:
                break


class FusedNeuralAgents(NeuralAgents):
    def take_steps(self, members: Array, seconds: float, deadline: float) -> None:
        problem, agent, target = self.problem, self.problem.config.agent, self._target.weights.numpy()
        env, count, size = problem.compiled_env, len(self.seeds), agent.replay.batch_size
        replay, batch = self._replay, self._batch
        used = True, agent.double, self._off_policy
        values = BatchValues(*(np.zeros((count * own, size, problem.n_outputs), target.dtype) for own in used))
        outputs = np.zeros((count, problem.n_outputs), target.dtype)
        acting = _ActingBuffers(self._inputs, outputs, np.zeros((count, 1, 1), np.int32))

        def run(some: Array, n_steps: int) -> None:
            online, encoder = self._online.compiled(), dense_encoder(problem.basis)  # Each thread needs its own.
            _run_fused(some, n_steps, env, self.arrays, encoder, replay, batch, online, target, values, acting)

        step_time = 1e-6 + self._online.engine.step_seconds(1 + 3 * size // (2 * agent.replay.every)) / count
        self.on_threads(run, members, seconds, step_time)
