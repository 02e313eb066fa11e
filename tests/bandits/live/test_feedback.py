"""Estimates under any mix of reported and silent outcomes, and under wrong clocks."""

import math
import random
import time
from collections import defaultdict

import pytest

from fa_torch import Bandit
from fa_torch.bandits.live import bandit as calls

MEANS = {"name": "ucb", "alpha": 0, "epsilon": 1}  # Its estimates are plain means.
RATES = {"a": 0.1, "b": 0.3}
YEAR = 365 * 86400


@pytest.fixture
def clock(monkeypatch):
    now = [1.8e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(calls, "time", lambda: now[0])
    return now


def serve(workers, rounds, zeros, delay=lambda rng, reward: 0, tick=lambda: None, base=0.0):
    """Report every click and a share of the zeros, each after a delay in decisions. Returns the true mean rewards."""
    rng, due, outcomes = random.Random(0), defaultdict(list), defaultdict(list)
    for step in range(rounds):
        decision = rng.choice(workers).act()
        outcomes[decision.action].append(reward := base + (rng.random() < RATES[decision.action]))
        if reward or rng.random() < zeros:
            due[step + int(delay(rng, reward))].append((decision.id, reward))
        for report in due.pop(step, []):
            rng.choice(workers).reward(*report)
        tick()
    return {action: sum(rewards) / len(rewards) for action, rewards in outcomes.items()}


DELAYS = {
    "prompt": (lambda rng, reward: 0, 0.004),
    "fixed": (lambda rng, reward: 1500, 0.025),
    "random": (lambda rng, reward: rng.expovariate(1 / 200), 0.025),
    "zeros late": (lambda rng, reward: 0 if reward else rng.uniform(500, 2500), 0.004),
}


@pytest.mark.parametrize("zeros", [0, 0.001, 0.3, 0.7, 0.95, 1])
@pytest.mark.parametrize("delay", DELAYS)
def test_estimates_are_right_whatever_share_of_zeros_is_reported(zeros, delay):
    bandit = Bandit(RATES.keys(), MEANS, seed=0)
    bandit.reward(bandit.act().id, 0)
    truth = serve([bandit], 5000, zeros, DELAYS[delay][0])
    assert bandit.estimates() == pytest.approx(truth, abs=DELAYS[delay][1])


@pytest.mark.parametrize("delay", ["fixed", "random"])
def test_rewards_that_are_all_on_their_way_are_waited_for(delay):
    bandit = Bandit(RATES.keys(), MEANS, seed=0)
    truth = serve([bandit], 5000, 1, DELAYS[delay][0], base=100.0)
    assert bandit.estimates() == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("seconds", [0.001, 1, 1000])
def test_workers_and_later_openings_agree_at_any_rate_of_traffic(tmp_path, clock, seconds):
    workers = [Bandit(RATES.keys(), MEANS, tmp_path / "ads.db", seed=0) for _ in range(3)]
    truth = serve(workers, 3000, 0.4, tick=lambda: clock.append(clock.pop() + seconds))
    workers[0].close()
    for bandit in (*workers, Bandit(store=tmp_path / "ads.db")):
        assert bandit.estimates() == pytest.approx(truth, abs=0.004)
    rebuilt = Bandit(agent={"degree": 0}, store=tmp_path / "ads.db")
    assert rebuilt.estimates() == pytest.approx(truth, abs=0.004)


@pytest.mark.parametrize(("feedback", "expected"), [("clicks", 1.0), ("all", 2.0)])
def test_the_kind_of_feedback_can_be_stated_and_a_store_remembers_it(tmp_path, feedback, expected):
    bandit = Bandit(["a"], MEANS, tmp_path / "ads.db", feedback=feedback)
    decisions = [bandit.act() for _ in range(4)]
    bandit.reward(decisions[0].id, 0)
    bandit.reward(decisions[3 if feedback == "all" else 1].id, 4)
    assert bandit.estimates() == Bandit(store=tmp_path / "ads.db").estimates() == {"a": expected}


@pytest.mark.parametrize("keywords", [{"feedback": "some"}, {"feedback": "clicks", "reward_window": math.inf}])
def test_feedback_that_makes_no_sense_is_refused(keywords):
    with pytest.raises(ValueError, match="feedback"):
        Bandit(["a"], **keywords)


@pytest.mark.parametrize("error", [YEAR, -YEAR, 7200, 1000 * YEAR])
@pytest.mark.parametrize("stored", [False, True])
def test_a_wrong_clock_at_one_decision_or_reward_changes_neither_estimates_nor_exports(tmp_path, clock, error, stored):
    bandit = Bandit(["a"], MEANS, tmp_path / "ads.db" if stored else None, feedback="all")
    for step in range(1000):
        clock[0] += 1 + error * (step in (0, 100, 900))
        decision = bandit.act()
        clock[0] += error * ((step == 200) - (step in (0, 100, 900)))
        if step % 4 == 0 and step != 100:
            bandit.reward(decision.id, 1)
        clock[0] -= error * (step == 200)
    assert bandit.export()["reward"].tolist() == [step % 4 == 0 and step != 100 for step in range(400)]
    clock[0] += 601
    assert bandit.estimates() == {"a": 0.249} and len(bandit.export()) == 1000
