"""A config's own loss, optimiser and scheduler train as they do in a plain loop."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import fa_torch
from fa_torch.errors import UserError
from fa_torch.report.elements import read_page

FIT = {"epochs": 4, "batch_size": 16, "shuffle": False, "lr": 0.02}


def named(factory, **kwargs):
    return {"factory": factory if ":" in factory else f"code_of_a_user:{factory}", "kwargs": kwargs}


def study(train, kind="vectors", n_classes=0, fit=(), folds=None, **config):
    config = {"model": named("net", tokens=kind == "tokens"), "precision": "float64"} | config
    task, data = "classification" if n_classes else "regression", named("load", kind=kind, n_classes=n_classes)
    return train(task, data=data, fit=FIT | dict(fit), validation={"folds": folds}, **config)


def plain_loop(user, x, y, n_out, loss, optimizer=optim.Adam, scheduler=None, every="epoch"):
    """Returns a function that predicts, and each epoch's mean loss. A quantity is learned in standardised form."""
    model = user.net(tuple(x.shape[1:]) if x.ndim > 2 else x.shape[1], n_out, not x.is_floating_point()).double()
    scale, centre = (y.std(correction=0), y.mean()) if y.is_floating_point() else (1, 0)
    optimizer, curve = optimizer(model.parameters(), lr=FIT["lr"]), []
    scheduler = scheduler and scheduler(optimizer)
    for _ in range(FIT["epochs"]):
        curve.append(0.0)
        for inputs, targets in zip(x.split(16), y.split(16), strict=True):

            def closure(inputs=inputs, targets=targets):
                optimizer.zero_grad()
                (value := loss(model(inputs) * scale + centre, targets)).backward()
                return value

            curve[-1] += optimizer.step(closure).item() * len(inputs) / len(x)
            if scheduler and every == "step":
                scheduler.step()
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss(model(x) * scale + centre, y).item())
        elif scheduler and every == "epoch":
            scheduler.step()
    return lambda rows: (model.eval()(rows) * scale + centre).detach(), curve


def outputs_of(run, x):
    model = fa_torch.load(run)
    return model.module(model.encode(x)).detach()


def on_columns(loss):
    return lambda outputs, targets: loss(outputs, targets[:, None].double()).mean()


def of_two_logits(loss):
    return lambda z, classes: loss(torch.cat([0 * z, z], dim=1), classes)


def weights(*values):
    return torch.tensor(values, dtype=torch.float64)


LOSSES = {
    "class": (0, named("torch.nn:HuberLoss", delta=3.0), lambda _: on_columns(nn.HuberLoss(delta=3.0))),
    "function": (0, named("log_ratio", power=3), lambda user: on_columns(partial(user.log_ratio, power=3))),
    "torch's function": (0, named("torch.nn.functional:l1_loss"), lambda _: on_columns(functional.l1_loss)),
    "maker": (0, named("make_pinball", share=0.9), lambda user: on_columns(user.make_pinball(0.9))),
    "weighted": (
        3,
        named("torch.nn:CrossEntropyLoss", weight=[1, 2, 5]),
        lambda _: nn.CrossEntropyLoss(weights(1, 2, 5)),
    ),
    "one logit": (
        2,
        named("torch.nn:BCEWithLogitsLoss", pos_weight=[3]),
        lambda _: on_columns(nn.BCEWithLogitsLoss(pos_weight=weights(3))),
    ),
    "two logits": (2, named("torch.nn:CrossEntropyLoss"), lambda _: of_two_logits(nn.CrossEntropyLoss())),
    "two weights": (
        2,
        named("torch.nn.functional:cross_entropy", weight=[1, 4]),
        lambda _: of_two_logits(nn.CrossEntropyLoss(weights(1, 4))),
    ),
    "log-probabilities": (2, named("torch.nn:NLLLoss"), lambda _: of_two_logits(nn.CrossEntropyLoss())),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_weights_and_the_curve_of_a_plain_loop(train, user, name):
    n_classes, section, make = LOSSES[name]
    x, y = user.tensors("vectors", n_classes)
    run = study(train, n_classes=n_classes, fit={"loss": section})
    predict, curve = plain_loop(user, x, y, 3 if n_classes == 3 else 1, make(user))
    torch.testing.assert_close(outputs_of(run, x), predict(x), rtol=0, atol=1e-10)
    np.testing.assert_allclose(read_page(run.path).exhibits[0].series[0].y, curve, rtol=1e-9)


@pytest.mark.parametrize("engine", ["module", "stacked"])
@pytest.mark.parametrize("kind", ["images", "tokens"])
def test_each_fold_equals_a_plain_loop_on_the_other_folds(train, user, kind, engine):
    x, y = user.tensors(kind, 0)
    run = study(train, kind, fit={"loss": named("torch.nn:HuberLoss")}, folds=3, engine=engine)
    for _, fold in pd.read_csv(run.path / "out_of_fold.csv").groupby("fold"):
        others = np.setdiff1d(np.arange(len(x)), fold.row)
        predict, _ = plain_loop(user, x[others], y[others], 1, on_columns(nn.HuberLoss()))
        np.testing.assert_allclose(fold.prediction, predict(x[fold.row.tolist()])[:, 0], atol=1e-10)


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "every"),
    [
        (("RMSprop", {"alpha": 0.8}), None, "epoch"),
        (("LBFGS", {"max_iter": 3}), None, "epoch"),
        (("AdamW", {"betas": [0.5, 0.9], "weight_decay": 0.3}), ("StepLR", {"step_size": 2}), "epoch"),
        (None, ("OneCycleLR", {"max_lr": 0.1, "total_steps": 16}), "step"),
        (None, ("ReduceLROnPlateau", {"patience": 0, "threshold": 0.3}), "epoch"),
    ],
)
def test_an_optimiser_and_a_scheduler_give_the_weights_of_a_plain_loop(train, user, optimizer, scheduler, every):
    fit, made, (x, y) = {}, {}, user.tensors("vectors")
    for key, home, choice in (("optimizer", optim, optimizer), ("scheduler", optim.lr_scheduler, scheduler)):
        if choice:
            fit[key] = named(f"{home.__name__}:{choice[0]}", **choice[1])
            made[key] = partial(getattr(home, choice[0]), **choice[1])
    run = study(train, n_classes=3, fit=fit | ({"scheduler": fit["scheduler"] | {"every": every}} if scheduler else {}))
    predict, _ = plain_loop(user, x, y, 3, nn.CrossEntropyLoss(), every=every, **made)
    torch.testing.assert_close(outputs_of(run, x), predict(x), rtol=0, atol=1e-10)


def test_reducing_on_a_plateau_watches_the_training_rows_and_not_the_fold(train, user):
    options, (x, y) = {"patience": 0, "threshold": 0.12}, user.tensors("vectors")
    fit = {"scheduler": named("torch.optim.lr_scheduler:ReduceLROnPlateau", **options)}
    scheduler = partial(optim.lr_scheduler.ReduceLROnPlateau, **options)
    for _, fold in pd.read_csv(study(train, n_classes=3, fit=fit, folds=3).path / "out_of_fold.csv").groupby("fold"):
        others = np.setdiff1d(np.arange(len(x)), fold.row)
        predict, _ = plain_loop(user, x[others], y[others], 3, nn.CrossEntropyLoss(), scheduler=scheduler)
        np.testing.assert_allclose(fold.probability_0, predict(x[fold.row.tolist()]).softmax(1)[:, 0], atol=1e-10)


@pytest.mark.parametrize(
    ("key", "section", "swept", "values"),
    [
        ("loss", named("torch.nn:HuberLoss"), "delta", [0.5, 9.0]),
        ("optimizer", named("torch.optim:RMSprop"), "alpha", [0.5, 0.9]),
        ("scheduler", named("torch.optim.lr_scheduler:ExponentialLR"), "gamma", [0.5, 0.9]),
    ],
)
def test_swept_kwargs_give_what_each_value_gives_alone(train, user, key, section, swept, values):
    shared = {"model": {"name": "mlp", "hidden": [4]}, "folds": 2}
    together = study(train, fit={key: section}, sweep={f"fit.{key}.kwargs.{swept}": values}, **shared)
    alone = [study(train, fit={key: section | {"kwargs": {swept: value}}}, **shared) for value in values]
    assert together.results.valid_mse.tolist() == pytest.approx([run.results.valid_mse[0] for run in alone], rel=1e-9)
    assert together.results.valid_mse.nunique() == 2


def test_a_linear_model_with_a_loss_descends_to_the_penalised_minimum_in_the_datas_units(train, houses):
    frame = houses[["area", "price"]]
    fit = {"loss": named("torch.nn:MSELoss"), "l2": 0.5, "batch_size": "full", "lr": 0.03, "epochs": 300}
    own, exact = (
        train(frame=frame, data={"target": "price"}, fit=keys, validation={"folds": None})
        for keys in (fit, {"l2": 0.5})
    )
    assert own.summary["engine"] != "exact"
    np.testing.assert_allclose(fa_torch.load(own).predict(frame), fa_torch.load(exact).predict(frame), rtol=1e-3)


@pytest.mark.parametrize(
    ("n_classes", "fit", "words"),
    [
        (0, {"loss": named("detached")}, "should return a tensor"),
        (0, {"loss": named("torch.nn:HuberLoss", delt=1)}, r"\*\*fit.loss.kwargs.*delt"),
        (2, {"loss": named("torch.nn:BCELoss")}, "logits and float targets, it failed"),
        (3, {"loss": named("torch.nn:CrossEntropyLoss", weight=[1, 2])}, "3 classes"),
        (0, {"optimizer": named("torch.optim:SGD", lr=1)}, "lr=fit.lr"),
        (0, {"optimizer": named("torch.optim:SGD"), "weight_decay": 0.1}, "under fit.optimizer.kwargs"),
        (0, {"optimizer": named("torch.optim:SGD"), "method": "sgd"}, "Keep one"),
        (0, {"scheduler": named("torch.optim.lr_scheduler:StepLR")}, "step_size"),
        (0, {"loss": named("torch.nn:HuberLoss"), "method": "exact"}, "exact cannot use fit.loss"),
    ],
)
def test_a_mistake_is_named_before_any_work(train, user, tmp_path, n_classes, fit, words):
    with pytest.raises(UserError, match=words):
        study(train, n_classes=n_classes, fit=fit, model={"name": "linear"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_that_returns_probabilities_is_told_of_logits(train, user, n_classes):
    with pytest.raises(UserError, match="logits are expected"):
        study(train, n_classes=n_classes, model=named("squashed"))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "kind", ["weight_norm", "old weight_norm", "spectral_norm", "old spectral_norm", "orthogonal", "bounded", "tied"]
)
def test_reparametrised_weights_train_and_load_as_they_were_scored(train, user, kind):
    (x, y), shared = user.tensors("vectors", 0), {"model": named("special", kind=kind), "fit": {"epochs": 12}}
    assert study(train, folds=2, **shared).results.valid_r2[0] > 0.3
    run = study(train, **shared)
    assert np.square(fa_torch.load(run).predict(x) - y.numpy()).mean() == pytest.approx(run.results.train_mse[0])
