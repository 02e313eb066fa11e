"""`Bandit`: the calls that a service makes."""

import os
from collections.abc import Iterable, Mapping
from time import monotonic, time
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from fa_torch import limits
from fa_torch.bandits.agents.exploration import MEAN, PROBABILITY
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.bandits.live import checks
from fa_torch.bandits.live.checks import Action, Context
from fa_torch.bandits.live.log import DECISION_ID, MemoryLog
from fa_torch.bandits.live.worker import LiveWorker, Offer, model_name, read_config
from fa_torch.config.text import plain
from fa_torch.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

GivenContext = Mapping[str, Any] | None
Actions = Iterable[Action] | None
PathLike = str | os.PathLike[str]
# A decision's number, arm and context, then its vector and the inputs which that is valid for.
_Pending = tuple[int, int, Context, Vector | None, list[ContextInput] | None]
_RECENT = 4096  # Decisions whose vectors are kept, so that a prompt reward needs no look-up.


class Decision(NamedTuple):
    id: str
    action: Action
    propensity: float  # The probability with which this action was drawn.


class Bandit:
    """A contextual bandit for a service. Threads may share one, and processes may share its store.

    actions: names or whole numbers. agent: the `agent` section of a config; linucb by default.
    store: a SQLite file. It remembers actions, agent, reward_window, default_reward, feedback and max_inputs
        for later openings that omit them.
    reward_window: seconds (600) after which a decision without a reward counts as default_reward (0).
        With math.inf, such decisions are never learned from or exported.
    feedback: "clicks" if the service leaves some outcomes unreported, so that silence counts at once, or "all" if it
        reports every one, so that silence waits for the window. "auto", the default, tells from the rewards' order.
    max_inputs: most numbers and categories that the model tells apart (128, and fewer for a polynomial).
    history: without a store, how many of the latest decisions can be rewarded and exported (100,000).
    seed: makes the draws repeatable. Each opening of a store still draws its own, as does a forked process.
    fsync: make each commit survive a power cut, and not only a killed process.
    """

    def __init__(
        self,
        actions: Actions = None,
        agent: Mapping[str, Any] | str | None = None,
        store: PathLike | None = None,
        *,
        reward_window: float | None = None,
        default_reward: float | None = None,
        feedback: Literal["auto", "clicks", "all"] | None = None,
        max_inputs: int | None = None,
        history: int | None = None,
        seed: int | None = None,
        fsync: bool = False,
        _start: SavedAgent | None = None,
    ) -> None:
        given = {"agent": agent, "reward_window": reward_window, "default_reward": default_reward}
        given |= {"feedback": feedback, "max_inputs": max_inputs, "history": history, "seed": seed, "fsync": fsync}
        keywords = plain({name: value for name, value in given.items() if value is not None})
        names = None if actions is None else checks.actions(actions)
        self._worker = LiveWorker(names, None if store is None else checks.path(store, "store"), keywords, _start)
        self._recent: dict[str, _Pending] = {}

    @classmethod
    def from_run(cls, run: PathLike, **keywords: Any) -> Self:
        """Start from the best agent of a simulated run. `agent` may change its alpha, gamma, epsilon and delta."""
        if "setting" in keywords:
            raise UserError("setting: a bandit run saves only its best setting's agent. Train that setting alone.")
        start = SavedAgent.read(checks.path(run, "run"))
        own = {name.removeprefix("agent."): v for name, v in start.agent.items() if (name, v) != ("agent.epsilon", 0)}
        changes = keywords.pop("agent", None) or {}
        agent = own | ({"name": changes} if isinstance(changes, str) else dict(changes))
        if model_name(read_config({"agent": agent})) != model_name(read_config({"agent": own})):
            raise UserError("agent: a run's agent can change only its alpha, gamma, epsilon and delta.")
        return cls(keywords.pop("actions", start.arms), agent, **keywords, _start=start)

    def act(self, context: GivenContext = None, actions: Actions = None) -> Decision:
        """Choose an action, from among `actions` if they are given. With a store, it is committed on return."""
        worker = self._worker
        with worker.lock:
            if worker.calls_left == 0 or monotonic() > worker.due_at:
                worker.catch_up(eager=worker.calls_left == 0)
            offer = worker.offer if actions is None and worker.active else self._offer(actions)
            model = worker.model
            checked, x, familiar = model.vocabulary.read(context)
            place, propensity = model.agent.decide(x, offer.arms)
            arm = offer.places[place]
            number = worker.log.add_decision(worker.tag, time(), arm, propensity, offer.bits, checked)
            worker.calls_left -= 1
            decision_id = f"{worker.tag}-{number}"
            if len(self._recent) >= _RECENT:
                self._recent.clear()
            self._recent[decision_id] = number, arm, checked, x, model.vocabulary.inputs if familiar else None
            return tuple.__new__(Decision, (decision_id, offer.names[place], propensity))

    def reward(self, decision_id: str, reward: float) -> None:
        """Report a decision's reward, once, at any time and from any worker. A store has it committed on return."""
        if type(reward) is not float or not abs(reward) <= limits.MAGNITUDE:
            reward = float(checks.number(reward, "The reward"))
        worker = self._worker
        with worker.lock:
            if monotonic() > worker.due_at:
                worker.catch_up()
            recent = self._recent.pop(decision_id, None) if isinstance(decision_id, str) else None
            if recent is None or recent[0] <= worker.log.dropped:
                recent = self._find(decision_id)
            number, arm, context, x, inputs = recent
            reward_number, model = worker.log.add_reward(decision_id, number, reward), worker.model
            if reward_number == model.position.seen + 1:  # Otherwise the next reading takes it, in order.
                model.learn_reward(number, arm, context, reward, x if inputs is model.vocabulary.inputs else None)
                model.position.seen = reward_number

    def _find(self, decision_id: Any) -> _Pending:
        worker, log = self._worker, self._worker.log
        parts = DECISION_ID.fullmatch(decision_id) if isinstance(decision_id, str) else None
        row = log.find(int(parts[2])) if parts else None
        if parts and row and row.tag == parts[1]:
            if row.arm >= len(worker.names):
                worker.catch_up()
            return row.number, row.arm, row.context, None, None
        hint = ""
        if isinstance(decision_id, Decision):
            hint = " Pass the decision's .id."
        elif parts and isinstance(log, MemoryLog) and int(parts[2]) <= log.dropped:
            hint = f" Without a store, only the latest {log.history:,} decisions are kept: raise history."
        raise UserError(f"The decision ID {repr(decision_id)[:80]} is unknown.{hint}")

    def _offer(self, actions: Actions) -> Offer:
        if not self._worker.active:
            raise UserError("Every action is retired. Add one with add_action.")
        return self._worker.offer if actions is None else self._worker.offer_of(actions)

    def _arm_scores(self, context: GivenContext, actions: Actions, row: int) -> dict[Action, float]:
        worker = self._worker
        with worker.lock:
            worker.catch_up(eager=True)
            offer, agent = self._offer(actions), worker.model.agent
            agent.decide(worker.model.vocabulary.read(context)[1], offer.arms)
            values = agent.arm_scores[0, row, offer.arms if row == MEAN else slice(len(offer.arms))]
            return dict(zip(offer.names, values.tolist(), strict=True))

    def probabilities(self, context: GivenContext = None, actions: Actions = None) -> dict[Action, float]:
        """What `act` would draw from now. Nothing is logged."""
        return self._arm_scores(context, actions, PROBABILITY)

    def estimates(self, context: GivenContext = None, actions: Actions = None) -> dict[Action, float]:
        """The reward that the model expects of each action. Nothing is logged."""
        return self._arm_scores(context, actions, MEAN)

    @property
    def actions(self) -> list[Action]:
        """Those on offer."""
        with self._worker.lock:
            self._worker.catch_up()
            return list(self._worker.offer.names)

    def add_action(self, action: Action) -> None:
        """Put a new or retired action on offer, for every worker."""
        worker, name = self._worker, checks.action(action)
        with worker.lock:
            with worker.log.transaction():
                worker.register_arms([name], "added")
                worker.log.set_arm(name, "added")
            worker.catch_up()

    def retire_action(self, action: Action) -> None:
        """Stop offering an action, for every worker. Its past decisions can still be rewarded."""
        worker, name = self._worker, checks.action(action)
        with worker.lock:
            worker.catch_up()
            if str(name) not in worker.places:
                worker.offer_of([name])
            if list(worker.active) == [str(name)]:
                raise UserError(f"{name!r} is the last action on offer. Add another before retiring it.")
            worker.log.set_arm(worker.names[worker.places[str(name)]], "retired")
            worker.catch_up()

    def learn_from(self, table: "PathLike | pd.DataFrame", **options: Any) -> int:
        """Learn from logged rounds, and return how many were new. A known table or decision_id adds none.

        options: the keys of an offpolicy config's `data`, such as action="item", reward="click".
        """
        from fa_torch.bandits.live.tables import import_table

        return import_table(self._worker, table, options)

    def export(self, path: PathLike | None = None) -> "pd.DataFrame":
        """The log as a table that `task: offpolicy` reads. With a path, also write it as CSV or Parquet."""
        from fa_torch.bandits.live.tables import export_table

        return export_table(self._worker, None if path is None else checks.path(path, "path"))

    def close(self) -> None:
        """Save a snapshot and release the store. Nothing is lost without it, and a later call opens it again."""
        with self._worker.lock:
            self._worker.save(1)
            self._worker.log.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
