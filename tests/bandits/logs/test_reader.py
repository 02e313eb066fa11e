"""What `learn_from` and off-policy evaluation count, and what they take for context."""

import numpy as np
import pandas as pd
import pytest

from fa_torch import Bandit

MEANS = {"name": "ucb", "alpha": 0, "epsilon": 1}  # Its estimates are plain means.


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "ads.db" if request.param == "store" else None


def rounds(ids, rewards, actions="a"):
    return pd.DataFrame({"decision_id": ids, "action": actions, "reward": rewards, "propensity": 1.0})


def test_overlapping_and_repeated_rows_count_once(store):
    bandit = Bandit(["a"], MEANS, store)
    assert bandit.learn_from(rounds([1, 2, 2, 3], [1, 2, 2, 3])) == 3
    bandit = Bandit(store=store) if store else bandit
    assert bandit.learn_from(rounds(["3", "4", None, None], [3, 4, 5, 9])) == 3
    assert bandit.learn_from(rounds(["3", "4", None, None], [3, 4, 5, 9])) == 0
    assert bandit.estimates() == {"a": 4}


def test_tables_that_differ_only_in_their_ids_both_count(store):
    bandit = Bandit(["a"], MEANS, store)
    assert [bandit.learn_from(rounds(ids, [0, 1])) for ids in (["p", "q"], ["r", "s"])] == [2, 2]


def test_a_late_click_in_a_later_export_replaces_the_silence_in_an_earlier_one(store):
    bandit, early, late = Bandit(["a"], MEANS, store), rounds([1, 2], [0, 0]), rounds([1, 2, 3, 4], [1, 0, 0, 1])
    assert [bandit.learn_from(table) for table in (early, late, pd.concat([late, early]))] == [2, 2, 0]
    assert bandit.estimates() == {"a": 0.5}
    if store:
        assert Bandit(agent={"degree": 0, "l2": 1e-6}, store=store).estimates() == pytest.approx({"a": 0.5})


def test_a_bandit_recognises_its_own_decisions(store):
    bandit = Bandit(["a"], MEANS, store, **({} if store else {"history": 20}))
    for reward in range(10):
        bandit.reward(bandit.act().id, reward)
    table = bandit.export()
    for _ in range(90):
        bandit.reward(bandit.act().id, 0)
    assert bandit.learn_from(table) == 0 and bandit.estimates() == {"a": 0.45}


def test_one_id_for_two_actions_is_refused_and_changes_nothing(store):
    bandit = Bandit(["a", "b"], MEANS, store)
    bandit.learn_from(rounds([1], [1]))
    for table in (rounds([2, 2], 5, ["a", "b"]), rounds([2, 1], 5, ["a", "b"])):
        with pytest.raises(ValueError, match=r"column decision_id: .* another action"):
            bandit.learn_from(table)
    assert bandit.estimates() == {"a": 1, "b": 0}


def test_repeated_rows_do_not_narrow_an_off_policy_interval(train):
    log = rounds(range(300), np.random.default_rng(0).random(300))
    once, repeated = (train("offpolicy", table).results for table in (log, pd.concat([log[:200], log])))
    pd.testing.assert_frame_equal(once, repeated)


@pytest.mark.parametrize("name", ["propensity_score", "pscore", "Action Prob", "p", "probability", "logging_prob"])
def test_a_propensity_is_no_input_under_any_usual_name(name):
    bandit = Bandit(["a"])
    bandit.learn_from(pd.DataFrame({"action": "a", name: [0.1, 0.9] * 50, "reward": [0, 1] * 50}))
    assert bandit.estimates() == bandit.estimates({name: 0.9}) == pytest.approx({"a": 0.5})


@pytest.mark.parametrize(
    ("name", "low", "options"),
    [("rain_probability", 0.1, {}), ("p", -3, {}), ("p", 0.1, {"types": {"p": "number"}})],
)
def test_other_columns_stay_inputs(name, low, options):
    bandit = Bandit(["a"])
    bandit.learn_from(pd.DataFrame({"action": "a", name: [low, 0.9] * 50, "reward": [0, 1] * 50}), **options)
    assert bandit.estimates({name: 0.9})["a"] > 0.95
