from array import array

import pytest

from fa_torch.bandits.agents.base import BanditSpec
from fa_torch.bandits.agents.exploration import MEAN, WIDTH
from fa_torch.bandits.agents.factory import make_agent
from fa_torch.bandits.inputs import ContextInput
from fa_torch.config.bandit import BanditAgentConfig

INPUTS = [ContextInput("raw", "newspaper"), ContextInput("raw", "topic")]


def test_the_bonus_is_the_lectures():
    agent = make_agent([BanditAgentConfig(name="ucb", alpha=1, delta=0.05)], [0], BanditSpec(INPUTS, 3, 1000, 4))
    here, elsewhere = array("d", [1, 0]), array("d", [0, 1])
    for clock, (x, arm, reward) in enumerate([(here, 0, 1), (here, 0, 0), (here, 1, 1), (elsewhere, 2, 1)], 1):
        agent.learn(x, arm, float(reward), clock)
    assert agent.decide(here, agent.all_arms) == (2, 1.0)  # Untried in this context.
    assert agent.arm_scores[0, MEAN, :2].tolist() == [0.5, 1.0]
    # ln(2 x 1000 x 3 x 4 / 0.05) = ln 480000 = 13.08154, over 2N = 4 and 2.
    assert agent.arm_scores[0, WIDTH].tolist() == pytest.approx([1.808421, 2.557493, float("inf")], abs=1e-6)


def test_contexts_beyond_the_table_share_one_row():
    agent = make_agent([BanditAgentConfig(name="ucb")], [0], BanditSpec(INPUTS, 1, 1000, 2))
    for value in range(1, 6):
        agent.learn(array("d", [value, 0]), 0, float(value), value)
    means = []
    for value in (1, 2, 3, 99):
        agent.decide(array("d", [value, 0]), agent.all_arms)
        means.append(agent.arm_scores[0, MEAN, 0])
    assert means == [1, 2, 4, 4]
