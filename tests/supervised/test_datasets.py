"""A study on a torch Dataset: reading it, predicting, resuming, and the code that its run names."""

import shutil
import signal
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.utils.data import TensorDataset

import fa_torch
from fa_torch import devices
from fa_torch.api import make_task
from fa_torch.config import text
from fa_torch.config.study import read_study
from fa_torch.errors import Interrupted, UserError
from fa_torch.report.elements import read_page
from fa_torch.study import trust

QUICK = {"fit": {"epochs": 2}, "validation": {"folds": 2}}


def named(name, **kwargs):
    return {"factory": f"code_of_a_user:{name}", "kwargs": kwargs}


def task_of(data, task="regression", **config):
    return make_task(read_study({"task": task, "data": data, **config}))


@pytest.mark.parametrize("kind", ["images", "tokens"])
def test_a_linear_model_reads_the_flattened_inputs_unscaled(train, user, kind):
    x, y = user.tensors(kind, 0)
    run = train(data=named("load", kind=kind, n_classes=0), fit={"l2": 0.1}, report=True)
    ridge = Ridge(0.1 * len(x)).fit(x.flatten(1), y)
    np.testing.assert_allclose(fa_torch.load(run).predict(x), ridge.predict(x.flatten(1)), rtol=1e-10)
    assert [element.name for element in read_page(run.path).exhibits] == ["predicted_0"]


@pytest.mark.parametrize("model", [{"name": "mlp"}, {"name": "polynomial"}, named("net")], ids=str)
def test_a_tensor_an_array_and_a_dataset_are_predicted_as_they_were_scored(train, user, model):
    x, y = user.tensors()
    fit = {"method": "adam", "epochs": 3}
    run = train("classification", data=named("load"), model=model, fit=fit, validation={"folds": None})
    loaded = fa_torch.load(run)
    chances = loaded.predict_proba(x)
    assert -np.log(chances[np.arange(60), y]).mean() == pytest.approx(run.results.train_log_loss[0], rel=1e-4)
    for rows in (x.numpy(), TensorDataset(x), TensorDataset(x, y), list(x), x.tolist()):
        assert loaded.predict(rows).tolist() == chances.argmax(axis=1).tolist()
    assert loaded.predict_proba(x[:0]).shape == (0, 3)


def test_inputs_unlike_those_of_training_and_tables_are_refused(train, user, cli, houses, tmp_path):
    tokens = train("classification", data=named("load", kind="tokens"), model=named("net", tokens=True), **QUICK)
    images = fa_torch.load(train("classification", data=named("load")))
    for model, rows, words in [
        (images, torch.zeros(2, 4, 3), r"shape \(N, 2, 4, 3\)"),
        (images, torch.zeros(1, 2, 4, 3, dtype=torch.uint8), "these are uint8"),
        (images, houses, "cannot read a table"),
        (fa_torch.load(tokens), torch.full((1, 4), 0.5), "trained on int64"),
        (fa_torch.load(train(data={"name": "lecture"})), torch.zeros(1, 1), "learned from a table"),
    ]:
        with pytest.raises(UserError, match=words):
            model.predict(rows)
    houses.to_csv(tmp_path / "houses.csv")
    status, _, error = cli("predict", tokens.path, tmp_path / "houses.csv", "--out", tmp_path / "out.csv")
    assert status == 2 and "pass a tensor" in error and not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("labels", [[0, 1], [2, 10], ["cat", "dog"], [False, True]])
def test_classes_keep_their_own_labels_and_order_though_the_first_is_rarer(train, user, labels):
    items = f"[(np.float32([i]), {labels}[i > 5]) for i in range(30)]"
    model = fa_torch.load(train("classification", data=named("of_items", items=items)))
    assert model.classes.tolist() == model.predict(np.float32([-9, 40])).tolist() == labels


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ("tensors()", "returned a tuple"),
        ("torch.utils.data.DataLoader(load())", "returned a DataLoader"),
        ("[]", "without any inputs"),
        ("[(1.0, 2.0, 3.0)]", "item 0 has 3 parts"),
        ("[({'a': 1.0}, 1)]", "input of item 0 is a dict"),
        ("[((torch.ones(2), torch.ones(2)), 1)]", "input of item 0 is a tuple"),
        ("[(torch.ones(2), 0), (torch.ones(3), 1)]", r"item 1 has a float32 input of shape \(3,\)"),
        ("[(torch.ones(2), 0), (torch.ones(2) / 0, 1)]", "item 1 holds NaN or infinity"),
        ("[(torch.ones(2), 0.5), (torch.ones(2), 1.0)]", "set task: regression"),
        ("RandomTargets()", "changes each time"),
    ],
)
def test_a_faulty_dataset_is_refused_with_its_cause(user, items, words):
    with pytest.raises(UserError, match=words):
        task_of(named("of_items", items=items), "classification" if "Random" not in items else "regression")


def test_a_dataset_larger_than_memory_is_refused_at_its_first_item(user, monkeypatch):
    monkeypatch.setattr(devices, "free_host_bytes", lambda: 2**25)
    with pytest.raises(UserError, match="holding 1,000 items"):
        task_of(named("of_items", items="[(torch.ones(10**5), 1.0)] * 1000"))


def test_an_iterable_dataset_is_read_whole_and_kwargs_are_swept(train, user):
    streamed = train("classification", data=named("Stream"), validation={"test_fraction": 0})
    swept = train(
        "classification", data=named("load"), sweep={"data.kwargs.size": [30, 150]}, validation={"test_fraction": 0}
    )
    assert streamed.results.valid_log_loss[0] == pytest.approx(swept.results.valid_log_loss[1])
    assert swept.results.valid_log_loss.nunique() == 2


def test_the_factory_draws_under_the_studys_seed_and_leaves_the_callers_generators_alone(user):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, same, other = (task_of(named("from_global_generators"), seed=seed).fingerprint for seed in (0, 0, 1))
    assert first == same != other
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_copies_of_an_image_stay_in_one_fold(train, user):
    run = train("classification", data=named("of_items", items="[(x.float(), y) for x, y in load()] * 2"))
    folds = pd.read_csv(run.path / "out_of_fold.csv").fold.tolist()
    assert folds[:60] == folds[60:]


@pytest.mark.parametrize("source", ["torch", "numpy", "python", "own"])
def test_augmented_items_are_drawn_anew_for_each_batch_and_never_from_the_fold(train, user, source):
    user.BATCHES_SEEN.clear()
    data, fit = named("Augmented", source=source), {"epochs": 3, "batch_size": 10}
    run = train(data=data, model=named("Recording"), fit=fit, validation={"folds": 2})
    index, draws = torch.cat([batch for batch in user.BATCHES_SEEN if len(batch) == 10])[:, -2:].T
    assert len(draws) == 2 * 3 * 30 + 3 * 60 and len(set(zip(index.tolist(), draws.tolist(), strict=True))) > 300
    folds = pd.read_csv(run.path / "out_of_fold.csv").fold.to_numpy()[index.long()]
    assert folds[: 3 * 60].reshape(-1, 10).std(axis=1).max() == 0 and run.summary["engine"] == "module"
    assert task_of(data, fit={"method": "adam"}).fingerprint == task_of(data, fit={"method": "adam"}).fingerprint
    with pytest.raises(UserError, match="reads each item once"):
        task_of(data)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A config that names code of every kind, with the model in a file of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folder := Path("project")).mkdir()
    shutil.copy(Path(__file__).with_name("code_of_a_user.py"), folder / "project_parts.py")
    (folder / "project_training.py").write_text("from project_parts import Augmented, log_ratio\n")
    (folder / "project_model.py").write_text("from torch import nn\ndef make(a, b): return nn.Linear(a, b)\n")
    fit = {
        "loss": {"factory": "project_training:log_ratio"},
        "optimizer": {"factory": "torch.optim:RMSprop"},
        "scheduler": {"factory": "torch.optim.lr_scheduler:StepLR", "kwargs": {"step_size": 1, "gamma": 0.8}},
    }
    config = {"task": "regression", "report": False, "validation": {"folds": 2}, "fit": fit | {"epochs": 5, "lr": 1e-4}}
    config |= {"data": {"factory": "project_training:Augmented"}, "model": {"factory": "project_model:make"}}
    (folder / "study.yaml").write_text(text.dump(config))
    yield folder / "study.yaml"
    forget_project()


def forget_project():
    for name in [name for name in sys.modules if name.startswith("project_")]:
        del sys.modules[name]


def test_a_stopped_study_resumes_exactly_unless_its_code_has_changed(project, small_slices, stopper):
    whole = fa_torch.train(project, "whole")
    for _ in range(3):
        with pytest.raises(Interrupted):
            fa_torch.train(project, "stopped", listener=stopper(4, signal.SIGUSR1))
    source = (imported := project.with_name("project_parts.py")).read_text()
    imported.write_text(source.replace("power=2", "power=3"))
    with pytest.raises(UserError, match="has changed"):
        fa_torch.train(project, "stopped")
    imported.write_text(source)
    forget_project()
    resumed = fa_torch.train(project.parent.rename("moved") / project.name, "stopped")
    pd.testing.assert_frame_equal(resumed.members, whole.members, check_exact=True)


def test_predicting_imports_only_the_model_and_a_strangers_config_needs_trust(project, monkeypatch, tmp_path):
    run = fa_torch.train(project, "run")
    expected = fa_torch.load(run).predict(torch.ones(2, 7))
    with ZipFile(run.path / "model" / "code.zip") as archive:
        assert sorted(archive.namelist()) == ["project_model.py", "project_parts.py", "project_training.py"]
    away = project.parent.rename("away")
    forget_project()
    assert (fa_torch.load(run).predict(torch.ones(2, 7)) == expected).all() and "project_training" not in sys.modules
    away.rename(project.parent)
    monkeypatch.setattr(trust, "user_state_path", lambda _: tmp_path / "another user")
    codes = trust.named_code(read_study(run.path / "config.yaml"))
    assert len(codes) == 5
    for code in codes:
        with pytest.raises(UserError, match=code.name.rpartition(":")[2]):
            fa_torch.train(run.path / "config.yaml", "again")
        code.remember()


def test_an_edit_to_a_module_of_images_is_noticed(project):
    source = "from torch import nn\ndef make(a, b): return nn.Sequential(nn.Flatten(), nn.Linear(24, b), nn.{}())\n"
    project.with_name("project_model.py").write_text(source.format("Identity"))
    changes = ["data={factory: 'project/project_parts:load', kwargs: {n_classes: 0}}", "fit={epochs: 1}"]
    run = fa_torch.train(project, "run", overrides=changes)
    project.with_name("project_model.py").write_text(source.format("Tanh"))
    forget_project()
    with pytest.raises(UserError, match="computes something else"):
        fa_torch.load(run)


def test_a_swept_loss_is_labelled_without_its_folder(project):
    sweep = "sweep=[{fit.loss: [{factory: 'HOME:detached'}]}, {data.factory: ['HOME:load']}]"
    sweep = sweep.replace("HOME", "project/project_parts")
    labels = [setting.label for setting in read_study(project, [sweep]).settings]
    assert labels == ["fit.loss={factory: 'project_parts:detached'}", "data.factory=project_parts:load"]
