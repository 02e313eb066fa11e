"""The probability that the target policy gives to each arm, on each logged row."""

from dataclasses import dataclass, replace

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents.base import BanditSpec
from fa_torch.bandits.agents.exploration import MEAN
from fa_torch.bandits.agents.factory import make_agent
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.live.vocabulary import Vocabulary
from fa_torch.bandits.logs.cells import key_of, read_contexts
from fa_torch.bandits.logs.reader import LoggedRounds, place_names, read_actions
from fa_torch.config.bandit import BanditAgentConfig
from fa_torch.config.keys import validate
from fa_torch.config.offpolicy import PolicyConfig
from fa_torch.devices import require_memory
from fa_torch.errors import UserError


@dataclass(frozen=True)
class TargetPolicy:
    """π(a|row) = (1 - ε) table[entry[row], a] + ε uniform[offer[row], a]. Rows that are alike share one."""

    arms: list[str]  # The log's, and then any that only the policy takes.
    table: Array
    entry: Array
    epsilon: float
    offers: Array  # (sets, A) bool
    offer: Array

    def probabilities(self, arms: Array | int) -> Array:
        """(N,) of one arm, or of each row's own."""
        uniform = self.offers[self.offer, arms] / self.offers.sum(axis=1)[self.offer]
        found: Array = (1 - self.epsilon) * self.table[self.entry, arms] + self.epsilon * uniform
        return found


def _offers(logged: LoggedRounds, n_arms: int) -> Array:
    offers = np.ones((1, len(logged.arms)), dtype=bool) if logged.offers is None else logged.offers
    return np.pad(offers, ((0, 0), (0, n_arms - offers.shape[1])))


def _agent_estimates(saved: SavedAgent, logged: LoggedRounds) -> Array:
    """(N, the run's arms) expected rewards."""
    columns = {key_of(name): name for name in logged.table.names}
    wanted = list(dict.fromkeys(entry.key for entry in saved.inputs))
    if lacking := [key for key in wanted if key not in columns]:
        named = ", ".join(lacking[:8])
        raise UserError(f"policy.path: the run's agent needs {named}, which {logged.table.source} lacks.")
    contexts = read_contexts(logged.table, [columns[key] for key in wanted], saved.inputs)
    for entry in saved.inputs:
        if entry.is_number and columns[entry.key] not in contexts.number_names:
            raise UserError(f"policy.path: the run's agent needs numbers in {entry.key}, and the log has text there.")
    config = validate(BanditAgentConfig, {name.removeprefix("agent."): value for name, value in saved.agent.items()})
    # With rounds set, a Thompson agent draws once. Only its estimates are used.
    agent = make_agent([config], [0], BanditSpec(saved.inputs, len(saved.arms), saved.rounds))
    agent.restore(saved.state)
    vocabulary, estimates = Vocabulary(saved.inputs, len(saved.inputs)), np.empty((len(contexts), len(saved.arms)))
    for row, context in zip(estimates, replace(logged, columns=contexts).contexts(), strict=True):
        agent.decide(vocabulary.encode(context)[0], agent.all_arms)
        row[:] = agent.arm_scores[0, MEAN]
    return estimates


def make_policy(config: PolicyConfig, logged: LoggedRounds, saved: SavedAgent | None) -> TargetPolicy:
    arms, count = list(logged.arms), len(logged.actions)
    entry, epsilon = np.zeros(count, dtype=np.int64), config.epsilon
    if saved:
        own = place_names(saved.arms, arms)
        require_memory(32 * count * len(arms), "The run's policy", "Evaluate it on fewer rows.")
        estimates = _agent_estimates(saved, logged)
        if logged.offers is not None:  # Where none of its arms is on offer, it takes one all the same.
            offered = _offers(logged, len(arms))[:, own][logged.offer]
            estimates[~offered & offered.any(axis=1, keepdims=True)] = -np.inf
        table, entry = np.zeros((count, len(arms))), np.arange(count)
        table[:, own] = estimates == estimates.max(axis=1, keepdims=True)
    elif config.column is not None:
        taken, entry = np.unique(read_actions(logged.table, config.column, "policy.column", arms), return_inverse=True)
        table = (taken[:, None] == np.arange(len(arms))).astype(np.float64)
    elif names := config.actions or ([config.action] if config.action else []):
        own = place_names(names, arms)
        table = np.isin(np.arange(len(arms)), own)[None].astype(np.float64)
    else:
        table, epsilon = np.ones((1, len(arms))), 1.0
    table /= table.sum(axis=1, keepdims=True)
    return TargetPolicy(arms, table, entry, epsilon, _offers(logged, len(arms)), logged.offer)
