"""What one worker has learned from the log, and how far it has read.

Two counts say exactly what it holds: every reward up to `seen`, and the default reward of every decision
up to `settled` that had no reward by then. They are saved with the agent, so no event counts twice or never.
"""

from dataclasses import asdict, dataclass
from math import comb, inf
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from fa_torch.bandits.agent import Agent, Problem, kind_of, make_agent
from fa_torch.bandits.inputs import Input, Vector
from fa_torch.bandits.live.checks import Context
from fa_torch.bandits.live.log import Head, Log
from fa_torch.bandits.live.vocabulary import Vocabulary
from fa_torch.bandits.saved import SavedAgent
from fa_torch.config.bandit import LiveConfig
from fa_torch.config.online import ReplayConfig

_INPUTS = 128
_POLYNOMIAL_TERMS = 600
_SPARE_INPUTS = 32  # Beyond those of a run.
_AT_ONCE = ReplayConfig(start=1, size=1)


@dataclass(slots=True)
class Counts:
    seen: int = 0
    settled: int = 0
    defaulted: int = 0  # The last decision to have got its default reward.
    imported: int = 0
    # Of the rewards that the service reported: the lowest, the highest, and whether any was the default.
    low: float = inf
    high: float = -inf
    reports_default: bool = False
    run_rounds: int = 0  # The agent's clock before the first decision.
    run: str = ""  # A hash of the simulated agent that it started from.

    @property
    def progress(self) -> int:
        return self.seen + self.settled


def most_inputs(config: LiveConfig) -> int:
    most, degree = _INPUTS, config.agent.degree
    while comb(most + degree, degree) > _POLYNOMIAL_TERMS:
        most -= 1
    return config.max_inputs or most


def check_size(config: LiveConfig, n_arms: int) -> None:
    """Refuse now an agent that would be past a limit once all of its inputs are taken."""
    inputs = [Input("number", str(place)) for place in range(most_inputs(config))]
    n_bytes, _ = kind_of(config.agent).cost(config.agent, Problem(inputs, n_arms))
    if n_bytes > 2**28:
        from fa_torch.devices import require_memory

        require_memory(
            3 * n_bytes, f"A bandit with {n_arms:,} actions", "Use fewer, or lower max_inputs or agent.hidden."
        )


def warm_up(config: LiveConfig) -> None:
    """Compile or load the kernels now, on a model of no consequence, so that no request waits for them."""
    model = Model(config.model_copy(update={"agent": config.agent.model_copy(update={"replay": _AT_ONCE})}), 2)
    model.agent.decide(model.vocabulary.encode({})[0], model.agent.every_arm)
    for settled in (0, 1):
        model.counts.settled = settled
        model.take_reward(1, 0, {"x": 1.0}, 1.0)


class Model:
    def __init__(self, config: LiveConfig, n_arms: int, start: SavedAgent | None = None) -> None:
        self._config, self._default = config, config.default_reward
        inputs = start.inputs if start else []
        self.vocabulary = Vocabulary(inputs, max(most_inputs(config), len(inputs) + _SPARE_INPUTS if start else 0))
        self.agent = self._new_agent(len(start.arms) if start else n_arms)
        self.counts = Counts()
        if start:
            self.agent.restore(start.state)
            self.counts = Counts(run_rounds=start.rounds, run=start.digest)
        self.widen(n_arms)

    def _new_agent(self, n_arms: int) -> Agent:
        return make_agent([self._config.agent], [self._config.seed or 0], Problem(self.vocabulary.inputs, n_arms))

    def widen(self, n_arms: int) -> None:
        if n_arms > self.agent.problem.n_arms:
            self.agent = self.agent.reshaped(self.vocabulary.inputs, n_arms)

    def _learn(self, number: int, arm: int, context: Context, reward: float) -> None:
        x, familiar = self.vocabulary.encode(context)
        if not familiar and self.vocabulary.meet(context, self.counts.defaulted):
            self.agent = self.agent.reshaped(self.vocabulary.inputs, self.agent.problem.n_arms)
            x = self.vocabulary.encode(context)[0]
        self.agent.learn(x, arm, reward, self.counts.run_rounds + number)

    def take_reward(self, number: int, arm: int, context: Context, reward: float, x: Vector = None) -> None:
        """x: the context's vector, if it is still known and held nothing new."""
        counts = self.counts
        if not counts.low <= reward <= counts.high:
            counts.low, counts.high = min(counts.low, reward), max(counts.high, reward)
        if reward == self._default:
            counts.reports_default = True
        if number <= counts.settled:
            x = self.vocabulary.as_of(context, number)
            self.agent.correct(x, arm, self._default, reward, counts.run_rounds + number)
        elif x is None:
            self._learn(number, arm, context, reward)
        else:
            self.agent.learn(x, arm, reward, counts.run_rounds + number)

    def take_imported(self, number: int, arm: int, context: Context, reward: float) -> None:
        self.counts.imported += 1
        self._learn(number, arm, context, reward)

    def hears_only_clicks(self, head: Head) -> bool:
        """Whether silence seems to be the service's way to report the default reward.

        Waiting out the window would then leave the agent with the clicks of recent rounds and none of their misses.
        """
        counts = self.counts
        answered, unanswered = counts.seen - counts.imported, head.decisions - counts.seen
        return answered > 0 and not counts.reports_default and (counts.low == counts.high or unanswered > answered)

    def read(self, log: Log, head: Head, expiry: float | None) -> None:
        """Learn the new rewards, and the default reward of unanswered decisions made by the time `expiry`."""
        counts = self.counts
        expired = counts.settled if expiry is None else log.last_before(expiry, counts.settled, head.decisions)
        if head.rewards == counts.seen and expired == counts.settled:
            return
        for number, arm, context, reward, imported in log.events(counts.seen, head.rewards, counts.settled, expired):
            if reward is None:
                self._learn(number, arm, context, self._default)
                counts.settled = counts.defaulted = number
            elif imported:
                self.take_imported(number, arm, context, reward)
            else:
                self.take_reward(number, arm, context, reward)
        counts.seen, counts.settled = head.rewards, max(counts.settled, expired)

    def snapshot(self) -> tuple[dict[str, Any], bytes]:
        header = {
            "counts": asdict(self.counts),
            "vocabulary": self.vocabulary.state(),
            "arms": self.agent.problem.n_arms,
        }
        return header, save({name: np.require(array, requirements="C") for name, array in self.agent.state().items()})

    def restore(self, header: dict[str, Any], arrays: bytes) -> None:
        """Take on a snapshot, but keep this worker's own random stream."""
        old = self.agent
        self.counts = Counts(**header["counts"])
        self.vocabulary.restore(header["vocabulary"])
        self.agent = self._new_agent(header["arms"])
        self.agent.restore(load(arrays))
        self.agent.streams[:] = old.streams
        self.widen(old.problem.n_arms)
