import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fa_torch.report.elements import read_page
from fa_torch.study import halving
from fa_torch.study.comparison import compare
from fa_torch.study.folder import Run
from fa_torch.supervised.methods import exact

ADS = {"task": "bandit", "rounds": 200, "seeds": 6}
AGENTS = {"agent.name": ["uniform", "ucb"]}


@pytest.fixture
def line():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 2)), columns=["a", "b"])
    return frame.assign(y=frame.a + rng.normal(size=60))


def interval(differences, inflation=1.0):
    error = inflation**0.5 * stats.sem(differences)
    return stats.t.interval(0.95, len(differences) - 1, np.mean(differences), error)


def losers_interval(run):
    return tuple(run.results.sort_values("rank").iloc[1][["difference_low", "difference_high"]])


def member_differences(run, metric, by):
    table = run.members.pivot_table(metric, by, "setting")
    winner = run.summary["best"]["index"]
    return table[1 - winner] - table[winner]


def headline(run):
    return " ".join(read_page(run.path).headline)


def test_bandits_are_paired_over_seeds(train):
    run = train(**ADS, sweep=AGENTS)
    assert losers_interval(run) == pytest.approx(interval(member_differences(run, "regret", "seed")))
    assert "Paired over 6 seeds, the best beats the other setting" in headline(run) and run.summary["tied"] == []


def test_folds_are_paired_with_the_correction_for_their_overlap(train, line):
    run = train(frame=line, data={"target": "y"}, validation={"folds": 5, "test_fraction": 0}, sweep={"fit.l2": [0, 2]})
    assert losers_interval(run) == pytest.approx(interval(member_differences(run, "valid_mse", "fold"), 1 + 5 / 4))


@pytest.mark.parametrize("select", ["valid_mse", "valid_r2"])
def test_closed_form_leave_one_out_is_paired_over_rows(train, line, select):
    x, y = np.column_stack([np.ones(60), line.a, line.b]), line.y.to_numpy()
    errors = [
        [(y[i] - own[i] @ np.linalg.lstsq(np.delete(own, i, 0), np.delete(y, i))[0]) ** 2 for i in range(60)]
        for own in (x[:, :2], x[:, ::2])
    ]
    validation, sweep = {"folds": "loo", "test_fraction": 0}, {"data.drop": [["b"], ["a"]]}
    run = train(frame=line, data={"target": "y"}, validation=validation, sweep=sweep, select=select)
    scale = 1 if select == "valid_mse" else -1 / y.var()
    assert losers_interval(run) == pytest.approx(interval(scale * np.subtract(*errors[::-1]), 1 + 60 / 59))


def test_leave_one_out_pairs_the_same_blocks_however_the_rows_are_chunked(train, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 3)), columns=["a", "b", "y"])
    config = {"data": {"target": "y"}, "validation": {"folds": "loo"}, "sweep": {"fit.l2": [0, 2]}}
    whole = losers_interval(train(frame=frame, **config))
    monkeypatch.setattr("fa_torch.solvers.chunks.chunk_rows", lambda *_: 130)
    monkeypatch.setattr(exact, "_KEPT_OUTPUTS", 0)
    assert losers_interval(train(frame=frame, **config)) == pytest.approx(whole)


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"action": rng.choice(["a", "b"], 90), "reward": 1 * (rng.random(90) < 0.97), "propensity": 0.5}
    )


def test_policies_are_paired_over_logged_rounds_within_a_run_and_between_runs(train, log, tmp_path):
    policies = [{"name": "constant", "action": action} for action in "ab"]
    run = train("offpolicy", log, select="ips", sweep={"policy": policies})
    gains = 2 * log.reward * np.where(log.action == "a", 1, -1)
    low, high = interval(-np.sign(gains.mean()) * gains)
    assert losers_interval(run) == pytest.approx((low, high))
    assert "1 setting cannot be told from the best: policy=" in headline(run)
    assert run.results[["dr_high", "snips_high", "dm_high"]].max(axis=None) <= 1
    page = compare([train("offpolicy", log, select="ips", policy=own) for own in policies], tmp_path / "both.html")
    assert f"({low:.3g} to {high:+.3g})" in " ".join(page.ranking.rows[1])


def test_many_equal_settings_are_named_briefly(train):
    run = train(**ADS, agent={"name": "ucb"}, sweep={"agent.alpha": {"uniform": [1, 1.001]}}, search={"samples": 30})
    assert "29 settings cannot be told from the best" in headline(run) and len(read_page(run.path).headline[-1]) < 260
    assert sorted([run.summary["best"]["index"], *run.summary["tied"]]) == list(range(30))


def test_one_seed_gives_differences_without_intervals_and_says_so(train):
    run = train(**ADS | {"seeds": 1}, sweep=AGENTS)
    assert run.results["difference"].max() > 0 and run.results["difference_low"].isna().all()
    assert "No paired interval can be formed over one seed" in headline(run)


def test_a_stopped_setting_ranks_below_those_that_went_further_whatever_its_score(train, monkeypatch):
    race, stopped_at = halving.race, np.array([1 / 9, 1 / 3, np.nan])
    monkeypatch.setattr(halving, "race", lambda *given: race(*given)._replace(stopped_at=stopped_at))
    run = train(**ADS, agent={"name": "ucb"}, sweep={"agent.epsilon": [0, 0.5, 1]})
    assert run.results["regret"].is_monotonic_increasing and run.results["rank"].tolist() == [3, 2, 1]
    np.testing.assert_allclose(run.results["stopped_at"], stopped_at)
    page = read_page(run.path)
    assert [row[4] for row in page.ranking.rows] == ["best", "stopped at 33.3%", "stopped at 11.1%"]
    plots = {plot.name: plot for plot in page.exhibits}
    assert [series.x for series in plots["sweep_0"].series] == [[1], [0.5], [0], [1]]
    assert [series.y[0] for series in plots["stopped"].series] == pytest.approx([100, 100 / 3, 100 / 9, 100])


def test_the_report_draws_every_sample_against_each_key(train, line):
    sweep = {"fit.l2": {"log": [1e-3, 10]}, "data.standardize": [True, False]}
    run = train(frame=line, data={"target": "y"}, sweep=sweep, search={"samples": 8}, report=True)
    penalty, choice = (plot for plot in read_page(run.path).exhibits if plot.name.startswith("sweep_"))
    assert penalty.log_x and penalty.series[0].x == pytest.approx(run.results["fit.l2"].tolist())
    assert penalty.series[0].y == pytest.approx(run.results["valid_mse"].tolist())
    assert [choice.x_ticks[round(x)] == "true" for x in choice.series[0].x] == run.results["data.standardize"].tolist()
    assert (run.path / "figures" / "sweep_1.png").is_file()


@pytest.mark.parametrize(
    ("config", "bounds"),
    [
        ({"task": "bandit", "rounds": 6}, {"regret": (0, 6), "reward": (0, 1)}),
        ({"task": "td", "episodes": 3}, {"return": (-1, 1), "episode_steps": (1, np.inf), "td_error": (0, np.inf)}),
    ],
)
def test_no_interval_over_two_seeds_leaves_its_metrics_range(train, config, bounds):
    run = train(**config, seeds=2, seed=2)
    events = EventAccumulator(str(run.path / "tensorboard" / "0_default")).Reload()
    plots = {plot.y_label: plot for plot in read_page(run.path).exhibits if plot.name.startswith("curve_")}
    for name, (low, high) in bounds.items():
        ends = [run.summary["best"]["metrics"][name + end] for end in ("_low", "_high")]
        ends += [*plots[name].series[0].low, *plots[name].series[0].high]
        ends += [point.value for end in ("low", "high") for point in events.Scalars(f"interval/{name}/{end}")]
        assert min(ends) == low and max(ends) <= high


def test_runs_on_the_same_folds_differ_as_their_settings_would_in_one_study(train, line, tmp_path):
    for folds in (5, "loo"):
        config = {"frame": line, "data": {"target": "y"}, "validation": {"folds": folds, "test_fraction": 0}}
        low, high = losers_interval(train(**config, sweep={"fit.l2": [0, 20]}))
        runs = [train(**config, fit={"l2": penalty}) for penalty in (20, 0)]
        _, loser, winner = compare(runs, tmp_path / "both.html").ranking.rows[1]
        assert f"({low:+.3g} to {high:+.3g})" in loser and winner == "best"


def test_runs_are_paired_over_the_seeds_that_they_share(train, tmp_path):
    runs = [train(**ADS, agent={"name": "uniform"}), train(**ADS, seed=2, agent={"name": "ucb"})]
    page = compare(runs, tmp_path / "both.html")
    low, high = interval(runs[0].members.regret.to_numpy()[2:] - runs[1].members.regret.to_numpy()[:4])
    assert f"({low:+.3g} to {high:+.3g})" in page.ranking.rows[1][1] and "over 4 seeds" in page.headline[2]


def test_a_comparison_says_why_runs_cannot_be_paired(train, line, tmp_path):
    def table(frame=line, **config):
        return train(frame=frame, **{"data": {"target": "y"}, "validation": {"folds": 5, "test_fraction": 0}} | config)

    cases = {
        "differ in their folds": (table(), table(seed=1)),
        "differ in their rows": (table(), table(line[:50])),
        "differ in their targets": (table(), table(data={"target": "a"})),
        "it has no valid_mse": (table(), train(**ADS)),
        "differ in their rounds": (train(**ADS), train(**ADS | {"rounds": 50})),
        "share fewer than two seeds": (train(**ADS), train(**ADS, seed=5)),
    }
    for reason, runs in cases.items():
        assert reason in " ".join(compare(runs, tmp_path / "both.html").headline)


def test_released_runs_are_paired_or_the_reason_is_given(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "released" / "format_1" / "finished", tmp_path / "stored")
    cases = {
        "Paired over 2 folds": ("linear", "mlp", "polynomial"),
        "it has one seed": ("lints", "linucb"),
        "an earlier version": ("offpolicy", "offpolicy"),
    }
    for words, names in cases.items():
        assert words in " ".join(compare([Run(stored / name) for name in names], tmp_path / "all.html").headline)
