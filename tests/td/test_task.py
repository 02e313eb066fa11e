"""What a study reports, saves and refuses."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fa_torch


@pytest.mark.parametrize(("length", "count"), [("episodes", 1), ("episodes", 2), ("episodes", 1005), ("steps", 1005)])
def test_returns_are_means_over_all_episodes_and_over_the_last_tenth(train, own, length, count):
    metrics = train(env={"factory": own("Counter")}, greedy_episodes=3, **{length: count}).summary["best"]["metrics"]
    assert metrics["return"] == pytest.approx((1 + count) / 2)
    assert metrics["final_return"] == pytest.approx(np.arange(1, count + 1)[-int(np.ceil(count / 10)) :].mean())
    assert (metrics["episode_steps"], metrics["greedy_return"]) == (1, count + 2)


def test_the_last_tenth_of_many_episodes_is_found_in_fixed_memory(train, own):
    run = train(env={"factory": own("Counter")}, steps=20_001)
    assert run.results.final_return[0] == pytest.approx(19_001, abs=20)


@pytest.mark.parametrize(("schedule", "middle"), [("linear", 0.52), ("geometric", 0.2)])
def test_exploration_follows_its_schedule_and_greedy_episodes_have_none(train, own, schedule, middle):
    agent = {"name": "q", "discount": 0, "lr": 0.02, "epsilon": 1, "final_epsilon": 0.04, "schedule": schedule}
    run = train(env={"factory": own("Maze")}, agent=agent, steps=40_000, greedy_episodes=50)
    states, actions = np.array(sys.modules["environments_of_a_user"].SEEN[-1])[:, :2].T
    strays = actions != fa_torch.load(run).act(states) + 1
    shares = [strays[9000:11_000].mean(), strays[20_000:40_000].mean()]
    assert shares == pytest.approx([middle * 2 / 3, 0.04 * 2 / 3], abs=0.03)
    assert len(strays) > 40_050 and not strays[40_000:].any()


def test_keep_best_ends_with_the_weights_of_the_best_trial(train, own):
    run = train(env={"factory": own("Peak")}, agent={"lr": 1}, episodes=20, keep_best=4, greedy_episodes=1)
    # Episodes 6, 12, 18 and 24 are trials, and 25 gives greedy_return. With α = 1 the value is the last reward.
    assert (fa_torch.load(run).value(0), run.results.greedy_return[0]) == (-1, -13)
    assert run.results["return"][0] == np.mean([-abs(k - 12) for k in range(1, 24) if k % 6])


def test_the_default_step_size_is_a_tenth_over_the_squared_norm(train):
    default, given = (train(env="mountain_car", agent={"lr": lr}, episodes=2) for lr in (None, 0.1 / 8))
    pd.testing.assert_frame_equal(default.members, given.members)
    default, given = (train(env="baird", agent={"lr": lr}, steps=50) for lr in (None, 0.1 / 5))
    pd.testing.assert_frame_equal(default.members, given.members)


def test_an_episode_that_never_ends_stops_its_member(train, own):
    run = train(env={"factory": own("Treadmill")}, give_up_steps=500)
    assert (run.summary["stalled"], run.summary["steps"], run.members.diverged[0]) == (1, 500, 1)
    assert "env.max_episode_steps" in json.loads((run.path / "report.json").read_text())["headline"][0]


def test_a_task_without_an_end_counts_as_one_episode_and_greedy_ones_are_cut(train, own):
    run = train(env={"factory": own("Treadmill")}, steps=40, greedy_steps=7)
    assert run.members[["return", "final_return", "greedy_return"]].iloc[0].tolist() == [40, 40, 7]


def test_large_rewards_are_not_taken_for_divergence(train, own):
    run = train(env={"factory": own("Treadmill"), "kwargs": {"pay": 1e12}}, agent={"discount": 0.5}, steps=1000)
    assert fa_torch.load(run).value(0) == pytest.approx(2e12) and run.summary["diverged"] == 0


def test_a_study_in_which_everything_diverges_still_reports(train):
    run = train(env="baird", steps=20_000, seeds=2, report=True)
    assert run.summary["diverged"] == 2 and "Every member diverged" in (run.path / "report.html").read_text()
    with pytest.warns(UserWarning, match="diverged"):
        assert fa_torch.load(run).value(1) > 1000


def test_curves_reach_the_parquet_file_tensorboard_and_the_report(train):
    run = train(env="mountain_car", episodes=20, seeds=3, sweep={"agent.lr": [0.01, 0.03, 0.06]}, report=True)
    curves = pd.read_parquet(run.path / "curves.parquet")
    lengths = curves[curves.tag == "episode_steps"]
    assert_allclose(lengths.groupby(["setting", "seed"]).value.mean(), run.members.episode_steps)
    events = EventAccumulator(str(next((run.path / "tensorboard").glob("0_*")))).Reload()
    logged = [event.value for event in events.Scalars("episode_steps")]
    assert_allclose(logged, lengths[lengths.setting == 0].groupby("step").value.mean(), rtol=1e-6)
    assert {"return", "td_error", "spread/return"} <= set(events.Tags()["scalars"])
    assert {"value.png", "sweep_0.png", "curve_return.png"} <= {path.name for path in (run.path / "figures").iterdir()}


def test_the_saved_config_reproduces_the_run(train, tmp_path):
    sweep = {"model": ["linear", {"name": "mlp", "hidden": 4}], "agent.name": ["sarsa", "q"]}
    run = train(env="cart_pole", steps=200, sweep=sweep)
    pd.testing.assert_frame_equal(fa_torch.train(run.path / "config.yaml", tmp_path / "again").members, run.members)


def test_load_picks_a_setting_and_a_seed(train):
    run = train(episodes=100, seed=5, seeds=2, sweep={"agent.lr": [1e-4, 0.1]})
    assert (fa_torch.load(run).setting, fa_torch.load(run).seed) == ({"agent.lr": 0.1}, 5)
    alone = fa_torch.load(train(episodes=100, seed=6, agent={"lr": 1e-4})).weights
    for setting in (0, {"agent.lr": 1e-4}):
        assert fa_torch.load(run, setting=setting, seed=6).weights.tolist() == alone.tolist()
    for choice, message in [({"seed": 0}, "5 to 6"), ({"setting": 2}, "0 to 1"), ({"setting": {"lr": 1}}, "matches 0")]:
        with pytest.raises(ValueError, match=message):
            fa_torch.load(run, **choice)
    for state in (0, 20, 1.5, np.nan, "left"):
        with pytest.raises(ValueError, match="state"):
            fa_torch.load(run).value(state)
    with pytest.raises(ValueError, match="only predicts"):
        fa_torch.load(run).act(1)


def test_a_loaded_agent_drives_gymnasiums_car_up_the_hill(train):
    import gymnasium

    agent = fa_torch.load(train(env="mountain_car", agent={"lr": 0.05, "trace_decay": 0.9, "trace": "replacing"}))
    env, terminated, truncated = gymnasium.make("MountainCar-v0"), False, False
    state = first = env.reset(seed=0)[0]
    while not (terminated or truncated):
        state, _, terminated, truncated, _ = env.step(agent.act(state))
    assert terminated and -200 < agent.value(first) < -80
    assert agent.value(first[None]).tolist() == agent.value([first, state])[:1].tolist() == [agent.value(first)]
    with pytest.raises(ValueError, match="2 numbers"):
        agent.act([0, 0, 0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"episodes": 5, "steps": 5}, "both given"),
        ({"env": "baird", "episodes": 5}, "never end"),
        ({"env": "cart_pole", "keep_best": 2, "greedy_episodes": 0}, "needs greedy_episodes"),
        ({"agent": "sarsa"}, "offers no choice"),
        ({"agent": {"epsilon": 0.2}}, "only predicts"),
        ({"env": "gymnasium"}, "env.id"),
        ({"env": "table"}, "env.path"),
        ({"env": {"name": "boyan", "states": 5}}, "env.states: 5 would not be used"),
        ({"model": "mlp", "agent": "lstd"}, "needs model.name: linear"),
        ({"model": "mlp", "agent": {"trace_decay": 0.5}}, "must be 0"),
        ({"model": "mlp", "steps": 10}, "before the first update"),
        ({"agent": {"replay": {"every": 2}}}, "model.name is mlp"),
        ({"env": "baird", "agent": {"trace": "true_online"}}, "importance ratios"),
        ({"features": "fourier", "agent": {"trace": "replacing"}}, "0 or 1"),
        ({"agent": {"final_lr": 0, "schedule": "geometric"}}, "agent.final_lr: 0"),
        ({"env": "cart_pole", "agent": "lstd"}, "at most 5,000 features"),
        ({"env": "cart_pole", "features": {"tiles": 10**9}}, "features.tiles: 1000000000"),
        ({"env": "cart_pole", "features": {"name": "fourier", "order": 999}}, "features.order: 999"),
        ({"env": "cart_pole", "features": {"tiles": 30}, "seeds": 10**5}, "GB"),
        ({"env": "cart_pole", "model": {"name": "mlp", "hidden": [10**6, 10**6]}}, "model.hidden"),
        ({"env": "mountain_car", "features": {"low": [0, 0, 0]}}, "a state has 2"),
        ({"env": "mountain_car", "features": {"low": 1}}, "should be below"),
        ({"sweep": [{"episodes": [5]}, {"steps": [5]}]}, "episodes and others for steps"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(train, keys, message):
    with pytest.raises(ValueError, match=message):
        train(**keys)


def test_an_agent_that_predicts_accepts_an_epsilon_of_zero(train):
    plain, given = (train(agent={"name": "td", **keys}, episodes=5) for keys in ({}, {"epsilon": 0}))
    assert given.results.equals(plain.results)


def test_an_override_of_steps_replaces_episodes(shipped):
    assert shipped("mountain_car", "steps=300", "seeds=1").summary["steps"] == 3 * 300
