"""LinUCB, linear Thompson sampling and the baselines: the arrays that the kernels in linucb.py work on."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.agents import linucb
from fa_torch.bandits.agents.base import BanditSpec, KernelAgent, MemberCost, as_records, shared_places
from fa_torch.bandits.inputs import ContextInput
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.errors import UserError
from fa_torch.features.polynomial import Term, all_terms, factors


def _terms(inputs: Sequence[ContextInput], config: BanditAgentConfig) -> list[Term]:
    """The constant and every product of inputs, but none of two indicators of one key, which adds nothing."""

    def is_new(term: Term) -> bool:
        keys = [inputs[i].key for i in term if not inputs[i].is_number]
        return len(set(keys)) == len(keys)

    degree = 0 if config.name == "uniform" else config.degree
    products = all_terms(len(inputs), degree, key="agent.degree")
    return [(), *(filter(is_new, products) if degree > 1 else products)]


class LinearAgent(KernelAgent):
    kernels = linucb
    kernel_state: linucb.RidgeState

    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        super().__init__(configs, seeds, spec)
        inputs, count = spec.inputs, len(seeds)
        self._terms = _terms(inputs, configs[0])
        size = len(self._terms)
        scaled = np.array([any(inputs[i].kind == "number" for i in term) for term in self._terms])
        self.learned = learned = {
            "origin": self._origins(),
            "moments": np.zeros((count, 5, size)),
            "tally": np.zeros((count, 16)),  # Wider than needed, so that threads share no cache line.
            "gram": np.zeros((count, spec.n_arms, size * size)),
            "inverse": np.zeros((count, spec.n_arms, size * size)),
            "targets": np.zeros((count, spec.n_arms, size)),
        }
        scratch = np.zeros((count, len(linucb.SCRATCH_ROWS) + spec.n_arms, max(size, len(inputs) + 1) // 8 * 8 + 16))
        table = factors(self._terms, len(inputs)) if size > 1 else np.full((1, 1), len(inputs))
        self.kernel_state = linucb.RidgeState(
            table, scaled, learned["origin"], learned["moments"], as_records(learned["tally"], linucb.STATISTICS),
            gram=learned["gram"], inverse=learned["inverse"], targets=learned["targets"],
            scratch=scratch, hyper=self.hyper, arm_scores=self.arm_scores, streams=self.streams,
        )  # fmt: skip
        linucb.solve(self.kernel_state)

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> MemberCost:
        size = len(_terms(spec.inputs, config))
        if size > limits.RIDGE_TERMS:
            raise UserError(
                f"agent.degree: {config.degree} on {len(spec.inputs):,} inputs gives {size:,} terms; the limit is "
                f"{limits.RIDGE_TERMS:,}. Use a lower degree, fewer inputs or agent.name: neural."
            )
        return MemberCost(16.0 * spec.n_arms * size * (size + 1), (spec.n_arms + 4) * (2e-8 + 1e-10 * size**2))

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        statistics, targets = self.kernel_state.statistics[0], self.kernel_state.targets[0]
        term_sums = self.kernel_state.gram[0, :, : len(self._terms)]
        if (shift := statistics["reward_origin"] - mean) ** 2 < 1e20 * variance:
            targets += shift * term_sums
        else:  # Subtracting so large a first reward rounded the others away. Count them all as the mean.
            targets[:] = 0.0
        statistics["reward_origin"], statistics["reward_sum"] = mean, 0.0
        statistics["reward_squares"] = variance * term_sums[:, 0].sum()

    def _named_terms(self) -> list[tuple[ContextInput, ...]]:
        return [tuple(sorted(self.spec.inputs[i] for i in term)) for term in self._terms]

    def _copy_learned(self, old: Self, to: Array, source: Array) -> None:
        own, other, n_arms = self.learned, old.learned, old.spec.n_arms
        own["origin"][:, to], own["tally"][:] = other["origin"][:, source], other["tally"]
        to, source = shared_places(self._named_terms(), old._named_terms())
        own["moments"][..., to] = other["moments"][..., source]
        own["targets"][:, :n_arms, to] = other["targets"][..., source]
        cells = (to[:, None] * len(self._terms) + to).ravel()
        own["gram"][:, :n_arms, cells] = other["gram"][..., (source[:, None] * len(old._terms) + source).ravel()]
        linucb.solve(self.kernel_state)
