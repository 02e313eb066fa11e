"""`search.minutes`, on a clock that runs by the rows that are trained."""

import time

import pytest

import fa_torch
from fa_torch.config import text
from fa_torch.errors import Interrupted
from fa_torch.training import batches
from fa_torch.training.engines.numba.engine import NumbaEngine

STUDY = {
    "task": "regression",
    "data": {"name": "polynomial", "size": 125},
    "model": {"name": "mlp", "hidden": [4]},
    "fit": {"epochs": 10},
    "sweep": {"fit.lr": {"log": [1e-4, 0.1]}},
    "search": {"minutes": 1},
    "report": False,
}


@pytest.fixture
def clock(monkeypatch):
    """A setting of STUDY trains on 4,000 rows in all, which take two seconds."""
    now, train = [0.0], NumbaEngine.train

    def timed(engine, tables, rows, lr):
        now[0] += int((rows >= 0).sum()) / 2000
        train(engine, tables, rows, lr)

    monkeypatch.setattr(NumbaEngine, "train", timed)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    monkeypatch.setattr(batches, "_PLANNED_ROWS", 2000)
    return now


def assert_repeats(run, folder):
    assert text.read(run.path / "config.yaml")["search"].get("minutes") is None
    again = fa_torch.train(run.path / "config.yaml", folder)
    for name in ("members.csv", "results.csv", "model/weights.safetensors"):
        assert (again.path / name).read_bytes() == (run.path / name).read_bytes()


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["search.halving=3"],
        ["sweep.fit.lr={log: [1e-4, 0.1], count: 50}"],
        ["sweep=[{fit.lr: {log: [1e-4, 0.1], count: 40}}, {model.name: [linear]}]"],
        ["sweep.fit.epochs=[2, 2, 2, 60]"],
        ["fit.epochs=1000"],
    ],
    ids=str,
)
def test_the_run_ends_in_about_that_time_and_its_config_repeats_it(tmp_path, clock, overrides):
    run = fa_torch.train(STUDY, tmp_path / "run", overrides=overrides)
    assert 40 <= clock[0] <= 66
    assert_repeats(run, tmp_path / "again")
    assert fa_torch.train(STUDY, run.path, overrides=overrides).summary == run.summary
    assert fa_torch.train(run.path / "config.yaml", run.path).summary == run.summary


def test_samples_are_an_upper_limit(tmp_path, clock):
    run = fa_torch.train(STUDY, tmp_path, overrides=["search.samples=5"])
    assert run.summary["settings"] == 5 and clock[0] < 15


def test_a_resumed_run_gets_only_the_time_that_was_left(tmp_path, clock, stopper):
    with pytest.raises(Interrupted):
        fa_torch.train(STUDY, tmp_path / "run", listener=stopper(60))
    assert 15 < clock[0] < 45
    clock[0] += 1000
    run = fa_torch.train(STUDY, tmp_path / "run")
    assert 1040 <= clock[0] <= 1066
    assert_repeats(run, tmp_path / "again")


def test_a_study_that_a_budget_ended_grows_by_samples(tmp_path, clock):
    fa_torch.train(STUDY, tmp_path / "run")
    larger = STUDY | {"search": {"samples": 40}}
    grown, whole = (fa_torch.train(larger, tmp_path / name) for name in ("run", "whole"))
    assert grown.members.equals(whole.members)


@pytest.mark.parametrize(
    "config",
    [
        {"task": "bandit", "env": "ads", "rounds": 50, "sweep": {"agent.alpha": {"log": [0.1, 3]}}},
        {"task": "td", "env": "random_walk", "episodes": 5, "sweep": {"agent.lr": {"log": [0.01, 0.3]}}},
        {"task": "regression", "data": "polynomial", "sweep": {"fit.l2": {"log": [0.01, 3]}}},
        {"task": "offpolicy", "data": "ads", "policy": "constant", "sweep": {"policy.action": ["ad0", "ad1", "ad2"]}},
    ],
    ids=lambda config: config["task"],
)
def test_every_task_takes_a_budget(tmp_path, config):
    search = {"minutes": 10} | ({} if config["task"] == "offpolicy" else {"samples": 20})
    run = fa_torch.train(config | {"search": search, "report": False}, tmp_path / "run")
    assert run.summary["settings"] == search.get("samples", 3)
    assert (fa_torch.train(run.path / "config.yaml", tmp_path / "b").path / "members.csv").read_bytes() == (
        run.path / "members.csv"
    ).read_bytes()
