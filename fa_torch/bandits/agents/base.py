"""What the simulation and the live bandit ask of an agent."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.bandits.agents.exploration import HYPERPARAMETERS
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.jit.decorators import specialise
from fa_torch.jit.streams import stream_keys

if TYPE_CHECKING:
    import torch

ONLY_MEMBER: Any = np.int64(0)  # Of a live agent. A literal 0 would make Numba compile each callee a second time.
_LIVE_SAMPLES = 64  # Thompson draws from which a live agent estimates its probabilities.


@dataclass(frozen=True)
class BanditSpec:
    inputs: list[ContextInput]
    n_arms: int
    rounds: int = 0  # 0 for a live bandit, which knows neither this
    n_contexts: int = 0  # nor how many distinct contexts there are.
    device: "torch.device | str" = "cpu"
    precision: str = "float32"
    engine: str = "auto"


class MemberCost(NamedTuple):
    n_bytes: float
    round_seconds: float  # A guess.
    n_weights: int = 0  # Of a network.


def stack_shape(config: BanditAgentConfig) -> Hashable:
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
        self.hyper = np.concatenate([_hyperparameters(config, live=not spec.rounds) for config in configs])
        self.learned: State = {}  # With members along axis 0, under the names of the stored format.

    @classmethod
    @abstractmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> MemberCost:
        """Refuses an agent that is past a limit."""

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
    def _copy_learned(self, old: Self, to: Array, source: Array) -> None:
        """Take what `old` learned. Its inputs at `source` are the ones at `to` here."""

    def reshaped(self, inputs: list[ContextInput], n_arms: int) -> Self:
        """This agent with other inputs or further arms. A new input counts as 0 in all earlier contexts."""
        new = type(self)(self.configs, self.seeds, replace(self.spec, inputs=inputs, n_arms=n_arms))
        new.streams[:], new.hyper[:] = self.streams, self.hyper
        new._copy_learned(self, *shared_places(inputs, self.spec.inputs))
        return new

    def without_number(self, inputs: list[ContextInput]) -> Self:
        """This agent with fewer inputs, and no trace of the scale of a number that it has lost."""
        return self.reshaped(inputs, self.spec.n_arms)

    def bound_rewards(self, low: float, high: float) -> None:
        """Clip later rewards to this range wherever they would affect other arms than their own."""
        self.hyper["reward_low"], self.hyper["reward_high"] = low, high

    @abstractmethod
    def reset_reward_scale(self, mean: float, variance: float) -> None:
        """Replace the statistics of all rewards so far, one of which has turned out to be beyond the bounds."""

    def state(self) -> State:
        return self.learned

    def restore(self, state: State) -> None:
        for name, values in self.learned.items():
            values[...] = state[name]

    def diverged(self) -> Array:
        return np.zeros(len(self.seeds), dtype=bool)

    def _origins(self) -> Array:
        """(M, D), as `scaling.shift` takes them."""
        return np.tile([np.nan if entry.kind == "number" else 0.0 for entry in self.spec.inputs], (len(self.seeds), 1))


class KernelAgent(BanditAgent):
    """An agent whose methods are the functions `play`, `decide`, `learn` and `correct` of a module of kernels."""

    kernels: ModuleType
    kernel_state: tuple[Array | int, ...]  # The NamedTuple that is their first argument.

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        self.kernels.play(self.kernel_state, first, x, rewards, clock, self.all_arms, arms)
        return arms

    @cached_property
    def _decide(self) -> Callable[..., tuple[int, float]]:
        return specialise(self.kernels.decide, self.kernel_state, array("d"), self.all_arms)

    @cached_property
    def _learn(self) -> Callable[..., None]:
        return specialise(self.kernels.learn, self.kernel_state, array("d"), 0, 0.0, 0)

    @cached_property
    def _correct(self) -> Callable[..., None]:
        return specialise(self.kernels.correct, self.kernel_state, array("d"), 0, 0.0, 0.0, 0)

    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        return self._decide(self.kernel_state, x, offered)

    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None:
        self._learn(self.kernel_state, x, arm, reward, clock)

    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        self._correct(self.kernel_state, x, arm, old, new, clock)


def _hyperparameters(config: BanditAgentConfig, live: bool) -> Array:
    rule, hyper = config.explore if config.name == "neural" else config.name, np.zeros(1, HYPERPARAMETERS)
    # One draw is Thompson sampling itself. The others serve only to estimate its probabilities.
    hyper["thompson_samples"] = config.is_thompson * (_LIVE_SAMPLES if live else 1)
    hyper["alpha"] = config.alpha * (rule not in ("epsilon", "greedy"))
    hyper["gamma"] = config.gamma * (rule == "squarecb")
    hyper["epsilon"] = 1.0 if rule == "uniform" else config.epsilon
    hyper["forgetting"], hyper["l2"], hyper["delta"] = config.forgetting, config.l2, config.delta
    hyper["reward_low"], hyper["reward_high"] = -np.inf, np.inf
    return hyper


def as_records(values: Array, fields: Sequence[str]) -> Array:
    """A view of a float64 array, with the first entries of its last axis as named fields."""
    layout = {"names": fields, "formats": [np.float64] * len(fields), "itemsize": 8 * values.shape[-1]}
    return values.view(np.dtype(layout, align=True))[..., 0]  # type: ignore[call-overload]


def shared_places(new: Sequence[Hashable], old: Sequence[Hashable]) -> tuple[Array, Array]:
    """Where the items that both lists hold are, in each."""
    before = {item: place for place, item in enumerate(old)}
    pairs = [(place, before[item]) for place, item in enumerate(new) if item in before]
    to, source = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return to, source
