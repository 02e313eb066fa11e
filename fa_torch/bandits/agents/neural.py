"""A ReLU network with one output for each arm, trained on replayed rounds by the Trainer's own update."""

import threading
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.bandits.agents import neural_kernels as kernels
from fa_torch.bandits.agents.base import BanditAgent, BanditSpec
from fa_torch.bandits.agents.exploration import PROBABILITY, REWARD_HIGH, REWARD_LOW, WIDTH
from fa_torch.bandits.agents.scaling import CENTRE, VARIANCE
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.config.fit import FitConfig
from fa_torch.models.description import Network
from fa_torch.online.networks import AgentNetworks
from fa_torch.online.replay import Fields, Replay, replay_bytes
from fa_torch.training.engines.base import Workload
from fa_torch.training.engines.numba.members import CompiledNetworks
from fa_torch.training.losses import RowLoss, logistic
from fa_torch.training.optimizers import OptimizerSpec


def _network(config: BanditAgentConfig, spec: BanditSpec) -> Network:
    return Network((max(1, len(spec.inputs)), *config.hidden, spec.n_arms))


def _replay(config: BanditAgentConfig, spec: BanditSpec) -> tuple[int, Fields]:
    """The capacity, and what a row holds: a context, and its reward, arm and clock."""
    remembered = ceil(1 / (1 - config.forgetting)) if config.forgetting < 1 else config.replay.size
    capacity = min(config.replay.size, remembered, spec.rounds or remembered)
    return capacity, {"contexts": ((len(spec.inputs),), np.float32), "outcomes": ((3,), np.float64)}


class NeuralAgent(BanditAgent):
    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        super().__init__(configs, seeds, spec)
        config, count, n_inputs = configs[0], len(seeds), len(spec.inputs)
        self._network = network = _network(config, spec)
        optimizer = OptimizerSpec.of(FitConfig(weight_decay=own.weight_decay) for own in configs)
        start = torch.from_numpy(np.array([network.initial(seed) for seed in seeds]))
        loss = RowLoss(logistic, chosen_output=True)
        workload = Workload(loss, optimizer, torch.device(spec.device), spec.precision, network, start)
        self.learner = AgentNetworks(workload, spec.engine)
        self.engine = self.learner.engine.name
        self._layers = network.layout.views(self.learner.weights)
        self._layers[-2].zero_()  # All arms start level, so the first choices are uniform.
        self._layers[-1].zero_()
        self._lr, self._schedule = np.array([[own.lr] for own in configs]), config.replay
        self._has_widths = config.explore in ("ucb", "ts")
        self.lockstep = self._has_widths or not self.learner.can_be_compiled

        self.replay = replay = Replay(seeds, *_replay(config, spec))
        real, n_rows, width = self.learner.real, config.replay.batch_size, network.sizes[0]
        scaled = np.array([False, *(entry.kind == "number" for entry in spec.inputs)])
        self.learned = {
            "origin": self._origins(),
            "moments": np.zeros((count, 5, n_inputs + 1)),
            "affine": np.tile(np.array([np.zeros(n_inputs), ~scaled[1:]], real), (count, 1, 1)),
            "tally": np.zeros((count, 16)),
            "seen": np.zeros((count, spec.n_arms, 1 + self._has_widths * config.hidden[-1])),
        }
        self._inputs, work = np.zeros((count, 1, width), real), np.ones((count, n_inputs + 1))
        self._books = (scaled, *self.learned.values(), work, self.hyper, self.arm_scores, self.streams, self._inputs)
        self._batch = np.zeros((count, n_rows, width), real), np.zeros((count, n_rows, 2), real)
        rows = np.zeros((count, n_rows), np.int32)
        self._memory = (replay.added, replay.streams, replay["contexts"], replay["outcomes"], rows, *self._batch)
        self._members, self._places, self._stale = np.arange(count), np.zeros(count, np.int64), np.zeros(count, bool)
        self._threads = threading.local()

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> tuple[float, float]:
        network = _network(config, spec)
        rows = config.replay.batch_size
        n_bytes = 40.0 * network.layout.size + replay_bytes(*_replay(config, spec)) + 8 * rows * network.sizes[0]
        return n_bytes, network.row_seconds() * (rows / config.replay.every + 4)

    def _squared_features(self) -> Array:
        """(M, H): the squares of the last hidden layer, for the contexts last presented."""
        hidden = self._network.forward(self._layers[:-2], torch.from_numpy(self._inputs).to(self.learner.device))
        squares: Array = np.square(hidden.cpu().numpy()[:, 0].clip(min=0), dtype=np.float64)
        return squares

    def _decide(self, x: Array, offered: Array) -> Array:
        kernels.present(self._books, x)
        logits = self.learner.outputs(self._inputs)
        if self._has_widths:
            # The gradient by an arm's output weights is the last hidden layer, and its covariance is kept diagonal.
            shares = self._squared_features()[:, None] / (1 + self.learned["seen"][..., 1:])
            self.arm_scores[:, WIDTH] = np.sqrt(shares.mean(axis=2))
        kernels.choose_all(self._books, self.replay.added, self.samples, logits, offered, self._places)
        return self._places

    def _learn(self, x: Array, arms: Array, rewards: Array, clock: int) -> None:
        if self._has_widths:
            kernels.present(self._books, x)
            self.learned["seen"][self._members, arms, 1:] += self._squared_features()
        if kernels.remember(self._books, self._memory, x, arms, rewards, clock, self._stale):
            for m in np.flatnonzero(self._stale).tolist():
                self._rescale(m)
        if self._schedule.due(int(self.replay.added[0])):
            kernels.draw_batches(self._books, self._memory, len(x))
            self.learner.step(*self._batch, self._lr)

    def _rescale(self, m: int) -> None:
        """Take a member's new scale, and change its first layer so that the network computes what it did."""
        moments, affine, count = self.learned["moments"][m, :, 1:], self.learned["affine"][m], self.replay.added[m]
        old_centre, old_gain = affine.astype(np.float64)
        affine[:] = moments[CENTRE], np.where(moments[VARIANCE] > 0, moments[VARIANCE].clip(1e-70) ** -0.5, old_gain)
        centre, gain = affine.astype(np.float64)
        old_gain = np.where(old_gain > 0, old_gain, gain)  # An input that never varied was always 0, at any gain.
        if count > self._schedule.start and len(gain):
            weight, bias = self._layers[0][m], self._layers[1][m]
            bias += (weight * torch.from_numpy(old_gain * (centre - old_centre)).to(weight)).sum(dim=1)
            weight *= torch.from_numpy(np.divide(old_gain, gain, out=np.ones_like(gain), where=gain > 0)).to(weight)
        self._update_reward_range(m)

    def _update_reward_range(self, m: int) -> None:
        remembered = self.replay["outcomes"][m, : self.replay.added[m], 0]
        remembered = remembered.clip(*self.hyper[m, [REWARD_LOW, REWARD_HIGH]])
        self.learned["tally"][m, [kernels.LOW, kernels.HIGH]] = remembered.min(), remembered.max()

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        if self.lockstep:
            for t, contexts in enumerate(np.ascontiguousarray(x.swapaxes(0, 1))):
                arms[:, t] = chosen = self._decide(contexts, self.all_arms)
                self._learn(contexts, chosen, rewards[self._members, t, chosen], clock + t)
            return arms
        fixed, due = self._for_kernel(), np.array([self._schedule.due(clock + t) for t in range(x.shape[1])])
        for i in range(len(x)):
            half = 0
            while half := kernels.play(*fixed, first + i, half, x[i], rewards[i], clock, due, self.all_arms, arms[i]):
                self._rescale(first + i)
        return arms

    def _for_kernel(self) -> tuple[kernels.Books, kernels.Memory, CompiledNetworks, Array, Any, Array]:
        if not hasattr(self._threads, "fixed"):
            count, learner = len(self.seeds), self.learner
            orders = tuple(np.tile(np.arange(n, dtype=np.int32), (count, 1, 1)) for n in (1, self._schedule.batch_size))
            books = kernels.Books(*self._books), kernels.Memory(*self._memory), learner.compiled()
            logits = np.zeros((count, self.spec.n_arms), learner.real)
            self._threads.fixed = *books, self._lr, orders, logits
        return self._threads.fixed  # type: ignore[no-any-return]

    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        place = int(self._decide(np.asarray(x)[None], offered)[0])
        return place, float(self.arm_scores[0, PROBABILITY, place])

    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None:
        self._learn(np.asarray(x)[None], np.array([arm]), np.array([reward]), clock)

    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        outcomes = self.replay["outcomes"][0, : self.replay.added[0]]
        outcomes[outcomes[:, 2] == clock, 0] = new
        kernels.exchange_reward(self.learned["tally"][0], self.hyper[0], old, new)

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        sums = mean, 0.0, variance * self.replay.added[0]
        self.learned["tally"][0, [kernels.FIRST, kernels.REWARDS, kernels.REWARD_SQUARES]] = sums
        self._update_reward_range(0)

    def without_number(self, inputs: list[ContextInput]) -> BanditAgent:
        """The first layer was converted to that number's scale, so the network starts again, from replay."""
        new = super().without_number(inputs)
        new.restore(new.state() | nest("network", NeuralAgent(self.configs, self.seeds, new.spec)._network_state()))
        return new

    def _inherit(self, old: "NeuralAgent", to: Array, source: Array) -> None:
        own, other, n_arms = self.learned, old.learned, old.spec.n_arms
        for name in ("origin", "affine"):
            own[name][..., to] = other[name][..., source]
        own["moments"][..., np.r_[0, to + 1]] = other["moments"][..., np.r_[0, source + 1]]
        own["tally"][:], own["seen"][:, :n_arms] = other["tally"], other["seen"]
        held = min(int(old.replay.added[0]), old.replay.capacity)
        self.replay.added[:], self.replay.streams[:] = old.replay.added, old.replay.streams
        self.replay["contexts"][:, :held, to] = old.replay["contexts"][:, :held, source]
        self.replay["outcomes"][:, :held] = old.replay["outcomes"][:, :held]
        grown, before = self.learner.engine.state_dict(), old.learner.engine.state_dict()
        grown["steps"] = before["steps"]
        for name in ("weights", "first_moment", "second_moment"):
            new_blocks, old_blocks = self._network.layout.views(grown[name]), old._network.layout.views(before[name])
            new_blocks[0][..., to] = old_blocks[0][..., source]
            for block, old_block in zip(new_blocks[1:], old_blocks[1:], strict=True):
                block[:, : old_block.shape[1]] = old_block
        self.learner.engine.load_state_dict(grown)

    def state(self) -> State:
        return self.learned | nest("replay", self.replay.state()) | nest("network", self._network_state())

    def _network_state(self) -> State:
        state = self.learner.state()
        return state | {"store": state["store"].swapaxes(0, 1)}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        network = unnest("network", state)
        self.learner.restore(network | {"store": network["store"].swapaxes(0, 1)})

    def diverged(self) -> Array:
        return (~self.learner.weights.isfinite().all(dim=1)).cpu().numpy()
