"""LinUCB, linear Thompson sampling and the baselines: the arrays that the ridge kernels work on."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from math import nan
from typing import Any

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.agents import linucb
from fa_torch.bandits.agents.base import BanditAgent, BanditSpec, shared_places
from fa_torch.bandits.agents.calls import bound
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.errors import UserError
from fa_torch.features.polynomial import Term, all_terms, factors


def _degree(config: BanditAgentConfig) -> int:
    return 0 if config.name == "uniform" else config.degree


def terms_of(inputs: Sequence[ContextInput], degree: int) -> list[Term]:
    """The constant and every product of inputs, but none of two indicators of one key, which adds nothing."""

    def is_new(term: Term) -> bool:
        keys = [inputs[i].key for i in term if not inputs[i].is_number]
        return len(set(keys)) == len(keys)

    products = all_terms(len(inputs), degree, key="agent.degree")
    return [(), *(filter(is_new, products) if degree > 1 else products)]


class LinearAgent(BanditAgent):
    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        super().__init__(configs, seeds, spec)
        inputs, count = spec.inputs, len(seeds)
        self._terms = terms_of(inputs, _degree(configs[0]))
        size = len(self._terms)
        scaled = np.array([any(inputs[i].kind == "number" for i in term) for term in self._terms])
        self.learned = {
            "origin": self._origins(),
            "moments": np.zeros((count, 5, size)),
            "tally": np.zeros((count, 16)),  # Wider than needed, so that threads share no cache line.
            "gram": np.zeros((count, spec.n_arms, size * size)),
            "inverse": np.zeros((count, spec.n_arms, size * size)),
            "targets": np.zeros((count, spec.n_arms, size)),
        }
        work = np.zeros((count, 3 + spec.n_arms, max(size, len(inputs) + 1) // 8 * 8 + 16))
        table = factors(self._terms, len(inputs)) if size > 1 else np.full((1, 1), len(inputs))
        self._model = (table, scaled, self.hyper, *self.learned.values(), work, self.arm_scores, self.streams)
        linucb.solve(self._model)

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> tuple[float, float]:
        size = len(terms_of(spec.inputs, _degree(config)))
        if size > limits.RIDGE_TERMS:
            raise UserError(
                f"agent.degree: {config.degree} on {len(spec.inputs):,} inputs gives {size:,} terms; the limit is "
                f"{limits.RIDGE_TERMS:,}. Use a lower degree, fewer inputs or agent.name: neural."
            )
        return 16.0 * spec.n_arms * size * (size + 1), (spec.n_arms + 4) * (2e-8 + 1e-10 * size**2)

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        linucb.play(self._model, self.samples, first, x, rewards, clock, self.all_arms, arms)
        return arms

    @cached_property
    def _decide(self) -> Any:
        return bound(linucb.decide, self._model, 0, 0, array("d"), self.all_arms)

    @cached_property
    def _learn(self) -> Any:
        return bound(linucb.learn, self._model, 0, array("d"), 0, 0.0, 0.0, 0)

    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        return self._decide(self._model, 0, self.samples, x, offered)  # type: ignore[no-any-return]

    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None:
        self._learn(self._model, 0, x, arm, reward, nan, clock)

    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        self._learn(self._model, 0, x, arm, new, old, clock)

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        tally, targets = self.learned["tally"][0], self.learned["targets"][0]
        term_sums = self.learned["gram"][0, :, : len(self._terms)]
        if (shift := tally[linucb.FIRST] - mean) ** 2 < 1e20 * variance:
            targets += shift * term_sums
        else:  # Measured from so large a first reward, the others were lost to rounding. All now count as the mean.
            targets[:] = 0.0
        tally[[linucb.FIRST, linucb.REWARDS, linucb.REWARD_SQUARES]] = mean, 0.0, variance * term_sums[:, 0].sum()

    def _named_terms(self) -> list[tuple[ContextInput, ...]]:
        return [tuple(sorted(self.spec.inputs[i] for i in term)) for term in self._terms]

    def _inherit(self, old: "LinearAgent", to: Array, source: Array) -> None:
        own, other, n_arms = self.learned, old.learned, old.spec.n_arms
        own["origin"][:, to], own["tally"][:] = other["origin"][:, source], other["tally"]
        to, source = shared_places(self._named_terms(), old._named_terms())
        own["moments"][..., to] = other["moments"][..., source]
        own["targets"][:, :n_arms, to] = other["targets"][..., source]
        cells = (to[:, None] * len(self._terms) + to).ravel()
        own["gram"][:, :n_arms, cells] = other["gram"][..., (source[:, None] * len(old._terms) + source).ravel()]
        linucb.solve(self._model)
