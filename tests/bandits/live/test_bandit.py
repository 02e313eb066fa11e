import math
import random
import subprocess
import sys
import time
import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch import Bandit

AGENTS = ["linucb", "lints", "ucb", "greedy", "neural", {"name": "neural", "explore": "ts"}]
MEANS = {"name": "ucb", "alpha": 0, "epsilon": 1}  # Its estimates are plain means.


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "ads.db" if request.param == "store" else None


def teach(bandit, rounds, best, context=lambda rng: {"site": rng.choice(["nyt", "wsj"])}):
    rng = random.Random(0)
    for _ in range(rounds):
        decision = bandit.act(seen := context(rng))
        bandit.reward(decision.id, float(rng.random() < (0.8 if decision.action == best(seen) else 0.2)))


def by_site(context):
    return "a" if context["site"] == "nyt" else "b"


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_every_agent_learns_and_keeps_every_probability_above_zero(agent):
    bandit = Bandit(["a", "b", "c"], agent, seed=0)
    teach(bandit, 1500, by_site)
    for site, best in [("nyt", "a"), ("wsj", "b")]:
        probabilities = bandit.probabilities({"site": site})
        assert probabilities[best] > 0.8 and min(probabilities.values()) >= 0.05 / 3 - 1e-12
        assert sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize("agent", ["linucb", {"name": "lints", "alpha": 3}, {"name": "neural", "gamma": 0.2}], ids=str)
def test_logged_propensities_match_observed_frequencies(agent):
    bandit = Bandit(["a", "b", "c"], agent, seed=1)
    teach(bandit, 40, by_site)
    decisions = [bandit.act({"site": "nyt"}) for _ in range(8000)]
    for action in "abc":  # E[1(action) / propensity] is 1 exactly when propensities are true.
        weights = np.array([(d.action == action) / d.propensity for d in decisions])
        assert abs(weights.mean() - 1) < 4 * weights.std() / math.sqrt(8000) < 0.4


def test_rewards_may_come_late_and_in_any_order(store):
    bandit, rng = Bandit(["a", "b"], MEANS, store, seed=0), random.Random(0)
    rounds = [(bandit.act(), rng.uniform(100, 200)) for _ in range(5000)]
    for decision, reward in rng.sample(rounds, len(rounds)):
        bandit.reward(decision.id, reward)
    assert bandit.estimates() == pytest.approx({a: np.mean([r for d, r in rounds if d.action == a]) for a in "ab"})


def test_bad_calls_are_refused_and_change_nothing(store):
    bandit = Bandit(["a", "b"], store=store, seed=0)
    teach(bandit, 30, by_site)
    done, waiting, foreign = bandit.act({"hour": 1}), bandit.act(), Bandit(["a"]).act()
    bandit.reward(done.id, 1)
    before = bandit.estimates({"site": "nyt", "hour": 1})
    refusals = [(bandit.reward, (done.id, 0), "already has a reward")]
    refusals += [(bandit.reward, (bad, 1), "unknown") for bad in ("x", foreign.id, waiting, None, [], waiting.id + "0")]
    refusals += [(bandit.reward, (waiting.id, bad), "number") for bad in (math.nan, math.inf, 10**400, "1", None)]
    refusals += [(bandit.act, ({"hour": bad},), "'hour'") for bad in (math.nan, -math.inf, np.float32("inf"), [1])]
    refusals += [
        (bandit.act, ({1: 2},), "key 1"),
        (bandit.act, ([1],), "dict"),
        (bandit.act, ({"a": "\ud800"},), "Unicode"),
    ]
    refusals += [(bandit.act, ({}, ["z"]), "not an action"), (bandit.act, ({}, []), "empty")]
    refusals += [(bandit.act, ({str(i): i for i in range(200)},), "max_inputs")]
    for call, arguments, message in refusals:
        with pytest.raises(ValueError, match=message):
            call(*arguments)
    assert bandit.estimates({"site": "nyt", "hour": 1}) == before
    bandit.reward(waiting.id, np.True_)
    assert len(bandit.export()) == 32


def test_arms_can_be_restricted_added_and_retired(store):
    bandit = Bandit(["a", "b"], store=store, seed=0)
    teach(bandit, 200, by_site)
    decision = bandit.act({"site": "nyt"}, actions=["b"])
    assert decision[1:] == ("b", 1.0)
    bandit.add_action("c")
    bandit.retire_action("b")
    bandit.reward(decision.id, 0)
    teach(bandit, 600, lambda _: "c")
    assert bandit.actions == ["a", "c"] and bandit.probabilities({"site": "wsj"})["c"] > 0.9
    with pytest.raises(ValueError, match="retired"):
        bandit.act({}, actions=["b"])
    assert Counter(bandit.export()["offered"]) == {'["a", "b"]': 200, '["b"]': 1, '["a", "c"]': 600}


def test_silence_counts_as_the_default_once_and_a_late_click_corrects_it(store):
    bandit = Bandit(["a"], MEANS, store, reward_window=0.3, default_reward=-1)
    decisions = [bandit.act() for _ in range(4)]
    bandit.reward(decisions[0].id, 3)
    bandit.reward(decisions[1].id, -1)
    assert bandit.estimates() == {"a": 1} and bandit.export().empty
    time.sleep(0.35)
    assert bandit.estimates() == bandit.estimates() == {"a": 0}
    assert bandit.export()["reward"].tolist() == [3, -1, -1, -1]
    bandit.reward(decisions[3].id, 7)
    assert bandit.estimates() == {"a": 2} and bandit.export()["reward"].tolist() == [3, -1, -1, 7]


def test_a_correction_uses_the_inputs_that_the_default_was_learned_with():
    bandit = Bandit(["a"], {"l2": 1e-6}, reward_window=0)
    for site in range(16):
        bandit.reward(bandit.act({"site": str(site)}).id, 0)
    late = [bandit.act({"site": "rare"}) for _ in range(5)]  # It gets an input at its third round.
    bandit.estimates()
    for decision in late:
        bandit.reward(decision.id, 1)
    assert bandit.estimates({"site": "rare"})["a"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["linucb", "ucb", "neural"])
def test_forgetting_follows_a_best_arm_that_changes(name):
    bandit = Bandit(["a", "b"], {"name": name, "forgetting": 0.997}, seed=0)
    teach(bandit, 4000, lambda _: "a")
    teach(bandit, 900, lambda _: "b")
    found = bandit.estimates({"site": "nyt"})
    assert found["b"] > found["a"] + 0.1


def test_a_key_that_comes_late_or_goes_missing_is_learned():
    bandit = Bandit(["a", "b"], seed=0)
    teach(bandit, 100, lambda _: "a", lambda rng: {"age": rng.uniform(20, 60)})
    teach(
        bandit,
        3000,
        lambda c: "b" if "vip" in c or "age" not in c else "a",
        lambda rng: rng.choice([{"age": 30}, {"age": 30, "vip": 1}, {}]),
    )
    assert [bandit.probabilities(c)["b"] > 0.9 for c in ({"age": 30}, {"age": 30, "vip": 1}, {"age": None})] == [
        0,
        1,
        1,
    ]


def test_a_new_category_displaces_rare_ones_when_the_inputs_are_full():
    bandit = Bandit(["a", "b"], max_inputs=20, seed=0)
    teach(bandit, 2000, lambda _: "a", lambda rng: {"url": str(rng.randrange(500))})
    teach(
        bandit,
        3000,
        lambda c: "b" if c["url"] == "new" else "a",
        lambda rng: {"url": rng.choice(["new", str(rng.randrange(500))])},
    )
    assert bandit.probabilities({"url": "new"})["b"] > 0.9 and bandit.probabilities({"url": "unseen"})["a"] > 0.9


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_distinct_urls_leave_memory_bounded(count):
    bandit = Bandit(["a", "b"], history=1000, seed=0)
    first = bandit.act()
    tracemalloc.start()
    teach(bandit, count, by_site, lambda rng: {"site": rng.choice(["nyt", "wsj"]), "url": f"/page/{rng.random()}"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and bandit.probabilities({"site": "wsj", "url": "/"})["b"] > 0.9
    with pytest.raises(ValueError, match="raise history"):
        bandit.reward(first.id, 1)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_starts_another_bandit_and_can_be_evaluated(tmp_path, store, suffix):
    names, path = ["@home", "None", 7], tmp_path / f"log.{suffix}"
    first = Bandit(names, {"epsilon": 0.5}, seed=0)
    teach(first, 3000, lambda c: "@home" if c["reward"] == "=x" else 7, lambda rng: {"reward": rng.choice(["=x", "y"])})
    first.export(path)
    second = Bandit(names, store=store)
    assert [second.learn_from(path), second.learn_from(path)] == [3000, 0]
    assert second.estimates({"reward": "=x"}) == pytest.approx(first.estimates({"reward": "=x"}))
    assert second.actions == names and second.export().empty
    run = fa_torch.train({"task": "offpolicy", "data": {"path": path}, "report": False}, out=tmp_path / "run")
    assert run.results["dr"][0] == pytest.approx(0.4, abs=0.04)  # One arm in three pays 0.8, and the others 0.2.


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "values",
    [
        ["10001", "94110", "0123", "123"],
        ["2024-01-01", "2024-01-02"],
        ["NA", "", None, "US", "us"],
        ["1.0", "1.1", "1.10"],
        [*range(30), "unknown", "7"],
    ],
    ids=lambda values: str(values[0]),
)
def test_a_string_comes_back_from_an_export_as_that_string(tmp_path, suffix, values):
    first, second, path = Bandit(["a", "b"], {"epsilon": 1}, seed=0), Bandit(["a", "b"]), tmp_path / f"log.{suffix}"
    teach(first, 600, lambda c: "ab"[values.index(c["key"]) % 2], lambda rng: {"key": rng.choice(values)})
    first.export(path)
    assert [second.learn_from(path), second.learn_from(path)] == [600, 0]
    for value in values:
        assert second.estimates({"key": value}) == pytest.approx(first.estimates({"key": value}))
    run = fa_torch.train({"task": "offpolicy", "data": {"path": path}, "report": False}, out=tmp_path / "run")
    assert run.results["dr"][0] == pytest.approx(0.5, abs=0.06)


def test_an_export_is_not_passed_off_as_a_workbook(tmp_path):
    with pytest.raises(ValueError, match="CSV or Parquet"):
        Bandit(["a"]).export(tmp_path / "log.xlsx")


def test_a_log_with_other_column_names_and_no_propensities_is_learned():
    bandit = Bandit(["a", "b"], MEANS)
    bandit.learn_from(
        pd.DataFrame({"item": list("aabz"), "click": [True, False, True, True]}), action="item", reward="click"
    )
    assert bandit.estimates() == {"a": 0.5, "b": 1.0}


@pytest.mark.parametrize("agent", ["linucb", "ucb", "neural"])
def test_it_starts_from_a_simulated_run_and_a_store_keeps_that(tmp_path, agent):
    fa_torch.train({"task": "bandit", "agent": agent, "rounds": 4000, "report": False}, out=tmp_path / "run")
    page, bandit = {"newspaper": 1, "topic": 0}, fa_torch.load(tmp_path / "run", store=tmp_path / "ads.db")
    found = bandit.estimates(page)
    assert max(found, key=found.get) == "ad2"
    assert Bandit(store=tmp_path / "ads.db").estimates(page) == found
    with pytest.raises(ValueError, match="only its alpha"):
        Bandit.from_run(tmp_path / "run", agent={"forgetting": 0.9})
    with pytest.raises(ValueError, match="only its best setting"):
        fa_torch.load(tmp_path / "run", setting=1)


def test_a_linear_bandit_never_imports_torch():
    code = "import sys, fa_torch; b = fa_torch.Bandit(['a']); b.reward(b.act().id, 1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["mine.csv", "mine.parquet"])
def test_an_export_replaces_only_an_earlier_export(tmp_path, name):
    bandit, path = Bandit(["a"]), tmp_path / name
    for count in (1, 2):
        bandit.reward(bandit.act({}).id, 1.0)
        assert len(bandit.export(path)) == count
    table = pd.DataFrame({"action": ["buy"], "reward": [3]})
    table.to_csv(path) if name.endswith("csv") else table.to_parquet(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not an earlier export"):
        bandit.export(path)
    assert path.read_bytes() == before


def test_a_context_that_varies_only_by_rounding_is_constant():
    rng, noisy, exact = np.random.default_rng(0), Bandit(["a"]), Bandit(["a"])
    for shares, reward in zip(rng.dirichlet([1, 1, 1], 100), rng.random(100), strict=True):
        for bandit, total in ((noisy, shares[0] + shares[1] + shares[2]), (exact, 1.0)):
            bandit.reward(bandit.act({"total": total}).id, reward)
    assert noisy.estimates({"total": 1 + 2e-16}) == pytest.approx(exact.estimates({"total": 1.0}))
