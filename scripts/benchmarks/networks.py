"""Gradient training beside scikit-learn, skorch, JAX and plain PyTorch. Every peer gets both cores."""

import multiprocessing
import os
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold, train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import main, show, study, timed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fa_torch.config import text

os.environ["PYTHONWARNINGS"] = "ignore"
warnings.simplefilter("ignore")
CONFIG = text.read(Path(__file__).parents[2] / "configs" / "wdbc_mlp.yaml")
RATES, PENALTIES = CONFIG["sweep"]["fit.lr"], CONFIG["sweep"]["fit.l2"]
CORES = torch.get_num_threads()


def cancer():
    x, y = load_breast_cancer(return_X_y=True)
    return train_test_split(x.astype(np.float32), y, test_size=113, stratify=y, random_state=0)


def network(sizes):
    layers = [layer for pair in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def ours():
    seconds, summary = timed(lambda: study(CONFIG), 4)
    show("fa_torch", seconds, f"valid log loss {summary['best']['metrics']['valid_log_loss']:.4f}")
    return seconds


def search(estimator, grid):
    x, _, y, _ = cancer()
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    found = GridSearchCV(
        make_pipeline(StandardScaler(), estimator), grid, scoring="neg_log_loss", cv=folds, n_jobs=CORES
    )
    scores = found.fit(x, y if isinstance(estimator, MLPClassifier) else y.astype(np.float32)).cv_results_[
        "mean_test_score"
    ]
    return f"valid log loss {-scores.reshape(8, -1).mean(axis=1).max():.4f}"


def scikit_learn():
    """200 members of 30-64-64-1, batch 32, 50 epochs."""
    own, model = ours(), MLPClassifier((64, 64), batch_size=32, max_iter=50, n_iter_no_change=50)
    grid = {"alpha": [2 * 32 * l2 for l2 in PENALTIES], "learning_rate_init": RATES, "random_state": range(5)}
    search(model, {"mlpclassifier__max_iter": [1] * 8})  # Starts the workers, and their imports.
    grid = {f"mlpclassifier__{name}": values for name, values in grid.items()}
    show("GridSearchCV(MLPClassifier)", *timed(lambda: search(model, grid)), own, 8)


def seeded_network(seed=0):
    torch.manual_seed(seed)
    return network([30, 64, 64, 1])


def skorch():
    """The same study."""
    from skorch import NeuralNetBinaryClassifier

    options = {"batch_size": 32, "max_epochs": 50, "train_split": None, "verbose": 0, "callbacks": "disable"}
    model = NeuralNetBinaryClassifier(
        seeded_network, optimizer=torch.optim.Adam, optimizer__fused=True, iterator_train__shuffle=True, **options
    )
    grid = {"lr": RATES, "optimizer__weight_decay": [2 * l2 for l2 in PENALTIES]}
    grid = [
        {"lr": [lr], "optimizer__weight_decay": [decay], "module__seed": range(5)}
        for lr in RATES
        for decay in grid["optimizer__weight_decay"]
    ]
    own = ours()
    search(model, {"neuralnetbinaryclassifier__max_epochs": [1] * 8})
    grid = [{f"neuralnetbinaryclassifier__{name}": values for name, values in point.items()} for point in grid]
    show("GridSearchCV(skorch)", *timed(lambda: search(model, grid)), own, 20)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def jax():
    """The same study, as one compiled program."""
    from jax_study import time_study

    own = ours()
    x, _, y, _ = cancer()
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))
    members = [(lr, l2, seed, fold) for lr in RATES for l2 in PENALTIES for seed in range(5) for fold in range(5)]
    for devices, name, target in ((1, "JAX vmap+scan", 1.5), (CORES, "JAX pmap", 1)):
        cold, warm, losses = in_new_process(time_study, x, y, folds, members, devices)
        quality = f"valid log loss {losses.reshape(8, -1).mean(axis=1).min():.4f}"
        show(f"{name}, with compiling", cold, quality, own, 2 if devices == 1 else None)
        show(f"{name}, warm", warm, quality, own, target)


def plain_loop(model, loss, batches, epochs, threads=1):
    """A small network is fastest on one thread."""
    torch.set_num_threads(threads)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(epochs):
        for x, y in batches():
            optimiser.zero_grad()
            loss(model(x)[:, 0], y).backward()
            optimiser.step()
    torch.set_num_threads(CORES)
    return model


def one():
    """One such network on 456 rows, scored on the other 113."""
    config = {name: CONFIG[name] for name in ("task", "data", "model", "fit")}
    own, summary = timed(lambda: study(config | {"validation": {"folds": None, "test_fraction": 0.2}}), 10)
    show("fa_torch (and a refit on all rows)", own, f"test log loss {summary['best']['metrics']['test_log_loss']:.4f}")

    def theirs():
        x, later, y, truth = cancer()
        model = make_pipeline(
            StandardScaler(),
            MLPClassifier((64, 64), alpha=0, batch_size=32, max_iter=50, n_iter_no_change=50, random_state=0),
        )
        return f"test log loss {log_loss(truth, model.fit(x, y).predict_proba(later)):.4f}"

    def by_hand():
        x, later, y, truth = cancer()
        scaler = StandardScaler().fit(x)
        x, y = torch.tensor(scaler.transform(x)), torch.tensor(y).float()
        model = plain_loop(
            seeded_network(),
            nn.BCEWithLogitsLoss(),
            lambda: ((x[i], y[i]) for i in torch.randperm(len(x)).split(32)),
            50,
        )
        return f"test log loss {log_loss(truth, model(torch.tensor(scaler.transform(later))).detach().sigmoid()):.4f}"

    show("MLPClassifier", *timed(theirs, 5), own, 2)
    show("plain PyTorch loop", *timed(by_hand, 5), own, 4)


def large():
    """200,000 x 100 from Parquet, hidden 256-256, batch 256, 5 epochs."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200_000, 100))).add_prefix("x")
    frame["y"] = np.sin(frame.x0) + frame.x1 * frame.x2 + 0.1 * rng.normal(size=len(frame))
    with tempfile.TemporaryDirectory() as folder:
        frame.to_parquet(path := Path(folder, "rows.parquet"))
        config = {"task": "regression", "data": {"path": path, "target": "y"}, "validation": {"folds": None}}
        config |= {"model": {"name": "mlp", "hidden": [256, 256]}, "fit": {"batch_size": 256, "epochs": 5}}
        own, summary = timed(lambda: study(config), 2)
        show("fa_torch", own, f"train mse {summary['best']['metrics']['train_mse']:.4f}")

        def read():
            rows = pd.read_parquet(path).astype(np.float32)
            return rows.pop("y").to_numpy(), np.ascontiguousarray(StandardScaler().fit_transform(rows))

        def theirs():
            y, x = read()
            model = MLPRegressor(hidden_layer_sizes=(256, 256), alpha=0, batch_size=256, max_iter=5, random_state=0)
            return f"train mse {np.mean((model.fit(x, y).predict(x) - y) ** 2):.4f}"

        def by_hand():
            y, x = map(torch.tensor, read())
            loader = DataLoader(TensorDataset(x, y), batch_size=256, shuffle=True)
            model = plain_loop(network([100, 256, 256, 1]), nn.MSELoss(), lambda: loader, 5, CORES)
            with torch.no_grad():
                return f"train mse {(model(x)[:, 0] - y).square().mean():.4f}"

        show("MLPRegressor (float32)", *timed(theirs), own, 2)
        show("PyTorch DataLoader loop", *timed(by_hand), own, 2.5)


def many_seeds(seeds):
    study(CONFIG | {"seeds": 1})
    return timed(lambda: study(CONFIG | {"seeds": seeds}))[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def scale():
    """The study with more seeds, each size in a new process."""
    for seeds in (5, 25, 125):
        seconds, gigabytes = in_new_process(many_seeds, seeds)
        show(
            f"{40 * seeds:,} members",
            seconds,
            f"{seconds / 40 / seeds * 1e3:.2f} ms per member, {gigabytes:.2f} GB at most",
        )


if __name__ == "__main__":
    main({case.__name__: case for case in (scikit_learn, skorch, jax, one, large, scale)})
