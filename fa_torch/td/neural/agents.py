"""Neural TD, SARSA and DQN. All members act, and then update, in one pass of their stacked networks."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.config.fit import FitConfig
from fa_torch.config.td import TDAgentConfig
from fa_torch.features.maps import dense_encoder, dense_features, encode_dense_rows
from fa_torch.models.description import Network
from fa_torch.online.networks import AgentNetworks
from fa_torch.online.replay import Fields, Replay, replay_bytes
from fa_torch.td.agent_stack import ALL, AgentStack, TDMemberSpec
from fa_torch.td.environments.dynamics import step_all
from fa_torch.td.environments.factory import GymnasiumFactory
from fa_torch.td.environments.gymnasium import IDLE, RESET, GymnasiumEnvs, PooledEnvs
from fa_torch.td.neural.steps import STATES, BatchValues, TDBatch, TDReplay, act_all, all_td_targets
from fa_torch.td.problem import TDProblem
from fa_torch.td.records import METHODS, STATE, STOPPED
from fa_torch.td.workers import WorkerPool
from fa_torch.training import losses
from fa_torch.training.engines.base import Workload
from fa_torch.training.optimizers import OptimizerSpec

CPU = torch.device("cpu")


def _replay_shape(problem: TDProblem) -> tuple[int, Fields]:
    size, limit = problem.config.agent.replay.size, 1 if problem.by_steps else problem.limit
    return min(size, problem.budget * (limit or size)), {"steps": ((STATES + 2 * len(problem.space),), np.float64)}


def neural_bytes(problem: TDProblem) -> int:
    """The memory of one member."""
    batch = problem.config.agent.replay.batch_size * (problem.basis.size + sum(problem.sizes))
    return replay_bytes(*_replay_shape(problem)) + 8 * (7 * Network(problem.sizes).layout.size + batch + 2500)


def value_workload(
    sizes: Sequence[int], weights: Array, precision: str, device: torch.device = CPU, agent: TDAgentConfig | None = None
) -> Workload:
    """Networks with weights (M, P), whose loss is on the value of the action taken. To predict, no agent is needed."""
    huber = agent is not None and agent.loss == "huber"
    fits = [FitConfig.model_validate({"method": agent.optimizer if agent else "sgd"})] * len(weights)
    loss = losses.RowLoss(losses.huber if huber else losses.squared, chosen_output=True)
    return Workload(loss, OptimizerSpec.of(fits), device, precision, Network(tuple(sizes)), torch.tensor(weights))


class NeuralAgents(AgentStack):
    def __init__(
        self, problem: TDProblem, specs: Sequence[TDMemberSpec], device: torch.device = CPU,
        pool: WorkerPool | None = None,
    ) -> None:  # fmt: skip
        """pool: where Gymnasium environments run, if not in this process."""
        super().__init__(problem, specs)
        agent, basis, count, source = problem.config.agent, problem.basis, len(specs), problem.env.source
        first = np.array([Network(problem.sizes).initial(seed) for seed in self.seeds])
        work = value_workload(problem.sizes, first, problem.config.precision, device, agent)
        self._online = AgentNetworks(work, problem.config.engine)
        self._target = AgentNetworks(work, problem.config.engine) if agent.target_every > 1 else self._online
        if agent.optimizer == "sgd":  # The gradient of δ² is 2δ∇v.
            for lr in (self.progress["lr"], self.settings["first_lr"], self.settings["final_lr"]):
                lr /= 2
        if isinstance(source, GymnasiumFactory):
            wanted = source, self.seeds, problem.bounds_check()
            self.envs = PooledEnvs(*wanted, pool) if pool else GymnasiumEnvs(*wanted)
        self.replay = replay = Replay(self.seeds, *_replay_shape(problem))
        last, timing = np.zeros((count, len(problem.space))), agent.replay
        self._replay = TDReplay(replay["steps"], replay.added, replay.streams, timing.start, timing.every, last)
        self._encoder, size, real = dense_encoder(basis), agent.replay.batch_size, self._online.real
        self._inputs, self._unused = np.zeros((count, 1, basis.size), real), np.zeros((0, 0, 0), real)
        self._batch = TDBatch(
            drawn=np.zeros((count, size), np.int32),
            rows=np.tile(np.arange(size, dtype=np.int32), (count, 1, 1)),
            x=np.zeros((count, size, basis.size), real),
            next_x=np.zeros((count, size, basis.size), real),
            y=np.zeros((count, size, 2), real),
            lr=np.zeros((count, 1)),
            epsilon=np.zeros(count),
            copy_to_target=np.zeros(count, bool),
        )
        self._own = np.arange(count)
        self._off_policy = problem.config.env.name == "baird" or problem.config.env.ratio is not None

    def take_steps(self, members: Array, seconds: float, deadline: float) -> None:
        while not self._step() and time.perf_counter() < deadline:
            pass

    def _step(self) -> bool:
        """One step or reset of every running member. Returns whether any has just paused or stopped."""
        arrays, progress, batch = self.arrays, self.progress, self._batch
        if self.envs is None:
            step_all(self.problem.compiled_env, arrays)
        else:
            actions = np.where(progress["needs_reset"], RESET, progress["action"])
            transitions = self.envs.step(np.where(progress["phase"] == STOPPED, IDLE, actions))
            arrays.transitions[:, : transitions.shape[1]] = transitions
        encode_dense_rows(self._encoder, arrays.transitions[:, STATE:], self._inputs[:, 0])
        updates, interrupted = act_all(arrays, self._online.outputs(self._inputs), self._encoder, self._replay, batch)
        if updates:
            self._update()
        if copying := batch.copy_to_target.nonzero()[0].tolist():
            self._target.weights[copying] = self._online.weights[copying]
        return interrupted

    def _update(self) -> None:
        batch, online, agent = self._batch, self._online, self.problem.config.agent
        values = BatchValues(
            target_next=self._target.outputs(batch.next_x),
            online_next=online.outputs(batch.next_x) if agent.double else self._unused,
            online=online.outputs(batch.x) if self._off_policy else self._unused,
        )
        all_td_targets(METHODS[agent.name], self._replay.transitions, batch, values)
        online.step(batch.x, batch.y, batch.lr, batch.rows)

    def weights(self, members: Array | slice = ALL) -> Array:
        return self._online.weights[torch.from_numpy(self._own[members])].cpu().numpy()

    def set_weights(self, members: Array, weights: Array) -> None:
        self._online.weights[torch.from_numpy(members)] = torch.from_numpy(weights).to(self._online.device)

    def chain_values(self, members: Array) -> Array:
        assert self.problem.truth is not None
        x = dense_features(self.problem.basis, self.problem.truth.states)
        return self._online.outputs_on_shared_rows(x, members)[:, :, 0]

    def changing_arrays(self) -> State:
        return super().changing_arrays() | {"last_states": self._replay.last_states}

    def state(self) -> State:
        state = super().state() | nest("learner", self._online.state()) | nest("replay", self.replay.state())
        return state | {"target": self._target.weights.cpu().numpy()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._online.restore(unnest("learner", state))
        self._target.weights.copy_(torch.tensor(state["target"]))
        self.replay.restore(unnest("replay", state))
