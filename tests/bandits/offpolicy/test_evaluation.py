import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import fa_torch
from fa_torch.api import make_task
from fa_torch.bandits.offpolicy import estimators, reward_model
from fa_torch.bandits.offpolicy import task as evaluation
from fa_torch.config.study import read_study
from fa_torch.report.elements import read_page

METHODS = ("ips", "snips", "dm", "dr")


def log(seed, count=1500, clicks=False):
    """The logger prefers the arm that pays better. Uniform choice earns 0.4, and `new` earns 0.4 + 0.2 E|x|."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, count)
    chance = 0.5 + 0.35 * x
    first = rng.random(count) < chance
    mean = 0.4 + np.where(first, 0.3, -0.3) * x * 2 / 3
    paid = (rng.random(count) < mean).astype(float) if clicks else rng.normal(mean, 0.5)
    logged = {"action": np.where(first, "a", "b"), "reward": paid, "propensity": np.where(first, chance, 1 - chance)}
    return pd.DataFrame({"x": x, **logged, "new": np.where(x > 0, "a", "b")})


def train(out, frame, **keys):
    return fa_torch.train({"task": "offpolicy", "report": False, **keys}, out=out, data=frame)


def test_the_estimates_by_hand():
    weights, paid = np.array([2.0, 0.0, 0.5, 0.5]), np.array([1.0, 1.0, 0.0, 2.0])
    model = estimators.Predictions(np.array([0.5, 0, 1, 1]), np.array([0.5, 1, 1, 1.5]), np.ones(4))
    found = {name: estimate.value for name, estimate in estimators.estimate(weights, paid, model).items()}
    assert found == {"ips": 3 / 4, "snips": 3 / 3, "dm": 4 / 4, "dr": 1 + (1 - 0.5 + 0.5) / 4}
    assert estimators.effective_rows(weights) == 9 / 4.5


def test_the_reward_model_is_a_ridge_that_never_saw_the_row():
    rng = np.random.default_rng(0)
    x, paid, folds = np.column_stack([np.ones(90), rng.normal(size=(90, 4))]), rng.normal(size=90), np.arange(90) % 3
    own, probabilities = np.flatnonzero(rng.random(90) < 0.6), rng.random(90)

    def fit(values):
        reward_model.fit_arm(
            x, values, folds, own, probabilities, found := np.zeros((3, 90, len(reward_model.PENALTIES)))
        )
        return found[:, :, 1]

    train_rows, held = own[folds[own] != 0], folds == 0
    expected = Ridge(alpha=reward_model.PENALTIES[1]).fit(x[train_rows, 1:], paid[train_rows]).predict(x[held, 1:])
    assert_allclose(fit(paid)[1, held], probabilities[held] * expected, atol=1e-4)
    nudged = paid + (np.arange(90) == own[0])
    assert fit(nudged)[1].sum() - fit(paid)[1].sum() == pytest.approx(fit(paid)[2, own[0]], abs=1e-3)


@pytest.mark.parametrize(
    ("policy", "value", "clicks"), [({"name": "uniform"}, 0.4, True), ({"column": "new"}, 0.5, False)]
)
def test_intervals_cover_a_known_value_at_about_their_stated_rate(policy, value, clicks):
    study, covered = read_study({"task": "offpolicy", "policy": policy}), []
    for seed in range(300):
        stack = make_task(study, log(seed, clicks=clicks)).build([0])
        while stack.progress < 1:
            stack.advance()
        outcome = stack.outcome()
        covered.append([outcome[name][1] < value < outcome[name][2] for name in METHODS])
    assert_allclose(np.mean(covered, axis=0), 0.955, atol=0.035)


def test_resuming_after_each_arm_changes_nothing(monkeypatch):
    task = make_task(read_study({"task": "offpolicy", "data": {"name": "ads", "size": 500}}))
    whole, stack = task.build([0]), task.build([0])
    while whole.progress < 1:
        whole.advance()
    monkeypatch.setattr(evaluation, "_SLICE_SECONDS", 0.0)
    while stack.progress < 1:
        stack.advance()
        state, stack = stack.state(), task.build([0])
        stack.restore(state)
    np.testing.assert_equal(stack.outcome(), whole.outcome())


@pytest.mark.parametrize("bad", [0, -0.2, 1.5, np.nan, np.inf, "often"])
def test_an_impossible_propensity_is_refused_with_its_row(tmp_path, bad):
    frame = log(0, 20).astype({"propensity": object})
    frame.loc[6, "propensity"] = bad
    frame.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match="row 8, column propensity"):
        train(tmp_path / "run", None, data={"path": tmp_path / "log.csv"})


def deterministic(frame):
    return frame.assign(action=frame["new"], propensity=1.0)


@pytest.mark.parametrize(
    ("frame", "policy", "reason"),
    [
        (log(0), {"actions": ["a", "z"]}, "50% of its choices were never logged or not on offer (z)"),
        (deterministic(log(0)), {"name": "uniform"}, "about 50% of its choices"),
        (log(0, 12), {"action": "a"}, "effective rows"),
        (log(0).assign(offered=lambda f: '["' + f["action"] + '"]', propensity=1.0), {"action": "a"}, "not on offer"),
    ],
)
def test_a_policy_that_the_log_cannot_support_gets_no_number(tmp_path, frame, policy, reason):
    run = train(tmp_path, frame, policy=policy)
    assert run.results[list(METHODS)].isna().all(axis=None) and run.summary["supported"] is False
    assert "cannot support" in (headline := read_page(tmp_path).headline[0]) and reason in headline


def test_a_wrong_reward_model_misleads_only_the_direct_method_whose_interval_then_admits_it(tmp_path):
    found = train(tmp_path, log(0, 20_000), model={"degree": 0}).results.iloc[0]
    assert found["dm"] == pytest.approx(0.4 + 0.2 * 0.7 / 3, abs=0.01)  # Each arm is seen where it pays well.
    assert found["dr"] == pytest.approx(0.4, abs=0.015) and found["dm_low"] <= found["dr_low"]


def test_a_log_without_clicks_gives_no_false_certainty(tmp_path):
    results = train(tmp_path, log(0, 300).assign(reward=0.0)).results
    assert all(results[f"{name}_high"][0] > 1 / 300 for name in METHODS)


def test_a_simulated_agent_is_judged_on_a_log(tmp_path):
    fa_torch.train({"task": "bandit", "report": False}, out=tmp_path / "agent")
    results = train(tmp_path / "a", None, data={"name": "ads"}, policy={"path": tmp_path / "agent"}).results
    assert all(results[f"{name}_low"][0] < 0.6 < results[f"{name}_high"][0] < 0.66 for name in METHODS)
    with pytest.raises(ValueError, match="needs newspaper, topic"):
        train(tmp_path / "b", log(0), policy={"path": tmp_path / "agent"})


def test_the_thompson_log_predicts_the_uniform_logs_click_rate(tmp_path, reference):
    data = {"path": reference / "open_bandit" / "bts_men.csv", "action": "item_id", "reward": "click"}
    results = train(tmp_path, None, data=data | {"propensity": "propensity_score"}).results
    rate = pd.read_csv(reference / "open_bandit" / "random_men.csv")["click"].mean()
    margin = 1.96 * np.sqrt(rate * (1 - rate) / 10_000)
    for name in METHODS:
        assert results[f"{name}_low"][0] < rate + margin and rate - margin < results[f"{name}_high"][0] < 0.012


def test_one_seed_may_be_stated_and_more_are_refused(tmp_path):
    assert len(train(tmp_path / "one", log(0), seeds=1).results) == 1
    with pytest.raises(ValueError, match="seeds: 2 would not be used"):
        train(tmp_path / "two", log(0), seeds=2)


def test_the_reward_model_sees_categories_that_a_spreadsheet_escaped(tmp_path):
    pages = np.array(["'@x", "1", "2", "3"] * 100)  # Without its apostrophe, the first sorts last.
    frame = pd.DataFrame({"page": pages, "action": "a", "reward": 1.0 * (pages == "1"), "propensity": 1})
    frame.loc[::8, "page"] = "'=y"
    data = {"types": {"page": "category"}}
    task = make_task(read_study({"task": "offpolicy", "data": data}), frame)
    x = reward_model.design(task._logged.columns, 1)
    assert len(np.unique(x, axis=0)) == 5
