"""Supervised features through each interface, on shapes that the other benchmarks do not use.

Each case takes a number of rows, and returns our work, a peer's name, and the peer's work. Work returns
its answer's quality, or None.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from networks import CORES, plain_loop
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from torch import nn

import fa_torch

FOLDER = tempfile.TemporaryDirectory()
CASES = {}


def case(*sizes):
    def register(function):
        CASES[function.__name__] = function, sizes
        return function

    return register


def rows(n_rows, width=13, n_classes=0):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n_rows, width))
    if n_classes:
        return x, (x @ rng.normal(size=(width, n_classes)) + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + x[:, 3] / 2 + 0.2 * rng.normal(size=n_rows)


def trained(x, y, **config):
    data = {"target": "y"} | config.pop("data", {})
    config = {"task": "regression", "data": data, "validation": {"test_fraction": 0}, "report": False} | config
    return fa_torch.train(config, tempfile.mkdtemp(dir=FOLDER.name), data=pd.DataFrame(x).add_prefix("x").assign(y=y))


def searched(x, y, grid, *steps):
    model = make_pipeline(*steps)
    grid = {name if "__" in name else f"{model.steps[-1][0]}__{name}": values for name, values in grid.items()}
    return -GridSearchCV(model, grid, scoring="neg_mean_squared_error", n_jobs=CORES).fit(x, y).best_score_


def network_study(n_rows, shapes, batch, epochs, **stopping):
    x, y = rows(n_rows)
    fit = {"batch_size": batch, "epochs": epochs, **stopping}
    theirs = MLPRegressor(
        batch_size=batch, max_iter=epochs, early_stopping=bool(stopping), tol=0, alpha=0, random_state=0
    )
    theirs.set_params(n_iter_no_change=stopping.get("patience", epochs))
    return (
        lambda: trained(x, y, model={"name": "mlp"}, fit=fit, sweep={"model.hidden": shapes}).results.valid_mse.min(),
        "GridSearchCV(MLPRegressor)",
        lambda: searched(x.astype(np.float32), y, {"hidden_layer_sizes": shapes}, StandardScaler(), theirs),
    )


@case(700, 30_000)
def train_narrow_network(n):
    return network_study(n, [[5]], 20, 5)


@case(700, 4000)
def train_wide_network(n):
    return network_study(n, [[1100, 900]], 100, 1)


@case(700, 8000)
def train_sweep_of_shapes(n):
    return network_study(n, [[7], [20], [45], [20, 20], [45, 45], [90, 30, 10]], 50, 5)


@case(700, 8000)
def train_with_patience(n):
    return network_study(n, [[40]], 50, 60, patience=4)


@case(300, 40_000)
def train_polynomial_degrees(n):
    x, y = rows(n, 5)
    sweep = {"model.degree": [1, 2, 3, 4], "fit.l2": [1e-4, 1e-2]}
    grid = {"polynomialfeatures__degree": sweep["model.degree"], "alpha": [0.8 * n * l2 for l2 in sweep["fit.l2"]]}
    steps = StandardScaler(), PolynomialFeatures(include_bias=False), StandardScaler(), Ridge()
    return (
        lambda: trained(x, y, model="polynomial", sweep=sweep).results.valid_mse.min(),
        "GridSearchCV(Ridge)",
        lambda: searched(x, y, grid, *steps),
    )


@case(3000, 100_000)
def train_many_categories(n):
    rng = np.random.default_rng(2)
    codes = rng.integers(90, size=(n, 4))
    x, y = pd.DataFrame(codes).map("level {}".format), np.sin(codes).sum(axis=1) + rng.normal(size=n)
    l2 = [1e-5, 1e-4, 1e-3, 1e-2]
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), list(range(4))))
    return (
        lambda: trained(x, y, sweep={"fit.l2": l2}).results.valid_mse.min(),
        "GridSearchCV(sparse Ridge)",
        lambda: searched(x, y, {"alpha": [0.8 * n * value for value in l2]}, encoder, Ridge()),
    )


class Gated(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.hidden, self.out = nn.Linear(n_in, 48), nn.Linear(24, n_out)

    def forward(self, x):
        return self.out(nn.functional.glu(self.hidden(x)))


def by_hand(model, x, y, batch, epochs):
    plain_loop(model, nn.MSELoss(), lambda: ((x[i], y[i]) for i in torch.randperm(len(x)).split(batch)), epochs)
    return model


def error(model, x, y):
    return (model(x)[:, 0] - y).square().mean().item()


@case(700, 5000)
def train_own_module(n):
    x, y = (torch.tensor(values).float() for values in rows(n))
    config = {"model": {"factory": "everyday:Gated"}, "fit": {"batch_size": 50, "epochs": 3}, "seeds": 4}
    cut = n * 4 // 5
    return (
        lambda: trained(x.numpy(), y.numpy(), **config).results.valid_mse.min(),
        "20 PyTorch loops in turn",
        lambda: np.mean([error(by_hand(Gated(13, 1), x[:cut], y[:cut], 50, 3), x[cut:], y[cut:]) for _ in range(20)]),
    )


def one_model(n, kind):
    def make():
        torch.manual_seed(0)
        return kind()

    x, y = (torch.tensor(values).float() for values in rows(n))
    return (
        lambda: error(fa_torch.Trainer(make(), batch_size=50, epochs=5).fit(x, y).model, x, y),
        "PyTorch loop",
        lambda: error(by_hand(make(), x, y, 50, 5), x, y),
    )


@case(700, 20_000)
def trainer_own_module(n):
    return one_model(n, lambda: Gated(13, 1))


@case(700, 20_000)
def trainer_network(n):
    return one_model(n, lambda: fa_torch.MLP(13, [40, 24]))


@case(700, 300_000)
def trainer_batch_size_one(n):
    x, y = rows(n)
    keys = {"method": "sgd", "lr": 5e-4, "batch_size": 1, "epochs": 10}
    theirs = SGDRegressor(penalty=None, learning_rate="constant", eta0=1e-3, max_iter=10, tol=None)
    return (
        lambda: error(
            fa_torch.Trainer(fa_torch.Linear(13).double(), **keys).fit(x, y).model, *map(torch.tensor, (x, y))
        ),
        "SGDRegressor",
        lambda: np.mean((theirs.fit(x, y).predict(x) - y) ** 2),
    )


@case(200, 3000)
def trainer_stream_of_rows(n):
    x, y = rows(n)

    def stream(model):
        for row in range(n):
            model.partial_fit(x[row : row + 1], y[row : row + 1])

    return (
        lambda: stream(fa_torch.Trainer(fa_torch.Linear(13), method="sgd")),
        "SGDRegressor.partial_fit",
        lambda: stream(SGDRegressor()),
    )


def estimators(x, y, ours, theirs):
    name, theirs = type(theirs).__name__, make_pipeline(StandardScaler(), theirs)
    return lambda: ours.fit(x, y).score(x, y), name, lambda: theirs.fit(x, y).score(x, y)


@case(300, 400_000)
def estimator_ridge(n):
    return estimators(*rows(n, 37), fa_torch.Regressor(l2=1 / n), Ridge())


@case(300, 200_000)
def estimator_logistic(n):
    return estimators(*rows(n, 37, 2), fa_torch.Classifier(), LogisticRegression(tol=1e-6, max_iter=1000))


@case(1500, 30_000)
def estimator_many_classes(n):
    return estimators(*rows(n, 13, 40), fa_torch.Classifier(), LogisticRegression(tol=1e-6, max_iter=1000))


@case(1500, 30_000)
def estimator_network_of_many_classes(n):
    theirs = MLPClassifier((50,), batch_size=64, max_iter=10, n_iter_no_change=10, random_state=0)
    return estimators(*rows(n, 13, 40), fa_torch.Classifier("mlp", hidden=[50], batch_size=64, epochs=10), theirs)


def predictors(n):
    x, y = rows(max(n, 500))
    frame = pd.DataFrame(x).add_prefix("x").assign(xkind=np.array(list("abcdefg"))[np.arange(len(x)) % 7])
    known = frame[:500].rename(columns=lambda name: name[1:])
    run = trained(
        known, y[:500], model={"name": "mlp", "hidden": [40, 24]}, fit={"epochs": 1}, validation={"folds": None}
    )
    columns = make_column_transformer((OneHotEncoder(), ["xkind"]), remainder=StandardScaler())
    return (
        frame[:n],
        fa_torch.load(run),
        make_pipeline(columns, MLPRegressor(hidden_layer_sizes=(40, 24), max_iter=1)).fit(frame[:500], y[:500]),
    )


@case(1, 400_000)
def predict_frame(n):
    frame, ours, theirs = predictors(n)
    return (
        lambda: ours.predict(frame).mean() * 0 or None,
        "Pipeline.predict",
        lambda: theirs.predict(frame).mean() * 0 or None,
    )


@case(50, 200_000)
def predict_file(n):
    frame, ours, theirs = predictors(n)
    source, out = Path(FOLDER.name, "new.csv"), Path(FOLDER.name, "out.csv")
    frame.round(5).to_csv(source, index=False)

    def script():
        table = pd.read_csv(source)
        table.assign(prediction=theirs.predict(table)).to_csv(out, index=False)

    return lambda: ours.write(source, out) and None, "pandas and Pipeline", script
