"""Fixed points solved from the Bellman equation, and the figures of Sutton and Barto 2018."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_torch

WALK = {"name": "random_walk", "states": 1000}


@pytest.fixture(scope="module")
def walk():
    """The 1000-state walk from its description: true values, visits, and the TD(0) fixed point for 10 groups."""
    gap = np.abs(np.subtract.outer(np.arange(1000), np.arange(1000)))
    p = ((gap > 0) & (gap <= 100)) / 200
    left = (100 - np.arange(1000)).clip(min=0) / 200
    reward, phi = left[::-1] - left, np.eye(10)[np.arange(1000) // 100]
    values, visits = np.linalg.solve(np.eye(1000) - p, reward), np.linalg.inv(np.eye(1000) - p)[499]
    weighted = phi.T * visits
    return values, visits / visits.sum(), np.linalg.solve(weighted @ (phi - p @ phi), weighted @ reward)


def mean_weights(run, seeds):
    return np.mean([fa_torch.load(run, seed=seed).weights for seed in range(seeds)], axis=0)


@pytest.mark.parametrize(
    "agent", [{"name": "lstd"}, {"name": "td", "lr": 0.01, "final_lr": 1e-4, "schedule": "geometric"}]
)
def test_td_and_lstd_reach_the_fixed_point(train, walk, agent):
    run = train(env=WALK, features={"name": "aggregate", "groups": 10}, agent=agent, episodes=40_000, seeds=4)
    assert_allclose(mean_weights(run, 4), walk[2], atol=0.008)
    assert run.results.value_rmse[0] == pytest.approx(0.1167, abs=0.004)


def test_with_lambda_one_the_error_is_that_of_monte_carlo(train):
    run = train(env=WALK, features="aggregate", agent={"name": "lstd", "trace_decay": 1}, episodes=40_000, seeds=2)
    assert run.results.value_rmse[0] == pytest.approx(0.0544, abs=0.002)


@pytest.mark.parametrize("weighting", ["visits", "uniform"])
def test_the_value_error_is_weighted_as_asked(train, walk, weighting):
    values, visits, _ = walk
    assert values[0] == pytest.approx(-0.92196, abs=1e-5)
    run = train(env={**WALK, "weighting": weighting}, features="fourier", episodes=20)
    squares = (fa_torch.load(run).value(np.arange(1, 1001)) - values) ** 2
    expected = np.average(squares, weights=visits if weighting == "visits" else None) ** 0.5
    assert run.results.value_rmse[0] == pytest.approx(expected)


def test_the_19_state_walk_has_values_from_minus_to_plus_nine_tenths(train):
    run = train(agent="lstd", episodes=20_000)
    learned, true = fa_torch.load(run).value(np.arange(1, 20)), np.linspace(-0.9, 0.9, 19)
    assert_allclose(learned, true, atol=0.02)
    assert run.results.episode_steps[0] == pytest.approx(100, rel=0.03)  # 10 × 10, from the middle.
    assert run.results.value_rmse[0] == pytest.approx(np.average((learned - true) ** 2, weights=1 - abs(true)) ** 0.5)


@pytest.mark.parametrize(
    "agent", [{"name": "lstd"}, {"name": "td", "trace_decay": 0.5, "final_lr": 0}, {"name": "tdc", "final_lr": 0}]
)
def test_boyans_chain_has_its_known_weights(train, agent):
    run = train(env="boyan", agent=agent, episodes=20_000, seeds=2)
    assert_allclose(mean_weights(run, 2), [-24, -16, -8, 0], atol=0.15)
    assert run.results.value_rmse[0] < 0.1


def test_on_baird_td_diverges_and_tdc_stays_bounded(shipped):
    run = shipped("baird")
    assert run.results.diverged.tolist() == [30, 0]
    assert run.results.value_rmse[1] == pytest.approx(2, abs=0.3)  # Figure 11.5.
    assert np.abs(fa_torch.load(run).weights).max() < 12


def test_baird_starts_from_the_books_weights(train):
    assert_allclose(fa_torch.load(train(env="baird", agent={"lr": 1e-12}, steps=1)).weights, [1] * 6 + [10, 1])


def test_mountain_car_takes_the_books_steps_at_episode_500(shipped):
    curves = pd.read_parquet(shipped("mountain_car", "seeds=30").path / "curves.parquet")
    late = curves[(curves.tag == "episode_steps") & (curves.step > 480)]
    assert_allclose(late.groupby("setting").value.mean(), [140, 130, 120], atol=9)


def test_an_intermediate_lambda_is_best_on_the_19_state_walk(shipped):
    best = shipped("lambda_study", "seeds=30").results.groupby("agent.trace_decay").mean_value_rmse.min()
    assert best.idxmin() == 0.8
    assert best[[0, 0.8]].tolist() == pytest.approx([0.35, 0.255], abs=0.02)  # Figure 12.8.
    assert best[1] > 0.45


def test_every_basis_learns_the_1000_state_walk(shipped):
    errors = shipped("walk_bases", "seeds=2", "episodes=3000").results.value_rmse.tolist()
    assert errors[0] < 0.33 and errors[1] < 0.16 and max(errors[2:]) < 0.1  # All start at 0.41.


@pytest.mark.slow
def test_the_shipped_dqn_balances_the_pole_for_eight_of_ten_seeds(shipped):
    returns = shipped("cart_pole_dqn").members.greedy_return
    assert len(returns) == 10 and (returns >= 475).sum() >= 8


@pytest.mark.slow
def test_the_shipped_gymnasium_agent_swings_the_acrobot_up(shipped):
    assert shipped("gymnasium").results.greedy_return[0] > -200  # Random actions score about -500.
