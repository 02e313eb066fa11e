"""What a study keeps apart from its training rows, and what it says about that."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.api import make_task
from fa_torch.config.study import Setting, read_study
from fa_torch.data.splits import EVERY_ROW, NON_TEST
from fa_torch.study.runner import prepare
from fa_torch.supervised.methods.fold_tables import fold_table


def noise(n_rows, width=6, seed=0):
    return (
        pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, width + 1)))
        .add_prefix("x")
        .rename(columns={"x0": "y"})
    )


def copied(n_rows=60, times=3, width=6):
    frame = noise(n_rows, width)
    return frame.loc[np.arange(n_rows * times) % n_rows].reset_index(drop=True).assign(id=range(n_rows * times))


def task_for(frame, drop=(), **config):
    return make_task(read_study({"task": "regression", "data": {"target": "y", "drop": list(drop)}, **config}), frame)


def said(run):
    return json.dumps(json.loads((run.path / "report.json").read_text()), ensure_ascii=False)


@pytest.mark.parametrize("validation", [{}, {"folds": "loo"}, {"group": "few"}, {"group": "many"}, {"time": "id"}])
def test_copies_cross_no_fold_test_or_patience_split(validation):
    frame = copied().assign(few=np.arange(180) // 18, many=np.arange(180) // 2)
    drop = {"id", "few", "many"} - set(validation.values())
    config = {"model": {"name": "mlp"}, "fit": {"patience": 2}, "validation": {"test_fraction": 0.2, **validation}}
    task = task_for(frame, drop, **config)
    splits = task.specs[0].splits
    for spec in task.specs:
        sides = [set(rows % 60) for rows in (*fold_table(spec).rows, splits.test)]
        assert all(sides) and sum(map(len, sides)) == len(set().union(*sides))
    assert len(splits.train(EVERY_ROW)) == 180


def test_leave_one_out_leaves_out_all_copies_and_the_run_counts_them(train):
    config = {"frame": copied(20, 3, 15), "data": {"target": "y", "drop": "id"}}
    run = train(validation={"folds": "loo"}, **config)
    once = train(frame=noise(20, 15), data={"target": "y"}, validation={"folds": "loo"})
    assert run.results.valid_mse[0] == pytest.approx(once.results.valid_mse[0])
    assert run.summary["copies"] == 40 and "40 rows are copies" in said(run)
    assert (
        train(validation={"folds": "loo", "copies": "split"}, **config).results.valid_mse[0]
        < run.results.valid_mse[0] / 3
    )


def test_leave_one_out_on_many_rows_keeps_its_closed_form(train):
    run, once = (
        train(frame=frame, data={"target": "y"}, validation={"folds": "loo"})
        for frame in (copied(1200, 2).drop(columns="id"), noise(1200))
    )
    assert len(run.members) == 1 and run.results.valid_mse[0] == pytest.approx(once.results.valid_mse[0])


def test_settings_share_splits_though_only_some_drop_the_id():
    task = make_task(
        read_study({"task": "regression", "data": {"target": "y"}, "sweep": {"data.drop": [[], ["id"]]}}), copied()
    )
    assert np.array_equal(task.specs[0].splits.part, task.specs[-1].splits.part)


@pytest.mark.parametrize("n_rows", [60, 400, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_rows_of_a_few_categories_are_no_copies(n_rows, seed):
    rng = np.random.default_rng(seed)
    town, size = rng.choice(8, n_rows, p=np.arange(1, 9) / 36), rng.integers(3, size=n_rows)
    frame = pd.DataFrame({"town": town, "north": rng.normal(size=8)[town], "county": town // 2, "size": size})
    frame = frame.join(pd.get_dummies(size, dtype=int).add_prefix("s")).assign(
        y=(town + size + rng.integers(2, size=n_rows)) // 4
    )
    assert task_for(frame).specs[0].prepared.copies is None


def test_a_run_from_before_copies_were_kept_together_goes_on_with_its_splits():
    task = task_for(copied(), ["id"])
    before = task_for(copied(), ["id"], validation={"copies": "split"})
    keys = task.settings[0].values().keys()
    resumed = task.as_started(keys - {"validation.copies", "validation.test_overlap"})
    assert np.array_equal(resumed.specs[0].splits.part, before.specs[0].splits.part)
    assert resumed.fingerprint == before.fingerprint != task.fingerprint and task.as_started(keys) is task


@pytest.mark.parametrize("kind", ["copies", "group", "time"])
def test_a_test_file_is_scored_without_the_rows_that_overlap_training(train, tmp_path, kind):
    frame = noise(130).round(4).assign(key=range(130), word=["a", "b"] * 64 + ["A0", "b"])
    overlapping = frame[:10] if kind == "copies" else frame[:10].assign(y=9.0)
    pd.concat([overlapping, frame[100:]]).to_csv(tmp_path / "test.csv", index=False)
    frame[100:].to_csv(tmp_path / "clean.csv", index=False)

    def tested(name, **more):
        more |= {} if kind == "copies" else {kind: "key"}
        return train(frame=frame[:100], data={"target": "y"}, validation={"test": tmp_path / name, **more})

    run = tested("test.csv")
    assert run.summary["best"]["metrics"] == tested("clean.csv").summary["best"]["metrics"]
    assert "leaves out 10 of its 40 rows" in said(run)
    assert tested("test.csv", test_overlap="score").summary["test_rows"] == 40


def test_time_and_group_together_score_new_groups_later(train):
    shop, day = np.divmod(np.arange(1200), 40)
    frame = noise(1200).assign(shop=shop, day=np.where(np.arange(1200) % 100, day, np.nan))
    validation = {"group": "shop", "time": "day", "test_fraction": 0.2}
    run = train(frame=frame, data={"target": "y"}, validation=validation)
    assert "a new shop at a later day" in said(run) and "12 rows have no day" in said(run)
    splits, x = task_for(frame, validation=validation).specs[0].splits, frame.drop(columns=["y", "shop"])
    rows = pd.read_csv(run.path / "out_of_fold.csv")
    for fold in range(5):
        trained, valid = splits.train(fold), splits.valid(fold)
        design = np.column_stack([np.ones(1200), x])
        weights = np.linalg.lstsq(design[trained], frame.y[trained])[0]
        assert rows.prediction[rows.fold == fold].to_numpy() == pytest.approx(design[valid] @ weights)
    assert frame.day[splits.train(NON_TEST)].notna().all()
    validation["test_fraction"] = 0
    splits = task_for(frame, validation=validation).specs[0].splits
    errors = np.concatenate([frame.y[splits.valid(f)] - frame.y[splits.train(f)].mean() for f in range(5)])
    baseline = train(frame=frame, data={"target": "y"}, validation=validation).summary["baseline"]
    assert baseline["mse"] == pytest.approx(np.square(errors).mean())


def test_the_headline_names_a_code_for_missing_that_the_config_lacks(train):
    frame = noise(200)
    frame.loc[::10, "x1"] = -200
    assert "-200 looks like a code for missing in x1" in said(train(frame=frame, data={"target": "y"}))
    assert "code for missing" not in said(train(frame=frame, data={"target": "y", "missing": -200}))


def test_a_fold_that_diverged_is_not_among_the_validated_rows(train):
    frame = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40) >= 20})
    frame.loc[0, "y"] = True  # Without this row, the classes are separable and have no best fit.
    run = train("classification", frame, data={"target": "y"}, fit={"l2": 0})
    rows = pd.read_csv(run.path / "out_of_fold.csv")
    assert run.summary["diverged"] == 1 and len(rows) == 32 and 1 not in set(rows.row)
    assert "cross-validation on 32 rows" in said(run)


@pytest.mark.parametrize("out", ["runs/regression-1", None])
def test_an_unfinished_run_from_before_that_key_resumes_with_its_splits(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    config = {"task": "regression", "data": {"target": "y", "drop": "id"}, "report": False}
    whole = fa_torch.train(config | {"validation": {"copies": "split"}}, "whole", data=copied())
    earlier, folder = task_for(copied(), ["id"], validation={"copies": "split"}), Path("runs/regression-1")
    new_keys = {"validation.copies", "validation.test_overlap"}
    earlier.study.identity.pop("validation.copies")
    with monkeypatch.context() as patch:
        values = Setting.values
        patch.setattr(Setting, "values", lambda self: {k: v for k, v in values(self).items() if k not in new_keys})
        folder.mkdir(parents=True)
        prepare(earlier, folder, 1)
    resumed = fa_torch.train(config, out, data=copied())
    assert resumed.path == folder and resumed.members.equals(whole.members)
