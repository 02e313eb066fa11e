"""UCB for a finite set of contexts: a count and a summed reward for each context and arm.

model: the tuple that `TabularAgent` lays out. A context finds its row through a hash of its values.
"""

from collections.abc import Sequence
from math import nan
from typing import Any, Final

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array, State
from fa_torch.bandits.agents.base import BanditAgent, BanditSpec
from fa_torch.bandits.agents.calls import brief
from fa_torch.bandits.agents.exploration import (
    FORGETTING,
    MEAN,
    OWN,
    PROBABILITY,
    REWARD_HIGH,
    REWARD_LOW,
    WIDTH,
    choose,
    clip_reward,
)
from fa_torch.bandits.inputs import Vector
from fa_torch.compiled.jit import bare_kernel, inlined
from fa_torch.compiled.streams import bits_at
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.errors import UserError

# The entries of a member's tally.
_CLOCK: Final = 0
_MET: Final = 1  # Distinct contexts.
_LOW: Final = 2
_HIGH: Final = 3
_LIVE_CONTEXTS = 4096


@inlined
def bonus(count: float, rounds: float, n_arms: int, n_contexts: float, delta: float) -> float:
    """Hoeffding's width for rewards in [0, 1], with a union bound over rounds, arms and contexts."""
    return float(np.sqrt(np.log(2 * rounds * n_arms * n_contexts / delta) / (2 * count)))


@inlined
def _kept(forgetting: float, rounds: float) -> float:
    return float(forgetting**rounds) if forgetting < 1 else 1.0


@inlined
def _row(model: Any, m: int, x: Array, adopt: bool) -> int:
    """Row 0 stays empty and stands for a new context. Row 1 is shared by all that arrive once the rest are taken."""
    salts, _, _, tally, names, rows, _, counts, _, _, _ = model
    name = np.uint64(1)
    for j in range(len(salts)):
        if x[j] != 0 and not np.isnan(x[j]):  # So an input that is added later leaves the name as it was.
            name += bits_at(salts[j], np.float64(x[j]).view(np.int64))  # type: ignore[arg-type]
    slot = np.int64(name % np.uint64(names.shape[1]))
    while rows[m, slot] > 0 and names[m, slot] != name:
        slot = (slot + 1) % names.shape[1]
    if rows[m, slot] == 0:
        if tally[m, _MET] + 2 == counts.shape[1]:
            return 1
        if adopt:
            tally[m, _MET] += 1
            names[m, slot], rows[m, slot] = name, tally[m, _MET] + 1
    return int(rows[m, slot])


@inlined
def _decide(model: Any, m: int, x: Array, offered: Array) -> int:
    _, sizes, hyper, tally, _, _, epochs, counts, sums, arm_scores, streams = model
    row = _row(model, m, x, False)
    rounds, n_contexts = max(sizes[0], tally[m, _CLOCK] + (sizes[0] == 0)), max(sizes[1], tally[m, _MET], 1)
    span = tally[m, _HIGH] - tally[m, _LOW] if tally[m, _HIGH] > tally[m, _LOW] else 1.0
    kept = _kept(hyper[m, FORGETTING], tally[m, _CLOCK] - epochs[m, row])
    width = span * bonus(kept, rounds, counts.shape[2], n_contexts, hyper[m, OWN])  # For a count of 1.
    for arm in offered:
        count = counts[m, row, arm]
        arm_scores[m, MEAN, arm] = sums[m, row, arm] / count if count > 0 else 0.0
        arm_scores[m, WIDTH, arm] = width / np.sqrt(count)
    return choose(0, hyper[m], 0.0, arm_scores[m], offered, streams, m)


@inlined
def _learn(model: Any, m: int, x: Array, arm: int, reward: float, replaced: float, clock: int) -> None:
    """Add a round, or if `replaced` is not NaN, exchange that reward of an earlier round for this one."""
    _, _, hyper, tally, _, _, epochs, counts, sums, _, _ = model
    fresh = np.isnan(replaced)
    row = _row(model, m, x, fresh)
    clipped = clip_reward(hyper[m], reward)
    if tally[m, _CLOCK] == 0:
        tally[m, _LOW] = tally[m, _HIGH] = clipped
    tally[m, _LOW], tally[m, _HIGH] = min(tally[m, _LOW], clipped), max(tally[m, _HIGH], clipped)
    tally[m, _CLOCK] = max(tally[m, _CLOCK], clock)
    if hyper[m, FORGETTING] < 1 and clock > epochs[m, row]:
        kept = hyper[m, FORGETTING] ** (clock - epochs[m, row])
        epochs[m, row] = clock
        for other in range(counts.shape[2]):
            counts[m, row, other] *= kept
            sums[m, row, other] *= kept
    weight = _kept(hyper[m, FORGETTING], epochs[m, row] - clock)
    if fresh:
        counts[m, row, arm] += weight
        sums[m, row, arm] += weight * reward
    elif counts[m, row, arm] > 0:
        sums[m, row, arm] += weight * (reward - replaced)


@brief
def _decide_one(model: Any, m: int, x: Array, offered: Array) -> tuple[int, float]:
    place = _decide(model, m, x, offered)
    return place, model[-2][m, PROBABILITY, place]


@brief
def _learn_one(model: Any, m: int, x: Array, arm: int, reward: float, replaced: float, clock: int) -> None:
    _learn(model, m, x, arm, reward, replaced, clock)


@bare_kernel
def _play(model: Any, first: int, x: Array, rewards: Array, clock: int, every: Array, arms: Array) -> None:
    for i in range(len(x)):
        for t in range(x.shape[1]):
            arm = arms[i, t] = _decide(model, first + i, x[i, t], every)
            _learn(model, first + i, x[i, t], arm, rewards[i, t, arm], np.nan, clock + t)


class TabularAgent(BanditAgent):
    def __init__(self, configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> None:
        super().__init__(configs, seeds, spec)
        self._allocate(spec.n_contexts or _LIVE_CONTEXTS)

    def _allocate(self, n_contexts: int) -> None:
        count, spec = len(self.seeds), self.spec
        self.learned = {
            "tally": np.zeros((count, 16)),
            "names": np.zeros((count, 2 * n_contexts + 1), dtype=np.uint64),
            "rows": np.zeros((count, 2 * n_contexts + 1), dtype=np.int64),
            "epochs": np.zeros((count, n_contexts + 2)),  # The clock of a round with weight 1.
            "counts": np.zeros((count, n_contexts + 2, spec.n_arms)),
            "sums": np.zeros((count, n_contexts + 2, spec.n_arms)),
        }
        salts = np.array([xxhash.xxh64_intdigest(ascii(tuple(entry)).encode()) for entry in spec.inputs], np.uint64)
        sizes = np.array([spec.rounds, spec.n_contexts], dtype=np.float64)
        self._model = (salts, sizes, self.hyper, *self.learned.values(), self.arm_scores, self.streams)

    @classmethod
    def cost(cls, config: BanditAgentConfig, spec: BanditSpec) -> tuple[float, float]:
        if spec.n_contexts > limits.CONTEXTS:
            raise UserError(
                f"agent.name: ucb would face {spec.n_contexts:,} distinct contexts; the limit is "
                f"{limits.CONTEXTS:,}. Use linucb or neural, which share what they learn between contexts."
            )
        n_bytes = (spec.n_contexts or _LIVE_CONTEXTS) * (40.0 + 16 * spec.n_arms)
        return n_bytes, 1e-7 + 2e-8 * spec.n_arms + 5e-9 * len(spec.inputs)

    def play(self, first: int, x: Array, rewards: Array, clock: int) -> Array:
        arms = np.empty(x.shape[:2], dtype=np.int64)
        _play(self._model, first, x, rewards, clock, self.all_arms, arms)
        return arms

    def decide(self, x: Vector, offered: Array) -> tuple[int, float]:
        return _decide_one(self._model, 0, x, offered)

    def learn(self, x: Vector, arm: int, reward: float, clock: int) -> None:
        _learn_one(self._model, 0, x, arm, reward, nan, clock)

    def correct(self, x: Vector, arm: int, old: float, new: float, clock: int) -> None:
        _learn_one(self._model, 0, x, arm, new, old, clock)

    def reset_reward_scale(self, mean: float, variance: float) -> None:
        tally = self.learned["tally"][0]
        tally[[_LOW, _HIGH]] = tally[[_LOW, _HIGH]].clip(*self.hyper[0, [REWARD_LOW, REWARD_HIGH]])

    def restore(self, state: State) -> None:
        """The state may be that of a smaller table: a simulation's, or one with fewer arms."""
        self._allocate(max(self.learned["epochs"].shape[1], state["epochs"].shape[1]) - 2)
        names, rows = self.learned["names"], self.learned["rows"]
        for name in self.learned.keys() - ({"names", "rows"} if names.shape != state["names"].shape else set()):
            self.learned[name][tuple(map(slice, state[name].shape))] = state[name]
        for m, before in np.argwhere(state["rows"]) if names.shape != state["names"].shape else ():
            slot = int(state["names"][m, before]) % names.shape[1]
            while rows[m, slot]:
                slot = (slot + 1) % names.shape[1]
            names[m, slot], rows[m, slot] = state["names"][m, before], state["rows"][m, before]

    def _inherit(self, old: BanditAgent, to: Array, source: Array) -> None:
        self.restore(old.learned)
