"""A ReLU network with one output for each arm, trained on replayed rounds by the Trainer's own update.

An output is the logit of the expected reward, measured from the lowest remembered reward (0) to the highest (1).
Replay holds contexts and rewards unscaled, and each batch is scaled as it is drawn.

model: the tuple that `NeuralAgent` lays out.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any, Final

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.bandits import scaling
from fa_torch.bandits.agent import Agent, Problem
from fa_torch.bandits.exploration import CHANCE, MEAN, OWN, WIDTH, choose, spread_of
from fa_torch.bandits.scaling import CENTRE, VARIANCE
from fa_torch.compiled.jit import kernel, part
from fa_torch.config.bandit import AgentConfig
from fa_torch.config.fit import FitConfig
from fa_torch.online.replay import Fields, Replay, claim, draw, replay_bytes
from fa_torch.training.codes import LOGISTIC
from fa_torch.training.engines import make_learner
from fa_torch.training.layout import Network
from fa_torch.training.learner import Rule

# The entries of a member's tally. The sums measure rewards from the first one.
_DUE: Final = 0  # The count of rounds at which to take a new scale.
_LOW: Final = 1
_HIGH: Final = 2
_FIRST: Final = 3
_REWARDS: Final = 4
_REWARD_SQUARES: Final = 5


@part
def _standardise(shifted: Array, centre: Array, gain: Array, out: Array) -> None:
    for j in range(len(out)):
        out[j] = min(max((shifted[j] - centre[j + 1]) * gain[j], -1e6), 1e6)  # Bounded, so as never to overflow.


@kernel
def _present(model: Any, x: Array, inputs: Array) -> None:
    """(M, D) contexts -> the network's (M, 1, D) inputs."""
    _, origin, moments, gains, _, _, work = model
    for m in range(len(x)):
        scaling.shift(x[m], origin[m], False, work[1:])
        _standardise(work[1:], moments[m, CENTRE], gains[m], inputs[m, 0])


@kernel
def _choose(
    model: Any, added: Array, samples: int, hyper: Array, logits: Array, sheets: Array, offered: Array, streams: Array,
    places: Array,
) -> None:  # fmt: skip
    """A width is σ/√(1 + n), or σ times what the sheet holds. Inverse-gap weighting takes γ = gamma √(A t) / σ."""
    tally, seen = model[4], model[5]
    for m in range(len(places)):
        low, span = tally[m, _LOW], tally[m, _HIGH] - tally[m, _LOW]
        unit = spread_of(added[m], tally[m, _REWARDS], tally[m, _REWARD_SQUARES])
        for arm in offered:
            sheets[m, MEAN, arm] = low + span / (1 + np.exp(-np.float64(logits[m, 0, arm])))
            plain = seen.shape[2] == 1
            sheets[m, WIDTH, arm] = unit * (1 / np.sqrt(1 + seen[m, arm, 0]) if plain else sheets[m, WIDTH, arm])
        gamma = hyper[m, OWN] * np.sqrt(len(offered) * added[m]) / unit
        places[m] = choose(samples, hyper[m], gamma, sheets[m], offered, streams, m)


@part
def _count_reward(tally: Array, reward: float, sign: float) -> None:
    tally[_LOW], tally[_HIGH] = min(tally[_LOW], reward), max(tally[_HIGH], reward)
    tally[_REWARDS] += sign * (reward - tally[_FIRST])
    tally[_REWARD_SQUARES] += sign * (reward - tally[_FIRST]) ** 2


@kernel
def _exchange_reward(tally: Array, old: float, new: float) -> None:
    _count_reward(tally, old, -1.0)
    _count_reward(tally, new, 1.0)


@kernel
def _remember(model: Any, replay: Any, x: Array, arms: Array, rewards: Array, clock: int, stale: Array) -> bool:
    """Add a round of each member, and take a new scale for those marked `stale` afterwards. Returns if any is."""
    scaled, origin, moments, _, tally, seen, work = model
    added, _, contexts, outcomes = replay
    any_stale = False
    for m in range(len(x)):
        row = claim(added, m, contexts.shape[1])
        scaling.shift(x[m], origin[m], True, work[1:])
        for j in range(x.shape[1]):
            contexts[m, row, j] = work[j + 1]
        outcomes[m, row, 0], outcomes[m, row, 1], outcomes[m, row, 2] = rewards[m], arms[m], clock
        seen[m, arms[m], 0] += 1
        if added[m] == 1:
            tally[m, _LOW] = tally[m, _HIGH] = tally[m, _FIRST] = rewards[m]
        _count_reward(tally[m], rewards[m], 1.0)
        stale[m] = scaling.observe(moments[m], work, 1.0) or added[m] >= tally[m, _DUE]
        if stale[m]:
            tally[m, _DUE] = scaling.settle(moments[m], scaled, np.float64(added[m]))
            any_stale = True
    return any_stale


@kernel
def _draw_batch(model: Any, replay: Any, rows: Array, x: Array, y: Array) -> None:
    _, _, moments, gains, tally, _, _ = model
    added, streams, contexts, outcomes = replay
    for m in range(len(x)):
        draw(added, streams, m, contexts.shape[1], rows)
        low, span = tally[m, _LOW], tally[m, _HIGH] - tally[m, _LOW]
        for i in range(len(rows)):
            _standardise(contexts[m, rows[i]], moments[m, CENTRE], gains[m], x[m, i])
            y[m, i, 0] = (outcomes[m, rows[i], 0] - low) / span if span > 0 else 0.5
            y[m, i, 1] = outcomes[m, rows[i], 1]


def _network(config: AgentConfig, problem: Problem) -> Network:
    return Network((max(1, len(problem.inputs)), *config.hidden, problem.n_arms))


def _replay(config: AgentConfig, problem: Problem) -> tuple[int, Fields]:
    """The capacity, and what a row holds: a context, and its reward, arm and clock."""
    remembered = ceil(1 / (1 - config.forgetting)) if config.forgetting < 1 else config.replay.size
    capacity = min(config.replay.size, remembered, problem.rounds or remembered)
    return capacity, {"contexts": ((len(problem.inputs),), np.float32), "outcomes": ((3,), np.float64)}


class NeuralAgent(Agent):
    in_step = True

    def __init__(self, configs: Sequence[AgentConfig], seeds: Sequence[int], problem: Problem) -> None:
        super().__init__(configs, seeds, problem)
        config, count, n_inputs = configs[0], len(seeds), len(problem.inputs)
        network = _network(config, problem)
        rule = Rule.of(LOGISTIC, [FitConfig(weight_decay=own.weight_decay) for own in configs], seeds, chosen=True)
        start = torch.from_numpy(np.array([network.initial(seed) for seed in seeds]))
        self.learner = make_learner(network, start, rule, torch.device(problem.device), problem.precision)
        self._layers = self.learner.layout.views(self.learner.weights)
        self._layers[-2].zero_()  # All arms start level, so the first choices are uniform.
        self._layers[-1].zero_()
        self._lr, self._schedule = np.array([own.lr for own in configs]), config.replay
        self._has_widths = config.explore in ("ucb", "ts")

        self.replay = Replay(seeds, *_replay(config, problem))
        self._memory = self.replay.added, self.replay.streams, self.replay["contexts"], self.replay["outcomes"]
        scaled = np.array([False, *(entry.kind == "number" for entry in problem.inputs)])
        self.held = {
            "origin": self._origins(),
            "moments": np.zeros((count, 5, n_inputs + 1)),
            "gains": np.tile(1.0 - scaled[1:], (count, 1)),
            "tally": np.zeros((count, 6)),
            # For each arm, its count of rounds, and the summed squares of the last hidden layer over them.
            "seen": np.zeros((count, problem.n_arms, 1 + self._has_widths * config.hidden[-1])),
        }
        self._model = (scaled, *self.held.values(), np.ones(n_inputs + 1))

        real, n_rows = self.learner.real, config.replay.batch_size
        self._inputs = np.zeros((count, 1, network.sizes[0]), real)
        self._batch = np.zeros((count, n_rows, network.sizes[0]), real), np.zeros((count, n_rows, 2), real)
        self._rows, self._members = np.zeros(n_rows, np.int32), np.arange(count)
        self._places, self._stale = np.zeros(count, np.int64), np.zeros(count, bool)

    @classmethod
    def cost(cls, config: AgentConfig, problem: Problem) -> tuple[float, float]:
        network = _network(config, problem)
        rows = config.replay.batch_size
        n_bytes = 40.0 * network.layout.size + replay_bytes(*_replay(config, problem)) + 8 * rows * network.sizes[0]
        return n_bytes, network.row_seconds() * (rows / config.replay.every + 4)

    def _squared_features(self) -> Array:
        """(M, H): the squares of the last hidden layer, for the contexts last presented."""
        h = torch.from_numpy(self._inputs).to(self.learner.device)
        for weight, bias in zip(self._layers[:-2:2], self._layers[1:-2:2], strict=True):
            h = torch.baddbmm(bias[:, None], h, weight.mT).relu_()
        return np.square(h.cpu().numpy()[:, 0], dtype=np.float64)

    def _decide(self, x: Array, offered: Array) -> Array:
        _present(self._model, x, self._inputs)
        logits = self.learner.outputs(self._inputs)
        if self._has_widths:
            # The gradient by an arm's output weights is the last hidden layer, and its covariance is kept diagonal.
            shares = self._squared_features()[:, None] / (1 + self.held["seen"][..., 1:])
            self.sheets[:, WIDTH] = np.sqrt(shares.mean(axis=2))
        model, added = self._model, self.replay.added
        _choose(model, added, self.samples, self.hyper, logits, self.sheets, offered, self.streams, self._places)
        return self._places

    def _learn(self, x: Array, arms: Array, rewards: Array, clock: int) -> None:
        if self._has_widths:
            _present(self._model, x, self._inputs)
            self.held["seen"][self._members, arms, 1:] += self._squared_features()
        centres = self.held["moments"][:, CENTRE, 1:].copy()
        if _remember(self._model, self._memory, x, arms, rewards, clock, self._stale):
            for m in np.flatnonzero(self._stale):
                self._rescale(m, centres[m])
        if self._schedule.due(int(self.replay.added[0])):
            _draw_batch(self._model, self._memory, self._rows, *self._batch)
            self.learner.step(*self._batch, self._lr)

    def _rescale(self, m: Any, old_centre: Array) -> None:
        """Take a member's new scale, and change its first layer so that the network computes what it did."""
        moments, gains, count = self.held["moments"][m, :, 1:], self.held["gains"][m], self.replay.added[m]
        varied = moments[VARIANCE] > 0
        new = np.where(varied, 1 / np.sqrt(np.where(varied, moments[VARIANCE], 1.0)), gains)
        old = np.where(gains > 0, gains, new)  # An input that never varied was always 0, at any gain.
        if count > self._schedule.start and len(gains):
            weight, bias = self._layers[0][m], self._layers[1][m]
            bias += (weight * torch.from_numpy(old * (moments[CENTRE] - old_centre)).to(weight)).sum(dim=1)
            weight *= torch.from_numpy(np.divide(old, new, out=np.ones_like(old), where=new > 0)).to(weight)
        gains[:] = new
        remembered = self.replay["outcomes"][m, :count, 0]
        self.held["tally"][m, [_LOW, _HIGH]] = remembered.min(), remembered.max()

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        for t, contexts in enumerate(np.ascontiguousarray(x.swapaxes(0, 1))):
            arms[:, t] = chosen = self._decide(contexts, self.every_arm)
            self._learn(contexts, chosen, rewards[self._members, t, chosen], clock + t)
        return arms

    def decide(self, x: Any, offered: Array) -> tuple[int, float]:
        place = int(self._decide(np.asarray(x)[None], offered)[0])
        return place, float(self.sheets[0, CHANCE, place])

    def learn(self, x: Any, arm: int, reward: float, clock: int) -> None:
        self._learn(np.asarray(x)[None], np.array([arm]), np.array([reward]), clock)

    def correct(self, x: Any, arm: int, old: float, new: float, clock: int) -> None:
        outcomes = self.replay["outcomes"][0, : self.replay.added[0]]
        outcomes[outcomes[:, 2] == clock, 0] = new
        _exchange_reward(self.held["tally"][0], old, new)

    def _inherit(self, old: "NeuralAgent", to: Array, source: Array) -> None:
        own, other, n_arms = self.held, old.held, old.problem.n_arms
        for name in ("origin", "gains"):
            own[name][:, to] = other[name][:, source]
        own["moments"][..., np.r_[0, to + 1]] = other["moments"][..., np.r_[0, source + 1]]
        own["tally"][:], own["seen"][:, :n_arms] = other["tally"], other["seen"]
        held = min(int(old.replay.added[0]), old.replay.capacity)
        self.replay.added[:], self.replay.streams[:] = old.replay.added, old.replay.streams
        self.replay["contexts"][:, :held, to] = old.replay["contexts"][:, :held, source]
        self.replay["outcomes"][:, :held] = old.replay["outcomes"][:, :held]
        self.learner.steps.copy_(old.learner.steps)
        new_blocks, old_blocks = (agent.learner.layout.views(agent.learner.store) for agent in (self, old))
        new_blocks[0][..., to] = old_blocks[0][..., source]
        for block, before in zip(new_blocks[1:], old_blocks[1:], strict=True):
            block[:, :, : before.shape[2]] = before

    def state(self) -> State:
        return self.held | nest("replay", self.replay.state()) | nest("network", self._network_state())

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
