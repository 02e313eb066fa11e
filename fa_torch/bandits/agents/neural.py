"""A ReLU network with one output for each arm, trained on replayed rounds by the Trainer's own update."""

import threading
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, Self

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.bandits.agents import neural_kernels as kernels
from fa_torch.bandits.agents.base import BanditAgent, BanditSpec, MemberCost, as_records
from fa_torch.bandits.agents.exploration import PROBABILITY, WIDTH
from fa_torch.bandits.agents.scaling import CENTRE, VARIANCE
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.config.fit import FitConfig
from fa_torch.jit.decorators import specialise
from fa_torch.models.description import Network
from fa_torch.online.networks import AgentNetworks
from fa_torch.online.replay import Fields, Replay, replay_bytes
from fa_torch.training.engines.base import Workload
from fa_torch.training.losses import RowLoss, logistic
from fa_torch.training.optimizers import OptimizerSpec


def _network(config: BanditAgentConfig, spec: BanditSpec) -> Network:
    return Network((max(1, len(spec.inputs)), *config.hidden, spec.n_arms))


def _replay(config: BanditAgentConfig, spec: BanditSpec) -> tuple[int, Fields]:
    """The capacity, and what a row holds: a context, and its reward, arm and clock."""
    remembered = ceil(1 / (1 - config.forgetting)) if config.forgetting < 1 else config.replay.size
    capacity = min(config.replay.size, remembered, spec.rounds or remembered)
    return capacity, {"contexts": ((len(spec.inputs),), np.float32), "outcomes": ((len(kernels.OUTCOME),), np.float64)}


def _swap_store(network: State) -> State:
    """An agent's state has members along axis 0, and that of its networks along axis 1."""
    return network | {"store": network["store"].swapaxes(0, 1)}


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
        self._layers[-2].zero_()  # All arms start equal, so the first choices are uniform.
        self._layers[-1].zero_()
        self._lr, self._schedule = np.array([[own.lr] for own in configs]), config.replay
        self._has_widths = config.explore in ("ucb", "ts")
        self.lockstep = self._has_widths or not self.learner.can_be_compiled

        self.replay = replay = Replay(seeds, *_replay(config, spec))
        real, n_rows, width = self.learner.real, config.replay.batch_size, network.sizes[0]
        scaled = np.array([False, *(entry.kind == "number" for entry in spec.inputs)])
        self.learned = learned = {
            "origin": self._origins(),
            "moments": np.zeros((count, 5, n_inputs + 1)),
            "affine": np.tile(np.array([np.zeros(n_inputs), ~scaled[1:]], real), (count, 1, 1)),
            "tally": np.zeros((count, 16)),
            "seen": np.zeros((count, spec.n_arms, 1 + self._has_widths * config.hidden[-1])),  # Plays, then Σh².
        }
        self._state = kernels.NeuralState(
            scaled, learned["origin"], learned["moments"], learned["affine"],
            statistics=as_records(learned["tally"], kernels.STATISTICS), plays=learned["seen"][..., 0],
            has_widths=self._has_widths, shifted=np.ones((count, n_inputs + 1)),
            inputs=np.zeros((count, 1, width), real), logits=np.zeros((count, spec.n_arms), real),
            hyper=self.hyper, arm_scores=self.arm_scores, streams=self.streams,
        )  # fmt: skip
        self._replayed = kernels.ReplayArrays(
            replay.added, replay.streams, replay["contexts"], as_records(replay["outcomes"], kernels.OUTCOME),
            rows=np.zeros((count, n_rows), np.int32),
            x=np.zeros((count, n_rows, width), real), y=np.zeros((count, n_rows, 2), real),
        )  # fmt: skip
        self._feature_squares, self._members = learned["seen"][..., 1:], np.arange(count)
        self._places, self._rescaled = np.zeros(count, np.int64), np.zeros(count, bool)
        self._specialised: dict[object, Callable[..., Any]] = {}
        self._threads = threading.local()

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a kernel on the state. Its other arguments must have the same types at every call."""
        if function not in self._specialised:
            self._specialised[function] = specialise(function, self._state, *arguments)
        return self._specialised[function](self._state, *arguments)

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> MemberCost:
        network = _network(config, spec)
        rows = config.replay.batch_size
        n_bytes = 40.0 * network.layout.size + replay_bytes(*_replay(config, spec)) + 8 * rows * network.sizes[0]
        return MemberCost(n_bytes, network.row_seconds() * (rows / config.replay.every + 4), network.layout.size)

    def _squared_features(self) -> Array:
        """(M, H): the squares of the last hidden layer, for the present inputs."""
        hidden = self._network.forward(self._layers[:-2], torch.from_numpy(self._state.inputs).to(self.learner.device))
        squares: Array = np.square(hidden.cpu().numpy()[:, 0].clip(min=0), dtype=np.float64)
        return squares

    def _decide(self, x: Array, offered: Array) -> Array:
        self._call(kernels.set_inputs, x)
        self._state.logits[:] = self.learner.outputs(self._state.inputs)[:, 0]
        if self._has_widths:
            # The gradient by an arm's output weights is the last hidden layer, and its covariance is kept diagonal.
            shares = self._squared_features()[:, None] / (1 + self._feature_squares)
            self.arm_scores[:, WIDTH] = np.sqrt(shares.mean(axis=2))
        self._call(kernels.choose_arms, self.replay.added, offered, self._places)
        return self._places

    def _learn(self, x: Array, arms: Array, rewards: Array, clock: int) -> None:
        if self._has_widths:
            self._call(kernels.set_inputs, x)
            self._feature_squares[self._members, arms] += self._squared_features()
        if self._call(kernels.add_rounds, self._replayed, x, arms, rewards, clock, self._rescaled):
            for m in np.flatnonzero(self._rescaled).tolist():
                self._rescale(m)
        if self._schedule.due(int(self.replay.added[0])):
            self._call(kernels.draw_batches, self._replayed)
            self.learner.step(self._replayed.x, self._replayed.y, self._lr)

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
        statistics, hyper = self._state.statistics[m], self.hyper[m]
        rewards = self._replayed.outcomes["reward"][m, : self.replay.added[m]]
        rewards = rewards.clip(hyper["reward_low"], hyper["reward_high"])
        statistics["lowest_reward"], statistics["highest_reward"] = rewards.min(), rewards.max()

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        if self.lockstep:
            for t, contexts in enumerate(np.ascontiguousarray(x.swapaxes(0, 1))):
                arms[:, t] = chosen = self._decide(contexts, self.all_arms)
                self._learn(contexts, chosen, rewards[self._members, t, chosen], clock + t)
            return arms
        if not hasattr(self._threads, "training"):  # Each thread has its own, because it holds scratch memory.
            sizes = 1, self._schedule.batch_size
            rows = (np.tile(np.arange(n, dtype=np.int32), (len(self.seeds), 1, 1)) for n in sizes)
            self._threads.training = kernels.NetworkTraining(self.learner.compiled(), self._lr, *rows)
        fixed = self._state, self._replayed, self._threads.training
        trains = np.array([self._schedule.due(clock + t) for t in range(x.shape[1])])
        for i, m in enumerate(range(first, first + len(x))):
            half = 0
            while half := kernels.play(*fixed, m, half, x[i], rewards[i], clock, trains, self.all_arms, arms[i]):
                self._rescale(m)
        return arms

    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        place = int(self._decide(np.asarray(x)[None], offered)[0])
        return place, float(self.arm_scores[0, PROBABILITY, place])

    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None:
        self._learn(np.asarray(x)[None], np.array([arm]), np.array([reward], np.float64), clock)

    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        outcomes = self._replayed.outcomes[0, : self.replay.added[0]]
        outcomes["reward"][outcomes["clock"] == clock] = new
        self._call(kernels.replace_reward, float(old), float(new))

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        statistics = self._state.statistics[0]
        statistics["reward_origin"], statistics["reward_sum"] = mean, 0.0
        statistics["reward_squares"] = variance * self.replay.added[0]
        self._update_reward_range(0)

    def without_number(self, inputs: list[ContextInput]) -> Self:
        """The first layer was converted to that number's scale, so the network starts again, from replay."""
        new = super().without_number(inputs)
        new.learner.restore(NeuralAgent(self.configs, self.seeds, new.spec).learner.state())
        return new

    def _copy_learned(self, old: Self, to: Array, source: Array) -> None:
        own, other, n_arms = self.learned, old.learned, old.spec.n_arms
        for name in ("origin", "affine"):
            own[name][..., to] = other[name][..., source]
        own["moments"][..., np.r_[0, to + 1]] = other["moments"][..., np.r_[0, source + 1]]
        own["tally"][:], own["seen"][:, :n_arms] = other["tally"], other["seen"]
        n_rows = min(int(old.replay.added[0]), old.replay.capacity)
        self.replay.added[:], self.replay.streams[:] = old.replay.added, old.replay.streams
        self.replay["contexts"][:, :n_rows, to] = old.replay["contexts"][:, :n_rows, source]
        self.replay["outcomes"][:, :n_rows] = old.replay["outcomes"][:, :n_rows]
        grown, before = self.learner.engine.state_dict(), old.learner.engine.state_dict()
        grown["steps"] = before["steps"]
        for name in ("weights", "first_moment", "second_moment"):
            new_blocks, old_blocks = self._network.layout.views(grown[name]), old._network.layout.views(before[name])
            new_blocks[0][..., to] = old_blocks[0][..., source]
            for block, old_block in zip(new_blocks[1:], old_blocks[1:], strict=True):
                block[:, : old_block.shape[1]] = old_block
        self.learner.engine.load_state_dict(grown)

    def state(self) -> State:
        return self.learned | nest("replay", self.replay.state()) | nest("network", _swap_store(self.learner.state()))

    def restore(self, state: State) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        self.learner.restore(_swap_store(unnest("network", state)))

    def diverged(self) -> Array:
        return (~self.learner.weights.isfinite().all(dim=1)).cpu().numpy()
