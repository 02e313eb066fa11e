from array import array

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fa_torch.bandits.agents.base import BanditSpec
from fa_torch.bandits.agents.exploration import MEAN, WIDTH
from fa_torch.bandits.agents.factory import make_agent
from fa_torch.bandits.agents.scaling import CENTRE, VARIANCE
from fa_torch.bandits.inputs import ContextInput
from fa_torch.config.bandit import BanditAgentConfig


def agent_of(kind, n_inputs, n_arms=3, **keys):
    inputs = [ContextInput(kind, f"x{j}") for j in range(n_inputs)]
    return make_agent([BanditAgentConfig(**keys)], [0], BanditSpec(inputs, n_arms, rounds=10**7))


def beliefs(agent, x):
    agent.decide(array("d", x), agent.all_arms)
    return agent.arm_scores[0, [MEAN, WIDTH]].copy()


def ridge_afresh(z, arms, rewards, query, l2, weights=None):
    """Each arm's mean and width from the normal equations, with the mean of all rewards as the prior."""
    weights = np.ones(len(z)) if weights is None else weights
    z, query = np.column_stack([np.ones(len(z)), z]), np.r_[1, query]
    average = np.average(rewards, weights=weights)
    spread = np.sqrt(np.average((rewards - average) ** 2, weights=weights))
    found = []
    for own in (arms == arm for arm in range(arms.max() + 1)):
        matrix = (z[own].T * weights[own]) @ z[own] + l2 * np.eye(len(query))
        solved = np.linalg.solve(matrix, query)
        found.append(
            (average + solved @ (z[own].T * weights[own]) @ (rewards[own] - average), spread * np.sqrt(solved @ query))
        )
    return np.array(found).T


def play(agent, x, rng):
    paid = (x - x.mean(axis=0)) / x.std(axis=0) @ rng.normal(size=(x.shape[1], 3)) + rng.normal(size=(len(x), 1))
    arms = agent.play(0, x[None], paid[None], 1)[0]
    return arms, paid[np.arange(len(x)), arms]


@pytest.mark.parametrize("count", [37, 1_000_003])
def test_linucb_equals_ridge_regression_solved_afresh(count):
    rng = np.random.default_rng(0)
    x, agent = rng.normal(size=(count, 5)), agent_of("raw", 5, l2=2.5)
    arms, rewards = play(agent, x, rng)
    assert_allclose(beliefs(agent, x[0] + 1), ridge_afresh(x, arms, rewards, x[0] + 1, 2.5), rtol=1e-9)


@pytest.mark.parametrize("count", [700, 1_000_003])
def test_with_scaling_it_is_ridge_on_contexts_standardised_by_earlier_ones(count):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(count, 4)) * [1e-6, 1, 50, 1e5] + [0, 3, 1.7e9, -1e6]
    agent = agent_of("number", 4)
    arms, rewards = play(agent, x, rng)
    used = (
        np.abs(np.cumsum(x[:, 1]) / np.arange(1, count + 1) - x[0, 1] - agent.learned["moments"][0, CENTRE, 2]).argmin()
        + 1
    )
    assert used >= max(count / 2, count - 10_000)
    z = (x - x[:used].mean(axis=0)) / x[:used].std(axis=0)
    assert_allclose(agent.learned["moments"][0, VARIANCE, 1:], x[:used].var(axis=0), rtol=1e-7)
    assert_allclose(beliefs(agent, x[5]), ridge_afresh(z, arms, rewards, z[5], 1.0), rtol=1e-5)


def test_a_jump_in_scale_keeps_what_was_learned():
    rng = np.random.default_rng(2)
    x, agent = rng.normal(size=(900, 2)), agent_of("number", 2)
    x[600:, 0] *= 1000
    arms, rewards = play(agent, x, rng)
    centre, variance = agent.learned["moments"][0, [CENTRE, VARIANCE], 1:]
    assert variance[0] > 1e4
    z = (x - x[0] - centre) / np.sqrt(variance)
    assert_allclose(beliefs(agent, x[7]), ridge_afresh(z, arms, rewards, z[7], 1.0), rtol=1e-8)


def test_polynomial_and_sparse_terms_match_ridge_on_explicit_columns():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(300, 6)) * (rng.random((300, 6)) < 0.3)
    agent = agent_of("raw", 6, degree=2)
    arms, rewards = play(agent, x, rng)
    z = np.column_stack([x, *(x[:, i] * x[:, j] for i in range(6) for j in range(i, 6))])
    for row in range(5):
        assert_allclose(beliefs(agent, x[row]), ridge_afresh(z, arms, rewards, z[row], 1.0), rtol=1e-9)


def test_forgetting_weighs_each_round_by_its_age_in_any_order_and_after_corrections():
    rng = np.random.default_rng(4)
    x, arms, rewards = rng.normal(size=(400, 2)), rng.integers(3, size=400), rng.normal(size=400)
    agent = agent_of("raw", 2, forgetting=0.99, l2=1e-6)
    for t in rng.permutation(400).tolist():
        agent.learn(array("d", x[t]), int(arms[t]), 0.0 if t % 3 == 0 else rewards[t], t + 1)
    for t in range(0, 400, 3):
        agent.correct(array("d", x[t]), int(arms[t]), 0.0, rewards[t], t + 1)
    expected = ridge_afresh(x, arms, rewards, x[0], 1e-6, 0.99 ** np.arange(399, -1, -1))
    assert_allclose(beliefs(agent, x[0])[0], expected[0], rtol=1e-5)


def test_a_new_input_and_a_new_arm_count_as_zero_in_earlier_rounds():
    rng = np.random.default_rng(5)
    x, agent = rng.normal(size=(50, 3)), agent_of("raw", 3)
    arms, rewards = play(agent, x, rng)
    first, _, third = agent.spec.inputs
    changed = agent.reshaped([third, ContextInput("level", "site", "nyt"), first], 4)
    changed.learn(array("d", [0.5, 1, 2]), 3, 7.0, 51)
    z = np.vstack([np.column_stack([x[:, 2], np.zeros(50), x[:, 0]]), [0.5, 1, 2]])
    assert_allclose(beliefs(changed, z[-1]), ridge_afresh(z, np.r_[arms, 3], np.r_[rewards, 7], z[-1], 1.0), rtol=1e-9)
