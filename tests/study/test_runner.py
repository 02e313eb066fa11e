import errno
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import fa_torch
from fa_torch.config import text
from fa_torch.errors import Interrupted
from fa_torch.storage import files
from fa_torch.study import folder as folders
from fa_torch.study.status import status
from fa_torch.supervised.task import SupervisedTask

STUDY = {
    "task": "regression",
    "data": {"name": "polynomial"},
    "fit": {"epochs": 6},
    "sweep": [{"model": [{"name": "mlp", "hidden": [4]}, {"name": "mlp", "hidden": [5]}]}, {"fit.l2": [0.1]}],
    "validation": {"folds": 3},
    "seeds": 2,
    "report": False,
}


def points(folder):
    found = []
    for path in sorted(folder.glob("tensorboard/**/events*")):
        events = LegacyEventFileLoader(str(path)).Load()
        found += [(path.parent.name, v.tag, e.step, v.simple_value) for e in events for v in e.summary.value]
    return sorted(found)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fa_torch.train(STUDY, tmp_path_factory.mktemp("whole"))


def test_the_run_folder_keeps_the_contract(whole):
    assert whole.summary["format"] == 1 and whole.summary["device"] == "cpu" and "torch" in whole.summary["versions"]
    assert {"model", "fit.l2", "valid_mse", "valid_mse_low", "train_r2_high", "diverged"} <= set(whole.results)
    assert whole.results["test_mse"].notna().tolist() == (whole.results["rank"] == 1).tolist()
    assert whole.members.groupby("setting").size().tolist() == [6, 6, 3] and {"seed", "fold"} <= set(whole.members)
    assert not {"report.html", "figures", "checkpoints"} & {path.name for path in whole.path.iterdir()}


def test_tensorboard_holds_each_settings_mean_curve(whole):
    last = [value for name, tag, step, value in points(whole.path) if (tag, step) == ("loss/valid", 6)]
    assert last == pytest.approx(whole.members.groupby("setting").valid_mse.mean()[:2].tolist(), rel=1e-5)


def test_the_resolved_config_reproduces_the_run(whole, tmp_path):
    again = fa_torch.train(whole.path / "config.yaml", tmp_path)
    assert (again.path / "members.csv").read_bytes() == (whole.path / "members.csv").read_bytes()


def test_stopping_again_and_again_changes_no_result_and_no_point(whole, tmp_path, small_slices, stopper):
    stops = 0
    while not (tmp_path / "summary.json").exists():
        try:
            fa_torch.train(STUDY, tmp_path, listener=stopper(9))
        except Interrupted:
            stops += 1
            assert "unfinished" in status(tmp_path)
    assert stops >= 4 and points(tmp_path) == points(whole.path)
    for name in ("members.csv", "results.csv", "out_of_fold.csv", "model/weights.safetensors"):
        assert (tmp_path / name).read_bytes() == (whole.path / name).read_bytes()


def test_a_finished_folder_is_left_alone_and_another_study_is_refused(whole):
    before = {path: path.stat().st_mtime_ns for path in whole.path.rglob("*")}
    fa_torch.train(STUDY | {"report": True, "device": "cpu", "cluster": {"jobs": 3}}, whole.path)
    with pytest.raises(ValueError, match=r"fit.epochs was 6 and is now 5"):
        fa_torch.train(STUDY | {"fit": {"epochs": 5}}, whole.path)
    assert before == {path: path.stat().st_mtime_ns for path in whole.path.rglob("*")}


def test_changed_data_is_refused_but_a_moved_file_is_not(houses, tmp_path):
    def run(name):
        houses.to_csv(tmp_path / name, index=False)
        config = {"task": "regression", "data": {"path": tmp_path / name, "target": "price"}, "report": False}
        return fa_torch.train(config, tmp_path / "run")

    assert run("a.csv").summary == run("b.csv").summary
    houses.loc[0, "area"] += 1
    with pytest.raises(ValueError, match="has changed since"):
        run("a.csv")


def test_a_users_own_files_are_never_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ValueError, match="would be overwritten"):
        fa_torch.train(STUDY, tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_second_command_is_turned_away(tmp_path):
    with folders.locked(tmp_path, job=3), pytest.raises(ValueError, match="another command"):
        fa_torch.train(STUDY, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_usable(whole, tmp_path, small_slices, monkeypatch, stopper):
    def torn(arrays, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(Interrupted):
        fa_torch.train(STUDY, tmp_path, listener=stopper(3))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(files, "save_file", torn)
        fa_torch.train(STUDY | {"checkpoint_seconds": 0}, tmp_path)
    pd.testing.assert_frame_equal(fa_torch.train(STUDY, tmp_path).members, whole.members, check_exact=True)


def test_a_stack_that_runs_out_of_memory_is_split_and_stays_split_on_resume(whole, tmp_path, monkeypatch, stopper):
    build, sizes = SupervisedTask.build, []

    def limited(task, members):
        sizes.append(len(members))
        if len(members) > 3:
            raise torch.OutOfMemoryError
        return build(task, members)

    monkeypatch.setattr(SupervisedTask, "build", limited)
    with pytest.raises(Interrupted):
        fa_torch.train(STUDY, tmp_path, listener=stopper(1))
    run = fa_torch.train(STUDY, tmp_path)
    assert sizes.count(6) == 2 and run.members.valid_mse.tolist() == pytest.approx(whole.members.valid_mse.tolist())
    assert [point[:3] for point in points(tmp_path)] == [point[:3] for point in points(whole.path)]


def test_curves_are_logged_while_the_study_is_still_running(tmp_path, small_slices, monkeypatch, stopper):
    monkeypatch.setattr("fa_torch.study.scheduler._CURVE_SECONDS", 0)
    with pytest.raises(Interrupted):
        fa_torch.train(STUDY, tmp_path, listener=stopper(5))
    assert {step for _, tag, step, _ in points(tmp_path) if tag == "loss/train"} == {1, 2}


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        fa_torch.load(tmp_path)


def test_ties_go_to_the_earlier_setting(train):
    run = train(data={"name": "lecture"}, sweep={"fit.l1": [100, 300, 200]})
    assert np.ptp(run.results.valid_mse) == 0 and run.results["rank"].tolist() == [1, 2, 3]


def test_a_mistake_exits_with_2_and_leaves_nothing_behind(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(text.dump({"task": "regression", "data": {"path": "none.csv", "target": "y"}}))
    code, _, error = cli("train", "c.yaml")
    assert code == 2 and "none.csv" in error and error.count("\n") == 1 and not (tmp_path / "runs").exists()


def test_tensorboard_has_regrets_interval_over_seeds(train):
    run = train("bandit", env="ads", rounds=200, seeds=5)
    last = {tag: value for _, tag, step, value in points(run.path) if step == 200}
    expected = stats.ttest_1samp(run.members.regret, 0).confidence_interval()
    assert (last["interval/regret/low"], last["interval/regret/high"]) == pytest.approx(expected, rel=1e-5)


def test_without_a_folder_the_same_call_resumes_and_then_starts_anew(tmp_path, monkeypatch, stopper):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Interrupted):
        fa_torch.train(STUDY, listener=stopper(1))
    [stopped] = tmp_path.glob("runs/*")
    other, resumed, again = (fa_torch.train(config).path.name for config in (STUDY | {"seed": 1}, STUDY, STUDY))
    assert resumed == stopped.name and len({other, resumed, again}) == 3


def test_a_run_of_version_0_1_whose_table_reads_differently_is_explained_and_kept(houses, tmp_path):
    config = {"task": "regression", "data": {"target": "price"}, "report": False}
    path = fa_torch.train(config, tmp_path / "run", data=houses).path / "study.json"
    record = json.loads(path.read_text()) | {"data": "the hash of another reading"}
    del record["trust_recorded"]
    path.write_text(json.dumps(record))
    path.with_name("summary.json").unlink()
    with pytest.raises(ValueError, match=r"corrected reading.*Finish it with version 0\.1"):
        fa_torch.train(config, tmp_path / "run", data=houses)
    assert json.loads(path.read_text()) == record
