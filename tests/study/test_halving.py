"""Successive halving stops the losers, and changes nothing for those that finish."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.errors import Interrupted
from fa_torch.study.halving import rung_shares, survivors
from fa_torch.study.status import status
from fa_torch.td.task import TDTask

RATES = {"log": [1e-5, 1e-1], "count": 27}
NETWORK = {
    "task": "regression",
    "data": {"name": "polynomial", "size": 150, "coefficients": [0, 5]},
    "model": {"name": "mlp", "hidden": [8]},
    "fit": {"epochs": 30},
    "sweep": {"fit.lr": RATES},
    "report": False,
}
AGENTS = {
    "bandit": {
        "env": "ads",
        "rounds": 400,
        "agent": "linucb",
        "sweep": {"agent.epsilon": {"log": [0.05, 1], "count": 9}},
    },
    "td": {"env": "random_walk", "episodes": 20, "sweep": {"agent.lr": {"log": [1e-4, 0.3], "count": 9}}},
}


def finished_members(run):
    settings = np.flatnonzero(run.results.stopped_at.isna())
    return settings, run.members[run.members.setting.isin(settings)].reset_index(drop=True)


def assert_finishers_equal_the_full_study(raced, full):
    settings, members = finished_members(raced)
    assert 0 < len(settings) < len(full.results)
    expected = full.members[full.members.setting.isin(settings)].reset_index(drop=True)
    pd.testing.assert_frame_equal(members, expected, check_exact=True)
    assert sorted(raced.results["rank"][settings]) == list(range(1, len(settings) + 1))


def test_the_cuts_leave_about_three_of_81_settings():
    assert rung_shares(81, 3) == pytest.approx([1 / 27, 1 / 9, 1 / 3])
    assert rung_shares(2, 3) == pytest.approx([1 / 3]) and rung_shares(1, 3) == rung_shares(81, None) == []


def test_a_setting_within_the_noise_of_the_cut_goes_on_and_one_beyond_it_does_not():
    # The best two differ by 1 and by -1, so a difference has a standard error of 1, with t(1 df, 90%) = 3.08.
    members = np.array([[1.0, 10], [0, 11], [3.0, 14.0], [3.2, 14.2], [np.nan, 0], [-1, 40]])
    assert survivors(members.mean(axis=1), members, 2).tolist() == [True, True, True, False, False, True]


@pytest.mark.parametrize(
    "fit",
    [
        {},
        {"schedule": "cosine", "average": 0.9},
        {"patience": 5, "restarts": 2, "restart_epochs": 8},
        {"method": "sgd", "momentum": 0.5, "grad_tol": 0.3},
    ],
    ids=str,
)
def test_networks_that_finish_are_those_of_the_full_study(train, fit):
    config = NETWORK | {"fit": NETWORK["fit"] | fit}
    assert_finishers_equal_the_full_study(train(**config, search={"halving": 3}), train(**config))


def test_a_users_optimiser_and_scheduler_go_on_where_they_paused(train):
    own = {
        "optimizer": {"factory": "torch.optim:RMSprop"},
        "scheduler": {"factory": "torch.optim.lr_scheduler:StepLR", "kwargs": {"step_size": 2}},
    }
    config = NETWORK | {"fit": {"epochs": 6, "batch_size": 64} | own, "sweep": {"fit.lr": [1e-6, 1e-5, 0.01, 0.011]}}
    config["validation"] = {"folds": 3}
    assert_finishers_equal_the_full_study(train(**config, search={"halving": 2}), train(**config))


def test_members_change_stacks_though_only_a_later_fold_has_a_rare_category(train, houses):
    houses.loc[:5, "town"] = "Deal"
    houses.loc[6:11, "town"] = "Ely"
    config = NETWORK | {"data": {"target": "price"}, "frame": houses}
    assert_finishers_equal_the_full_study(train(**config, search={"halving": 3}), train(**config))


def test_stopped_at_is_the_share_of_the_epochs_that_a_setting_trained(train):
    run = train(**NETWORK, search={"halving": 3})
    shares = run.members.groupby("setting").epochs.sum() / (5 * 30)
    np.testing.assert_allclose(run.results.stopped_at.fillna(1), shares)
    assert shares.mean() < 0.5 and run.summary["members"] == len(run.members)


@pytest.mark.parametrize("task", AGENTS)
def test_agents_race_by_seeds(train, task):
    raced, full = (train(task, **AGENTS[task], seeds=12, search=search) for search in ({"halving": 3}, {}))
    assert_finishers_equal_the_full_study(raced, full)
    assert set(raced.members.groupby("setting").size()) <= {4, 7, 12}
    assert raced.summary["best"]["setting"] == full.summary["best"]["setting"] and fa_torch.load(raced)


def test_if_every_survivor_diverges_late_a_stopped_setting_goes_on_and_wins(train, monkeypatch):
    score = TDTask.score

    def late_divergence(task, finished):
        diverged = np.array([member.seed == 11 and member.setting > 2 for member in task.members])
        return replace(score(task, finished), diverged=diverged)

    monkeypatch.setattr(TDTask, "score", late_divergence)
    results = train("td", **AGENTS["td"], seeds=12, search={"halving": 3}).results
    assert results["rank"][2] == 1 and np.isnan(results.stopped_at[2])


def test_a_seed_that_a_stopped_setting_never_trained_is_refused(train):
    run = train("td", **AGENTS["td"], seeds=12, search={"halving": 3})
    assert fa_torch.load(run, setting=0, seed=3).seed == 3
    with pytest.raises(ValueError, match="The seeds are 0 to 3"):
        fa_torch.load(run, setting=0, seed=4)


def test_exact_fits_race_by_folds_and_not_against_networks(train):
    sweep = [
        {"fit.l2": [1e-3, 1e-2, 100, 1000, 1e4, 1e5]},
        {"model": [{"name": "mlp", "hidden": [4]}], "fit.epochs": [9]},
    ]
    run = train(
        data={"name": "polynomial", "size": 500, "coefficients": [0, 5]},
        sweep=sweep,
        validation={"folds": 9},
        search={"halving": 3},
    )
    np.testing.assert_allclose(run.results.stopped_at, [np.nan, np.nan, *[1 / 3] * 4, np.nan])


def test_settings_that_are_alike_all_finish(train):
    run = train(**NETWORK | {"sweep": {"fit.clip_norm": [1e6, 1e7, 1e8, 1e9]}}, search={"halving": 3})
    assert run.results.stopped_at.isna().all()


def test_policies_have_nothing_to_race_and_the_headline_says_so(train):
    sweep = {"policy.action": ["ad0", "ad1", "ad2"]}
    run = train("offpolicy", data="ads", policy="constant", sweep=sweep, search={"halving": 3})
    assert run.results.stopped_at.isna().all() and "too few of those" in (run.path / "report.json").read_text()


def test_the_test_rows_play_no_part(train, houses, tmp_path):
    def run(scale):
        houses[:40].assign(price=houses.price * scale, area=houses.area + 0.01).to_csv(
            tmp_path / "test.csv", index=False
        )
        config = {"data": {"target": "price"}, "frame": houses, "validation": {"test": tmp_path / "test.csv"}}
        return train(**NETWORK | config, search={"halving": 3}).members

    pd.testing.assert_frame_equal(run(1), run(-5), check_exact=True)


def test_stopping_again_and_again_changes_no_result(train, tmp_path, stopper, small_slices):
    config = NETWORK | {"search": {"halving": 3}, "fit": {"epochs": 9}}
    whole, folder, stops = train(**config), tmp_path / "stopped", 0
    while not (folder / "summary.json").exists():
        try:
            fa_torch.train(config, folder, listener=stopper(17))
        except Interrupted:
            stops += 1
            assert "unfinished" in status(folder)
    assert stops > 3 and (folder / "members.csv").read_bytes() == (whole.path / "members.csv").read_bytes()


def test_on_pure_noise_the_winner_of_500_samples_scores_at_chance(train):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1200, 5))).add_prefix("x").assign(y=rng.integers(0, 2, 1200))
    config = {
        "data": {"target": "y"},
        "fit": {"epochs": 9},
        "sweep": {"fit.lr": {"log": [1e-4, 0.3]}, "fit.weight_decay": {"uniform": [0, 1]}},
        "search": {"samples": 500, "halving": 3},
        "validation": {"test_fraction": 0.8},
        "select": "valid_accuracy",
    }
    metrics = train("classification", frame, model=NETWORK["model"], **config).summary["best"]["metrics"]
    assert abs(metrics["test_accuracy"] - 0.5) < 2.6 * 0.5 / 960**0.5  # The 99% range of a fair coin.
    assert metrics["valid_accuracy"] > metrics["test_accuracy"]
