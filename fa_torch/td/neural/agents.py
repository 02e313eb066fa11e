"""Neural TD, SARSA and DQN. All members act, and then update, in one pass of the Trainer's learner."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.config.fit import FitConfig
from fa_torch.features.maps import blank, dense_features, spare_size
from fa_torch.models.description import Network
from fa_torch.online.networks import AgentNetworks
from fa_torch.online.replay import Fields, Replay, replay_bytes
from fa_torch.td import statistics
from fa_torch.td.agent_stack import ALL, Entrant, Team
from fa_torch.td.environments.dynamics import STATE, World, post_all
from fa_torch.td.environments.factory import Recipe
from fa_torch.td.environments.gymnasium import IDLE, RESET, Players, SpreadPlayers, begin_again, pack, unpack
from fa_torch.td.neural.steps import STATES, Batch, Books, Encoder, Memory, aim_all, respond_all, sense
from fa_torch.td.problem import Problem
from fa_torch.td.statistics import FINISHED
from fa_torch.td.workers import Pool
from fa_torch.training import losses
from fa_torch.training.engines.base import Workload
from fa_torch.training.optimizers import OptimizerSpec

CPU = torch.device("cpu")


def _replay_shape(problem: Problem) -> tuple[int, Fields]:
    size, limit = problem.config.agent.replay.size, 1 if problem.by_steps else problem.limit
    return min(size, problem.budget * (limit or size)), {"steps": ((STATES + 2 * len(problem.space),), np.float64)}


def neural_bytes(problem: Problem) -> int:
    """The memory of one member."""
    batch = problem.config.agent.replay.batch_size * (problem.basis.size + sum(problem.sizes))
    return replay_bytes(*_replay_shape(problem)) + 8 * (7 * Network(problem.sizes).layout.size + batch + 2500)


def value_workload(
    sizes: Sequence[int],
    weights: Array,
    precision: str,
    device: torch.device = CPU,
    optimizer: str = "sgd",
    huber: bool = False,
) -> Workload:
    """Networks whose loss is on the value of the action that was taken. weights: (M, P)."""
    fits = [FitConfig.model_validate({"method": optimizer})] * len(weights)
    loss = losses.RowLoss(losses.huber if huber else losses.squared, chosen_output=True)
    return Workload(loss, OptimizerSpec.of(fits), device, precision, Network(tuple(sizes)), torch.tensor(weights))


class NeuralTeam(Team):
    def __init__(
        self, problem: Problem, entrants: Sequence[Entrant], device: torch.device = CPU, pool: Pool | None = None
    ) -> None:
        """pool: where Gymnasium environments run, if not in this process."""
        super().__init__(problem, entrants)
        agent, basis, count, source = problem.config.agent, problem.basis, len(entrants), problem.env.source
        first = np.array([Network(problem.sizes).initial(seed) for seed in self.seeds])
        work = value_workload(
            problem.sizes, first, problem.config.precision, device, agent.optimizer, agent.loss == "huber"
        )
        self.learner = AgentNetworks(work, problem.config.engine)
        self._target = AgentNetworks(work, problem.config.engine) if agent.target_every > 1 else self.learner
        if agent.optimizer == "sgd":  # The gradient of δ² is 2δ∇v.
            for name in ("lr", "first_lr", "final_lr"):
                self.records[name] /= 2
        self._players: Players | SpreadPlayers | None = None
        if isinstance(source, Recipe):
            wanted = source, self.seeds, problem.bounds_check()
            self._players = SpreadPlayers(*wanted, pool) if pool else Players(*wanted)
        self.replay = replay = Replay(self.seeds, *_replay_shape(problem))
        last = np.zeros((count, len(problem.space)))
        self._memory = Memory(
            replay["steps"], replay.added, replay.streams, agent.replay.start, agent.replay.every, last
        )
        self._books = Books(self.records, self.mail, self.streams, self.curves, self.marks, len(problem.env.actions))
        self._encoder = Encoder(basis, blank(basis), np.zeros(spare_size(basis)))
        size, real = agent.replay.batch_size, self.learner.real
        self._inputs, self._nothing = np.zeros((count, 1, basis.size), real), np.zeros((0, 0, 0), real)
        self._batch = Batch(
            drawn=np.zeros((count, size), np.int32),
            rows=np.tile(np.arange(size, dtype=np.int32), (count, 1, 1)),
            x=np.zeros((count, size, basis.size), real),
            next_x=np.zeros((count, size, basis.size), real),
            y=np.zeros((count, size, 2), real),
            lr=np.zeros((count, 1)),
            epsilon=np.zeros(count),
            copies=np.zeros(count, bool),
        )
        self._own = np.arange(count)
        self._off_policy = problem.config.env.name == "baird" or problem.config.env.ratio is not None
        self._method = getattr(statistics, agent.name.upper())

    def advance(self, seconds: float) -> float:
        deadline = time.perf_counter() + seconds
        while self._tick() and time.perf_counter() < deadline:
            pass
        return self.progress()

    def _tick(self) -> bool:
        """One step or reset of every member. Returns whether any has more to do."""
        records, source = self.records, self.problem.env.source
        if self._players is None:
            assert isinstance(source, World)
            post_all(source, records, self.streams, self.mail, len(self.problem.space))
        else:
            orders = np.where(records["phase"] < FINISHED, np.where(records["fresh"], RESET, records["action"]), IDLE)
            self.mail[:, : STATE + len(self.problem.space)] = self._players.obey(orders)
        sense(self._encoder, self.mail, self._inputs)
        values = self.learner.outputs(self._inputs)
        updates, paused, running = respond_all(self._books, values, self._encoder, self._memory, self._batch)
        if updates:
            self._update()
        if copying := self._batch.copies.nonzero()[0].tolist():
            self._target.weights[copying] = self.learner.weights[copying]
        if paused:
            self.measure()
        return running

    def _update(self) -> None:
        batch, learner = self._batch, self.learner
        later = self._target.outputs(batch.next_x)
        choosing = learner.outputs(batch.next_x) if self.problem.config.agent.double else self._nothing
        now = learner.outputs(batch.x) if self._off_policy else self._nothing
        aim_all(self._method, self._memory.steps, batch, later, choosing, now)
        learner.step(batch.x, batch.y, batch.lr, batch.rows)

    def weights(self, members: Array | slice = ALL) -> Array:
        return self.learner.weights[torch.from_numpy(self._own[members])].cpu().numpy()

    def set_weights(self, members: Array, weights: Array) -> None:
        self.learner.weights[torch.from_numpy(members)] = torch.from_numpy(weights).to(self.learner.device)

    def chain_values(self, members: Array) -> Array:
        assert self.problem.truth is not None
        x = dense_features(self.problem.basis, self.problem.truth.states)
        return self.learner.outputs_on_shared_rows(x, members)[:, :, 0]

    def arrays(self) -> State:
        return super().arrays() | {"last": self._memory.last}

    def state(self) -> State:
        state = super().state() | nest("learner", self.learner.state()) | nest("replay", self.replay.state())
        state["target"] = self._target.weights.cpu().numpy()
        return state | pack(self._players.histories()) if self._players else state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.learner.restore(unnest("learner", state))
        self._target.weights.copy_(torch.tensor(state["target"]))
        self.replay.restore(unnest("replay", state))
        if self._players:
            playing = ~self.records["fresh"] & (self.records["phase"] < FINISHED)
            begin_again(self.records, self._players.replay(unpack(state), playing, self._memory.last))

    def close(self) -> None:
        if self._players:
            self._players.close()
