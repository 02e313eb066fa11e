"""What holds for every agent."""

from array import array

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fa_torch.bandits.agents.base import BanditSpec
from fa_torch.bandits.agents.exploration import MEAN, PROBABILITY
from fa_torch.bandits.agents.factory import make_agent
from fa_torch.bandits.environments import make_environment
from fa_torch.bandits.inputs import ContextInput
from fa_torch.config.bandit import BanditEnvConfig
from fa_torch.config.study import read_study
from fa_torch.devices import choose_device

NEURAL = [{"name": "neural", "explore": rule, "hidden": [16]} for rule in ("squarecb", "epsilon", "ucb", "ts")]
LEARNERS = [{"name": name} for name in ("linucb", "lints", "greedy", "ucb")] + NEURAL
INPUTS = [ContextInput("number", "a"), ContextInput("number", "b")]


def agent_of(keys, seeds=(0,), n_arms=4, **spec):
    config = read_study({"task": "bandit", "agent": keys}).config.agent
    return make_agent([config] * len(seeds), list(seeds), BanditSpec(INPUTS, n_arms, 2000, 4, **spec))


def ads(count, seeds=(0,)):
    return make_environment(BanditEnvConfig()).rounds(list(seeds), 0, count)


@pytest.mark.parametrize("keys", LEARNERS, ids=str)
def test_units_of_rewards_and_contexts_do_not_change_the_choices(keys):
    x, _, rewards = ads(200)
    rewards = rewards + np.random.default_rng(0).normal(size=rewards.shape)
    plain = agent_of(keys, precision="float64").play(0, x, rewards, 1)
    other = agent_of(keys, precision="float64").play(0, x * [2.0**30, 2.0**-20] + 4096, rewards * 2.0**20 - 2.0**30, 1)
    assert_array_equal(plain, other)


@pytest.mark.parametrize("keys", [*LEARNERS, {"name": "uniform"}], ids=str)
def test_ties_are_broken_at_random(keys):
    seeds = range(400)
    x, _, rewards = ads(1, seeds)
    counts = np.bincount(agent_of(keys, seeds).play(0, x, rewards, 1)[:, 0], minlength=4)
    assert np.abs(counts - 100).max() < 35  # Four standard deviations.


@pytest.mark.parametrize("keys", LEARNERS, ids=str)
def test_the_live_calls_do_what_the_simulation_does(keys):
    x, _, rewards = ads(150)
    simulated, live, arms = agent_of(keys), agent_of(keys), []
    for t, context in enumerate(x[0]):
        arms.append(live.decide(array("d", context), live.all_arms)[0])
        live.learn(array("d", context), arms[-1], rewards[0, t, arms[-1]], t + 1)
    assert arms == simulated.play(0, x, rewards, 1)[0].tolist()


def test_inverse_gap_weighting_follows_its_formula():
    x, _, rewards = ads(300)
    agent = agent_of({"name": "neural", "alpha": 0, "gamma": 0.5})
    arms = agent.play(0, x, rewards, 1)[0]
    agent.decide(array("d", [0, 1]), np.array([3, 0, 1]))
    means = agent.arm_scores[0, MEAN, [3, 0, 1]]
    gamma = 0.5 * np.sqrt(3 * 300) / rewards[0, np.arange(300), arms].std()
    expected = 1 / (3 + gamma * (means.max() - means))
    expected[means.argmax()] += 1 - expected.sum()
    assert_allclose(agent.arm_scores[0, PROBABILITY, :3], expected)


def estimates(agent, x):
    agent.decide(array("d", x), agent.all_arms)
    return agent.arm_scores[0, MEAN].copy()


def test_a_network_computes_the_same_after_a_change_of_scale_or_shape():
    x, _, rewards = ads(300)
    agent = agent_of({"name": "neural", "replay": {"every": 100}}, precision="float64")
    agent.play(0, x, rewards, 1)
    before, scale = estimates(agent, [1, 0]), agent.learned["affine"].copy()
    agent.learn(array("d", [5000, 0]), 0, 1.0, 301)  # No update is due.
    assert agent.learned["affine"][0, 1, 0] < scale[0, 1, 0] / 100
    assert_allclose(estimates(agent, [1, 0]), before, rtol=1e-10)
    wider = agent.reshaped([INPUTS[1], ContextInput("level", "site", "nyt"), INPUTS[0]], 6)
    assert_allclose(estimates(wider, [0, 0, 1])[:4], before, rtol=1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("keys", NEURAL, ids=str)
def test_the_stacked_engine_learns_what_the_compiled_one_does(keys, device):
    x, _, rewards = ads(60, (0, 1, 2))
    compiled = agent_of(keys, (0, 1, 2), precision="float64")
    graph = agent_of(keys, (0, 1, 2), precision="float64", device=choose_device(device), engine="stacked")
    assert_array_equal(graph.play(0, x, rewards, 1), compiled.play(0, x, rewards, 1))
    assert_allclose(graph.learner.weights.cpu(), compiled.learner.weights, atol=1e-6)
