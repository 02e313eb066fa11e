"""Tabular UCB: the arrays that the kernels in ucb.py work on."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array, State
from fa_torch.bandits.agents import ucb
from fa_torch.bandits.agents.base import BanditSpec, KernelAgent, MemberCost, as_records
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.errors import UserError

_LIVE_CONTEXTS = 4096


class TabularAgent(KernelAgent):
    kernels = ucb
    kernel_state: ucb.UcbState

    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        super().__init__(configs, seeds, spec)
        self._allocate(spec.n_contexts or _LIVE_CONTEXTS)

    def _allocate(self, n_contexts: int) -> None:
        count, spec = len(self.seeds), self.spec
        self.learned = learned = {
            "tally": np.zeros((count, 16)),
            "names": np.zeros((count, 2 * n_contexts + 1), dtype=np.uint64),
            "rows": np.zeros((count, 2 * n_contexts + 1), dtype=np.int64),
            "epochs": np.zeros((count, n_contexts + 2)),
            "counts": np.zeros((count, n_contexts + 2, spec.n_arms)),
            "sums": np.zeros((count, n_contexts + 2, spec.n_arms)),
        }
        salts = np.array([xxhash.xxh64_intdigest(ascii(tuple(entry)).encode()) for entry in spec.inputs], np.uint64)
        self.kernel_state = ucb.UcbState(
            spec.rounds, spec.n_contexts, salts, as_records(learned["tally"], ucb.STATISTICS),
            hashes=learned["names"], rows=learned["rows"], weight_origins=learned["epochs"], counts=learned["counts"],
            sums=learned["sums"], hyper=self.hyper, arm_scores=self.arm_scores, streams=self.streams,
        )  # fmt: skip

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> MemberCost:
        if spec.n_contexts > limits.CONTEXTS:
            raise UserError(
                f"agent.name: ucb would face {spec.n_contexts:,} distinct contexts; the limit is "
                f"{limits.CONTEXTS:,}. Use linucb or neural, which share what they learn between contexts."
            )
        n_bytes = (spec.n_contexts or _LIVE_CONTEXTS) * (40.0 + 16 * spec.n_arms)
        return MemberCost(n_bytes, 1e-7 + 2e-8 * spec.n_arms + 5e-9 * len(spec.inputs))

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        statistics = self.kernel_state.statistics
        for name in ("lowest_reward", "highest_reward"):
            statistics[name] = statistics[name].clip(self.hyper["reward_low"], self.hyper["reward_high"])

    def restore(self, state: State) -> None:
        """The state may be that of a smaller table: a simulation's, or one with fewer arms."""
        self._allocate(max(self.learned["epochs"].shape[1], state["epochs"].shape[1]) - 2)
        hashes, rows = self.kernel_state.hashes, self.kernel_state.rows
        rehash = hashes.shape != state["names"].shape
        for name in self.learned.keys() - ({"names", "rows"} if rehash else set()):
            self.learned[name][tuple(map(slice, state[name].shape))] = state[name]
        for m, before in np.argwhere(state["rows"]) if rehash else ():
            slot = int(state["names"][m, before]) % hashes.shape[1]
            while rows[m, slot]:
                slot = (slot + 1) % hashes.shape[1]
            hashes[m, slot], rows[m, slot] = state["names"][m, before], state["rows"][m, before]

    def _copy_learned(self, old: Self, to: Array, source: Array) -> None:
        self.restore(old.learned)
