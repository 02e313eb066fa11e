from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fa_torch
from fa_torch.api import make_task
from fa_torch.bandits import simulation
from fa_torch.config.study import read_study

CONFIGS = Path(__file__).parents[2] / "configs" / "bandits"
AGENTS = [{"name": name} for name in ("linucb", "lints", "ucb", "uniform")]
AGENTS += [{"name": "linucb", "forgetting": 0.9}]
AGENTS += [{"name": "neural", "explore": rule, "replay": {"size": 50}} for rule in ("squarecb", "ts")]


def train(out, data=None, **keys):
    return fa_torch.train({"task": "bandit", "report": False, **keys}, out=out, data=data)


def finish(stack):
    while stack.progress < 1:
        stack.advance()
    return stack


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_results_depend_neither_on_slices_and_resuming_nor_on_other_members(agent, monkeypatch):
    task = make_task(read_study({"task": "bandit", "agent": agent, "rounds": 130, "seeds": 3}))
    whole, alone = finish(task.build([0, 1, 2])), finish(task.build([2]))
    monkeypatch.setattr(simulation, "_SLICE_SECONDS", 0.0)
    stack = task.build([0, 1, 2])
    while stack.progress < 1:
        stack.advance()
        state, stack = {name: array.copy() for name, array in stack.state().items()}, task.build([0, 1, 2])
        stack.restore(state)
    for name, array in whole.outcome().items():
        if not name.endswith("network/totals"):
            assert_array_equal(stack.outcome()[name], array, err_msg=name)
    for tag, curve in whole.curves().items():
        assert_array_equal(stack.curves()[tag].values, curve.values)
        assert_array_equal(alone.curves()[tag].values[0], curve.values[2])


def test_a_network_that_diverges_is_counted_and_leaves_the_others_alone(tmp_path):
    shared = {"env": {"name": "linear"}, "rounds": 200, "seeds": 2}
    both = train(tmp_path / "both", agent="neural", sweep={"agent.lr": [1e30, 0.005]}, **shared)
    assert both.results["diverged"].tolist() == [2, 0]
    assert both.results["regret"][1] == train(tmp_path / "one", agent="neural", **shared).results["regret"][0]


def test_uniform_regret_is_the_gap_in_expected_reward_and_is_logged(tmp_path):
    run = train(tmp_path, agent="uniform", rounds=1000, seeds=50)
    metrics = run.summary["best"]["metrics"]
    assert metrics["regret"] == pytest.approx(1000 * (0.6 - 0.4), rel=0.015)
    assert metrics["regret_low"] < metrics["regret"] < metrics["regret_high"]
    [folder] = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert (events.Scalars("regret")[-1].step, events.Scalars("regret")[-1].value) == (
        1000,
        pytest.approx(metrics["regret"]),
    )
    assert events.Scalars("spread/regret")[-1].value == pytest.approx(run.members["regret"].std(ddof=0))


def test_the_linear_model_beats_the_table_only_while_rewards_are_linear(tmp_path):
    options = {"overrides": ["seeds=20", "report=false"]}
    linucb, _, ucb, _ = fa_torch.train(CONFIGS / "ads.yaml", tmp_path / "a", **options).results.itertuples()
    assert linucb.regret_high < ucb.regret_low / 2
    linucb, ucb, product = fa_torch.train(
        CONFIGS / "ads_nonlinear.yaml", tmp_path / "b", **options
    ).results.itertuples()
    assert linucb.regret_low > 2 * max(ucb.regret_high, product.regret_high)


def test_on_a_table_regret_counts_mistakes_and_the_saved_agent_knows_its_columns(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(1e6, 10, 300), "colour": rng.choice(["red", "blue"], 300)})
    frame["label"] = np.where(frame["colour"] == "red", "=stop", np.where(frame["size"] > 1e6, "big", "small"))
    frame.loc[:9, "size"] = np.nan
    run = train(tmp_path, frame, env={"target": "label"}, rounds=2000, sweep={"agent.name": ["uniform", "neural"]})
    assert run.results["regret"].tolist() == pytest.approx((2000 * (1 - run.results["reward"])).tolist())
    bandit = fa_torch.load(tmp_path)
    for size, colour, label in [(1e6, "red", "=stop"), (1e6 + 15, "blue", "big"), (1e6 - 15, "blue", "small")]:
        assert bandit.probabilities({"size": size, "colour": colour})[label] > 0.9


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": {"name": "linear"}, "agent": "ucb"}, "finite set of contexts"),
        ({"env": {"name": "table"}}, "env.target is required"),
        ({"env": {"target": "y"}}, "env.path is required"),
        ({"agent": {"name": "linucb", "lr": 0.1}}, "agent.lr.*would not be used"),
        ({"env": {"name": "linear", "features": 100}, "agent": {"degree": 2}}, "agent.degree: 2 on 100 inputs"),
        ({"agent": {"name": "neural", "hidden": [10**6, 10**6]}}, "agent.hidden"),
        ({"agent": "neural", "rounds": 3}, "before the first update"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "n_columns", "label", "rounds", "most"),
    [  # Vowpal Wabbit's best explorer makes 43, 517, 7,112 and 1,608 mistakes.
        ("agaricus-lepiota.data", 23, 0, 8124, 43),
        ("shuttle.trn", 10, 9, 10_000, 517 / 2),
        ("letter-recognition.data", 17, 0, 10_000, 7112 / 2),
        ("adult.data", 15, 14, 10_000, 1608 * 1.02),
    ],
)
def test_the_default_network_matches_or_halves_vowpal_wabbits_mistakes(
    tmp_path, reference, file, n_columns, label, rounds, most
):
    env = {"path": reference / "bandit" / file, "columns": [f"c{i}" for i in range(n_columns)], "target": f"c{label}"}
    assert train(tmp_path, env=env, agent="neural", rounds=rounds, seeds=10).results["regret"][0] <= most
