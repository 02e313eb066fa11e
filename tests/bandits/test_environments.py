import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fa_torch.bandits.environments import make_environment
from fa_torch.config.bandit import BanditEnvConfig

FRAME = pd.DataFrame({"row": range(37), "label": ["a", "b", "c"] * 12 + ["a"]})
CONFIGS = [
    BanditEnvConfig(),
    BanditEnvConfig(name="linear", nonlinear=0.5),
    BanditEnvConfig(name="table", target="label"),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.name)
def test_a_seeds_rounds_depend_on_nothing_else(config):
    env = make_environment(config, FRAME if config.target else None)
    whole, part = env.rounds([3, 4], 0, 90), env.rounds([4], 50, 70)
    for all_rounds, some in zip(whole, part, strict=True):
        assert_array_equal(all_rounds[1:, 50:70], some)
    assert (whole.x[0] != whole.x[1]).any()


def test_a_table_is_played_in_shuffled_passes_and_pays_for_the_class():
    x, _, rewards = make_environment(CONFIGS[2], FRAME).rounds([0], 0, 74)
    rows = x[0, :, 0].astype(int)
    assert sorted(rows[:37]) == sorted(rows[37:]) == list(range(37))
    assert rows[:37].tolist() not in (list(range(37)), rows[37:].tolist())
    assert_array_equal(rewards[0], np.eye(3)[rows % 3])


def test_ads_are_clicked_at_their_rates():
    rates = [[0.1, 0.2, 0.3, 0.4], [0.9, 0.7, 0.5, 0.0]]
    x, expected, rewards = (
        part[0] for part in make_environment(BanditEnvConfig(click_rates=rates)).rounds([0], 0, 40_000)
    )
    for page, context in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        own = (x == context).all(axis=1)
        assert own.mean() == pytest.approx(0.25, abs=0.01)
        assert_array_equal(expected[own][0], np.array(rates)[:, page])
        assert_allclose(rewards[own].mean(axis=0), np.array(rates)[:, page], atol=0.02)


def test_synthetic_rewards_are_linear_with_the_stated_noise():
    x, expected, rewards = (
        part[0] for part in make_environment(BanditEnvConfig(name="linear", noise=2)).rounds([0], 0, 20_000)
    )
    weights = np.linalg.lstsq(x, expected)[0]
    assert_allclose(x @ weights, expected, atol=1e-10)
    assert_allclose(np.linalg.norm(weights, axis=0), 1)
    assert_allclose([x.std(), (rewards - expected).std()], [1, 2], rtol=0.02)
