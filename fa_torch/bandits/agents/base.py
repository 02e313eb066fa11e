"""What the simulation and the live bandit ask of an agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.bandits.agents.exploration import REWARD_HIGH, REWARD_LOW
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.compiled.streams import stream_keys
from fa_torch.config.bandit import BanditAgentConfig

_LIVE_SAMPLES = 64  # Thompson draws from which a live agent estimates its probabilities.
_KINDS = {"ucb": "tabular:TabularAgent", "neural": "neural:NeuralAgent"}


@dataclass(frozen=True)
class BanditSpec:
    inputs: list[ContextInput]
    n_arms: int
    rounds: int = 0  # 0 for a live bandit, which knows neither this
    n_contexts: int = 0  # nor how many distinct contexts there are.
    device: Any = "cpu"
    precision: str = "float32"
    engine: str = "auto"


def shape(config: BanditAgentConfig) -> tuple[Any, ...]:
    """What the members of one stack must share."""
    network = (config.explore, *config.hidden, config.replay, config.forgetting) if config.name == "neural" else ()
    return config.name, config.degree, *network


class BanditAgent(ABC):
    """M members that never affect one another. `decide`, `learn` and `correct` serve a stack of one.

    A context x is (D,) float64, laid out as `spec.inputs`. A clock is a decision's number, counted from 1.
    """

    engine = "numba"
    lockstep = False  # Whether `play` must be given all members at once.

    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        self.configs, self.seeds, self.spec = configs, seeds, spec
        self.streams = stream_keys(seeds, "choice")
        self.arm_scores = np.zeros((len(seeds), 4, spec.n_arms))  # In the rows that `exploration` names.
        self.all_arms = np.arange(spec.n_arms)
        # One draw is Thompson sampling itself. The others serve only to tell its probabilities.
        self.samples = 0 if not configs[0].samples else 1 if spec.rounds else _LIVE_SAMPLES
        self.hyper = np.array([_hyper(config) for config in configs])
        self.learned: State = {}  # All that has been learned, with members along axis 0.

    @classmethod
    @abstractmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> tuple[float, float]:
        """One member's bytes, and a guess at its seconds per round. Refuses one that is past a limit."""

    @abstractmethod
    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        """Members from `first` on choose and learn for n rounds. x: (m, n, D), rewards: (m, n, A). Returns (m, n)."""

    @abstractmethod
    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        """A place in `offered`, and the probability with which it was drawn. It fills arm_scores[0]."""

    @abstractmethod
    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None: ...

    @abstractmethod
    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        """Replace a reward that was learned."""

    @abstractmethod
    def _inherit(self, old: Any, to: Array, source: Array) -> None:
        """Take what `old` learned. Its inputs at `source` are the ones at `to` here."""

    def reshaped(self, inputs: list[ContextInput], n_arms: int) -> "BanditAgent":
        """This agent with other inputs or further arms. A new input counts as 0 in all earlier contexts."""
        new = make_agent(self.configs, self.seeds, replace(self.spec, inputs=inputs, n_arms=n_arms))
        new.streams[:], new.hyper[:] = self.streams, self.hyper
        new._inherit(self, *shared_places(inputs, self.spec.inputs))
        return new

    def without_number(self, inputs: list[ContextInput]) -> "BanditAgent":
        """This agent with fewer inputs, and no trace of the scale of a number that it has lost."""
        return self.reshaped(inputs, self.spec.n_arms)

    def bound_rewards(self, low: float, high: float) -> None:
        """Clip later rewards to this range wherever they would affect other arms than their own."""
        self.hyper[:, REWARD_LOW], self.hyper[:, REWARD_HIGH] = low, high

    @abstractmethod
    def reset_reward_scale(self, mean: float, variance: float) -> None:
        """Replace the statistics of all rewards so far, one of which has turned out to be beyond the bounds."""

    def state(self) -> State:
        """All that has been learned, with members along axis 0."""
        return self.learned

    def restore(self, state: State) -> None:
        for name, array in self.learned.items():
            array[...] = state[name]

    def diverged(self) -> Array:
        return np.zeros(len(self.seeds), dtype=bool)

    def _origins(self) -> Array:
        """(M, D), as `scaling.shift` takes them."""
        return np.tile([np.nan if entry.kind == "number" else 0.0 for entry in self.spec.inputs], (len(self.seeds), 1))


def _hyper(config: BanditAgentConfig) -> tuple[float, ...]:
    """In the columns that `exploration` names."""
    rule = config.explore if config.name == "neural" else config.name
    own = {"ucb": config.delta, "neural": config.gamma * (rule == "squarecb")}.get(config.name, config.l2)
    alpha, epsilon = config.alpha * (rule not in ("epsilon", "greedy")), 1.0 if rule == "uniform" else config.epsilon
    return alpha, epsilon, config.forgetting, own, -np.inf, np.inf


def shared_places(new: Sequence[Any], old: Sequence[Any]) -> tuple[Array, Array]:
    """Where the items that both lists hold are, in each."""
    before = {item: place for place, item in enumerate(old)}
    pairs = [(place, before[item]) for place, item in enumerate(new) if item in before]
    to, source = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return to, source


def agent_class(config: BanditAgentConfig) -> type[BanditAgent]:
    """Imported on demand, so that a service with a linear agent never loads torch."""
    module, _, name = _KINDS.get(config.name, "linear:LinearAgent").partition(":")
    kind: type[BanditAgent] = getattr(import_module(f"fa_torch.bandits.agents.{module}"), name)
    return kind


def make_agent(configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> BanditAgent:
    return agent_class(configs[0])(configs, seeds, spec)
