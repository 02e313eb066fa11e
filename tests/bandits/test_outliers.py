"""A wild number in a context, or a huge reward, does no lasting harm."""

import random

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch import Bandit
from fa_torch.bandits.outliers import clip_isolated

WILD = {
    "first": lambda step, rng: 1e30 if step == 0 else None,
    "second and third": lambda step, rng: {1: -1e6, 2: 1e9}.get(step),
    "early": lambda step, rng: 300.0 if step == 9 else None,
    "late": lambda step, rng: -1e6 if step == 1000 else None,
    "a code for missing": lambda step, rng: -9999.0 if step < 40 or rng.random() < 0.5 else None,
    "of every size": lambda step, rng: rng.choice([-1, 1]) * 10 ** rng.uniform(2, 20) if step % 20 == 3 else None,
    "a long burst": lambda step, rng: rng.uniform(1e20, 1e21) if 300 <= step < 1100 else None,
}


def share_right(bandit, rounds, wild=lambda step, rng: None, usual=lambda step, rng: rng.gauss(0, 1), middle=0.0):
    """Over the last 500 usual rounds. `a` pays 1 above the middle, and `b` below it."""
    rng, right = random.Random(0), []
    for step in range(rounds):
        x, odd = usual(step, rng), wild(step, rng)
        decision = bandit.act({"x": x if odd is None else odd, "noise": rng.random()})
        bandit.reward(decision.id, reward := float((x > middle) == (decision.action == "a")))
        right += [reward] * (odd is None)
    return np.mean(right[-500:])


@pytest.mark.parametrize("agent", ["linucb", "lints", "neural"])
@pytest.mark.parametrize("wild", WILD)
def test_wild_numbers_do_no_lasting_harm(agent, wild):
    assert share_right(Bandit(["a", "b"], agent, seed=0), 2500, WILD[wild]) > 0.9


@pytest.mark.parametrize("wild", ["first", "late", "of every size"])
def test_a_flag_survives_wild_numbers(wild):
    bandit = Bandit(["a", "b"], seed=0)
    assert share_right(bandit, 2000, WILD[wild], lambda step, rng: rng.randrange(2), 0.5) > 0.95


@pytest.mark.parametrize(
    ("usual", "middle"),
    [
        (lambda step, rng: rng.gauss(0, 1) if step < 500 else rng.gauss(1e6, 1000), 1e6),
        (lambda step, rng: rng.gauss(0, 1 if step < 500 else 1e4), 0.0),
        (lambda step, rng: rng.uniform(100, 200) if rng.random() < 0.3 else 0.0, 50.0),
    ],
    ids=["moved", "new units", "mostly zero"],
)
def test_numbers_that_really_are_far_apart_are_learned(usual, middle):
    assert share_right(Bandit(["a", "b"], seed=0), 2500, usual=usual, middle=middle) > 0.9


def test_a_wild_first_number_under_a_key_that_held_text_does_no_harm():
    wild = {0: "unknown", 1: 1e9}
    assert share_right(Bandit(["a", "b"], seed=0), 1500, lambda step, rng: wild.get(step)) > 0.9


def test_the_usual_ranges_outlive_a_restart(tmp_path):
    with Bandit(["a", "b"], store=tmp_path / "ads.db", seed=0) as bandit:
        share_right(bandit, 500)
    again = Bandit(store=tmp_path / "ads.db")
    again.reward(again.act({"x": 1e9, "noise": 0.5}).id, 1)
    assert again.estimates({"x": 1, "noise": 0.5}) == pytest.approx(bandit.estimates({"x": 1, "noise": 0.5}), abs=0.02)


def logged(wild_row):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(-1, 1, 2000), "action": rng.choice(["a", "b"], 2000), "propensity": 0.5})
    frame["reward"] = np.where(frame.action == "a", frame.x, -frame.x)
    frame.loc[wild_row, "x"] = -1e12
    return frame


@pytest.mark.parametrize("row", [0, 1, 700])
def test_a_wild_number_in_an_imported_table_does_no_harm(row):
    bandit = Bandit(["a", "b"])
    bandit.learn_from(logged(row))
    assert bandit.estimates({"x": 0.5}) == pytest.approx({"a": 0.5, "b": -0.5}, abs=0.03)


def test_a_wild_number_spoils_neither_a_simulation_nor_a_reward_model(train):
    frame = logged(700)
    table = pd.DataFrame({"x": frame.x, "side": np.where(frame.x > 0, "right", "left")})
    assert train("bandit", table, env={"target": "side"}, rounds=4000, seeds=2).results["reward"][0] > 0.95
    found = train("offpolicy", frame.assign(best=np.where(frame.x > 0, "a", "b")), policy={"column": "best"}).results
    assert found["dm"][0] == pytest.approx(0.5, abs=0.02)


def test_a_heavy_tail_is_not_clipped():
    numbers = np.random.default_rng(0).lognormal(0, 2, (5000, 3))
    np.testing.assert_array_equal(clip_isolated(numbers), numbers)


@pytest.mark.parametrize("agent", ["linucb", "lints", "ucb", "neural"])
@pytest.mark.parametrize(("when", "huge"), [(0, 1e30), (5, -1e6), (400, 1e9), (400, -1000.0)])
@pytest.mark.parametrize("clicks_only", [False, True])
def test_a_huge_reward_leaves_the_other_arms_apart(agent, when, huge, clicks_only):
    bandit, rng, rates = Bandit(["a", "b", "c"], agent, seed=0), random.Random(0), {"a": 0.2, "b": 0.7}
    for step in range(1500):
        decision = bandit.act({}, ["c"] if step == when else ["a", "b"])
        reward = huge if step == when else float(rng.random() < rates[decision.action])
        if reward or not clicks_only:
            bandit.reward(decision.id, reward)
    assert bandit.estimates({}, ["a", "b"]) == pytest.approx(rates, abs=0.17)
    assert bandit.probabilities({}, ["a", "b"])["b"] > 0.9


@pytest.mark.parametrize("agent", ["linucb", "ucb", "neural"])
def test_rare_jackpots_are_real(agent):
    bandit = fa_torch.Bandit(["steady", "lottery"], {"name": agent, "epsilon": 1}, seed=0)
    for step in range(3000):
        decision = bandit.act()
        bandit.reward(decision.id, step % 2 if decision.action == "steady" else 1000 * (step % 50 == 49))
    assert 8 < bandit.estimates()["lottery"] < 40  # It pays 20 on average.
