"""What one worker has learned from the log, and how far it has read.

Its `LogPosition` is saved with the agent, so that every event counts exactly once.
"""

from dataclasses import asdict, dataclass
from math import comb
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from fa_torch.bandits.agents.base import BanditAgent, BanditSpec
from fa_torch.bandits.agents.factory import agent_class, make_agent
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.bandits.live.checks import Context
from fa_torch.bandits.live.feedback import FeedbackPattern
from fa_torch.bandits.live.log import Event, LogHead
from fa_torch.bandits.live.store import EventLog
from fa_torch.bandits.live.vocabulary import Vocabulary
from fa_torch.bandits.outliers import ExtremeRewards
from fa_torch.config.bandit import LiveConfig
from fa_torch.config.online import ReplayConfig

_INPUTS = 128
_POLYNOMIAL_TERMS = 600
_SPARE_INPUTS = 32  # Beyond those of a run.
_SAMPLE_EVERY = 23  # Contexts, for the usual ranges. A prime, which traffic is unlikely to cycle with.
_TRAIN_AT_ONCE = ReplayConfig(start=1, size=1)


@dataclass(slots=True)
class LogPosition:
    seen: int = 0  # The number of the last reward that was learned.
    settled: int = 0  # Decisions up to this one have been learned, with their own reward or the default.
    defaulted: int = 0  # The last decision to have got its default reward.
    imported: int = 0  # How many rewards came from tables.
    run_rounds: int = 0  # The agent's clock before the first decision.
    run: str = ""  # A hash of the simulated agent that it started from.

    @property
    def progress(self) -> int:
        return self.seen + self.settled


def input_limit(config: LiveConfig) -> int:
    most, degree = _INPUTS, config.agent.degree
    while comb(most + degree, degree) > _POLYNOMIAL_TERMS:
        most -= 1
    return config.max_inputs or most


def check_size(config: LiveConfig, n_arms: int) -> None:
    """Refuse now an agent that would be past a limit once all of its inputs are taken."""
    inputs = [ContextInput("number", str(place)) for place in range(input_limit(config))]
    n_bytes = agent_class(config.agent).cost(config.agent, BanditSpec(inputs, n_arms)).n_bytes
    if n_bytes > 2**28:
        from fa_torch.devices import require_memory

        remedy = "Use fewer, or lower max_inputs or agent.hidden."
        require_memory(3 * n_bytes, f"A bandit with {n_arms:,} actions", remedy)


def warm_up(config: LiveConfig) -> None:
    """Compile or load the kernels now, on a throwaway model, so that no request waits for them."""
    agent = config.agent.model_copy(update={"replay": _TRAIN_AT_ONCE})
    model = LiveModel(config.model_copy(update={"agent": agent}), 2)
    model.agent.decide(model.vocabulary.encode({})[0], model.agent.all_arms)
    for settled in (0, 1):
        model.position.settled = settled
        model.learn_reward(1, 0, {"x": 1.0}, 1.0)


class LiveModel:
    def __init__(self, config: LiveConfig, n_arms: int, start: SavedAgent | None = None) -> None:
        self._config, self._default = config, config.default_reward
        inputs = start.inputs if start else []
        most = max(input_limit(config), len(inputs) + _SPARE_INPUTS if start else 0)
        self.vocabulary = Vocabulary(inputs, most, bounded=config.agent.name != "ucb")  # UCB scales no inputs.
        self.agent = self._new_agent(len(start.arms) if start else n_arms)
        self.position, self._feedback, self._extremes = LogPosition(), FeedbackPattern(), ExtremeRewards()
        if start:
            self.agent.restore(start.state)
            self.position = LogPosition(run_rounds=start.rounds, run=start.digest)
        self.add_arms(n_arms)

    def _new_agent(self, n_arms: int) -> BanditAgent:
        return make_agent([self._config.agent], [self._config.seed or 0], BanditSpec(self.vocabulary.inputs, n_arms))

    def add_arms(self, n_arms: int) -> None:
        if n_arms > self.agent.spec.n_arms:
            self.agent = self.agent.reshaped(self.vocabulary.inputs, n_arms)

    def _encode_new(self, number: int, context: Context, x: Vector | None) -> Vector:
        """The vector of a context that is about to be learned from, after any change of inputs that it causes."""
        vocabulary, defaulted, sampled = self.vocabulary, self.position.defaulted, number % _SAMPLE_EVERY == 0
        x, familiar = vocabulary.encode(context) if x is None else (x, True)
        if familiar and not sampled:
            return x
        before = vocabulary.inputs
        if dropped := vocabulary.observe_numbers(context, defaulted, sampled):
            self.agent = self.agent.without_number(vocabulary.inputs)
        if (dropped or not familiar) and vocabulary.admit(context, defaulted, first=not before):
            self.agent = self.agent.reshaped(vocabulary.inputs, self.agent.spec.n_arms)
            new_keys = context.keys() - {entry.key for entry in before if entry.is_number}
            vocabulary.observe_numbers({key: context[key] for key in new_keys}, defaulted, sampled)
        return x if vocabulary.inputs is before else vocabulary.encode(context)[0]

    def _observe_extreme(self, reward: float) -> None:
        extremes = self._extremes
        earlier_is_isolated = extremes.observe(reward)
        self._bound_rewards()
        if earlier_is_isolated:
            self.agent.reset_reward_scale(*extremes.mean_and_variance(max(self.position.seen, self.position.settled)))

    def _bound_rewards(self) -> None:
        """The default reward is never clipped, so that a correction takes out exactly what went in."""
        self.agent.bound_rewards(min(self._extremes.low, self._default), max(self._extremes.high, self._default))

    def _learn(self, number: int, arm: int, context: Context, reward: float, x: Vector | None = None) -> None:
        if x is None or number % _SAMPLE_EVERY == 0:
            x = self._encode_new(number, context, x)
        extremes = self._extremes
        if not extremes.inner_low <= reward <= extremes.inner_high:
            self._observe_extreme(reward)
        self.agent.learn(x, arm, reward, self.position.run_rounds + number)

    def _correct(self, number: int, arm: int, context: Context, reward: float) -> None:
        if not self._extremes.inner_low <= reward <= self._extremes.inner_high:
            self._observe_extreme(reward)
        x = self.vocabulary.encode_as_of(context, number)
        self.agent.correct(x, arm, self._default, reward, self.position.run_rounds + number)

    def learn_reward(self, number: int, arm: int, context: Context, reward: float, x: Vector | None = None) -> None:
        """x: the context's vector, if it is still known and held nothing new."""
        feedback = self._feedback
        if feedback.in_order and number > feedback.latest:
            feedback.latest = number
        else:
            feedback.observe(number, reward, reward == self._default)
        if number <= self.position.settled:
            self._correct(number, arm, context, reward)
        else:
            self._learn(number, arm, context, reward, x)

    def learn_event(self, event: Event) -> None:
        number, arm, context, reward, imported, replaces = event
        position = self.position
        if reward is None:
            self._learn(number, arm, context, self._default)
            position.settled = position.defaulted = number
        elif not imported:
            self.learn_reward(number, arm, context, reward)
        else:
            position.imported += 1
            self._feedback.latest = max(self._feedback.latest, number)
            if replaces:
                self._correct(replaces, arm, context, reward)
            else:
                self._learn(number, arm, context, reward)

    def last_overdue(self, head: LogHead) -> int:
        """The last decision that gets the default reward, if unanswered, before its window has ended."""
        if self._config.feedback != "auto":
            return head.decisions if self._config.feedback == "clicks" else 0
        return self._feedback.last_overdue(head.decisions, self.position.seen, self.position.imported)

    def read(self, log: EventLog, head: LogHead, expired: int) -> None:
        """Learn the new rewards, and the default reward of unanswered decisions up to the one numbered `expired`."""
        position = self.position
        if head.rewards != position.seen or expired > position.settled:
            for event in log.events(position.seen, head.rewards, position.settled, expired):
                self.learn_event(event)
            position.seen, position.settled = head.rewards, max(position.settled, expired)

    def snapshot(self) -> tuple[dict[str, Any], bytes]:
        header: dict[str, Any] = {"vocabulary": self.vocabulary.state(), "counts": asdict(self.position)}
        header |= {"feedback": asdict(self._feedback), "extremes": asdict(self._extremes)}
        header["arms"] = self.agent.spec.n_arms
        return header, save({name: np.require(array, requirements="C") for name, array in self.agent.state().items()})

    def restore(self, header: dict[str, Any], arrays: bytes) -> None:
        """Load a snapshot, but keep this worker's own random stream."""
        old = self.agent
        self.position = LogPosition(**header["counts"])
        self._feedback, self._extremes = FeedbackPattern(**header["feedback"]), ExtremeRewards(**header["extremes"])
        self.vocabulary.restore(header["vocabulary"])
        self.agent = self._new_agent(header["arms"])
        self.agent.restore(load(arrays))
        self.agent.streams[:] = old.streams
        self._bound_rewards()
        self.add_arms(old.spec.n_arms)
