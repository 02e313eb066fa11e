"""Exact solvers beside scikit-learn. Both sides read the same Parquet file, standardise, and refit the winner."""

import resource
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from networks import CORES, in_new_process
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegressionCV, RidgeCV
from sklearn.preprocessing import StandardScaler
from timing import main, show, study, timed

warnings.simplefilter("ignore")
FOLDER = tempfile.TemporaryDirectory()
TALL, WIDE = (200_000, 100), (500, 20_000)


@cache
def table(shape, classes=False):
    """Neighbouring columns have correlation 0.9, and ten of them matter."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape[::-1])
    for column in range(1, len(x)):
        x[column] = 0.9 * x[column - 1] + 0.19**0.5 * x[column]
    y = rng.normal(size=10) @ x[:: len(x) // 10] + rng.normal(size=shape[0])
    path = Path(FOLDER.name, f"{shape}{classes}.parquet")
    pd.DataFrame(x.T).add_prefix("x").assign(y=(y > 0).astype(int) if classes else y).to_parquet(
        path, use_dictionary=False
    )
    return path


def config(path, folds, task="regression", **sweep):
    found = {"task": task, "data": {"path": path, "target": "y"}, "validation": {"folds": folds, "test_fraction": 0}}
    return found | ({"sweep": {f"fit.{name}": values for name, values in sweep.items()}} if sweep else {})


def compare(ours, metric, model, score, target):
    own, summary = timed(lambda: study(ours), 3)
    show("fa_torch", own, f"{metric} {summary['best']['metrics'][metric]:.6f}")

    def theirs():
        frame = pd.read_parquet(ours["data"]["path"])
        y = frame.pop("y").to_numpy()
        return StandardScaler().fit_transform(frame.to_numpy()), y

    seconds, _ = timed(lambda: model.fit(*theirs()), 2 if target < 10 else 1)
    show(type(model).__name__, seconds, f"{metric} {score(model, *theirs()):.6f}", own, target)


def ridge_loo(shape=TALL, target=15):
    """50 ridge penalties, leave-one-out, 200,000 x 100."""
    l2 = np.geomspace(1e-6, 10, 50)
    compare(
        config(table(shape), "loo", l2=l2), "valid_mse", RidgeCV(l2 * shape[0]), lambda m, *_: -m.best_score_, target
    )


def ridge_folds(shape=TALL, target=50):
    """50 ridge penalties, 5 folds."""
    l2 = np.geomspace(1e-6, 10, 50)
    model = RidgeCV(l2 * shape[0] * 0.8, cv=5, scoring="neg_mean_squared_error")
    compare(config(table(shape), 5, l2=l2), "valid_mse", model, lambda m, *_: -m.best_score_, target)


def lasso(shape=TALL, target=4):
    """100 lasso penalties, 5 folds."""
    l1 = np.geomspace(4, 4e-3 if shape == TALL else 4e-2, 100)
    model = LassoCV(alphas=l1 / 2, cv=5, n_jobs=CORES)
    compare(config(table(shape), 5, l1=l1), "valid_mse", model, lambda m, *_: m.mse_path_.mean(axis=1).min(), target)


def least_squares(shape=TALL, target=2):
    """One least-squares fit."""
    compare(
        config(table(shape), None),
        "train_mse",
        LinearRegression(),
        lambda m, x, y: np.mean((m.predict(x) - y) ** 2),
        target,
    )


def logistic(shape=TALL, target=2):
    """10 logistic penalties, 5 folds. The peer stops at a gradient of 1e-6, where its scores settle."""
    l2 = np.geomspace(1e-6, 1, 10)
    model = LogisticRegressionCV(
        Cs=1 / (1.6 * shape[0] * l2[::-1]), cv=5, scoring="neg_log_loss", n_jobs=CORES, tol=1e-6, max_iter=1000
    )
    ours = config(table(shape, True), 5, "classification", l2=l2)
    compare(ours, "valid_log_loss", model, lambda m, *_: -m.scores_[1].mean(axis=0).max(), target)


def wide():
    """The same five at 500 x 20,000."""
    for case in (ridge_loo, ridge_folds, lasso, least_squares, logistic):
        print(f"  {case.__name__}")
        case(WIDE, 1)


def peak(path):
    ours = config(path, 5, l2=np.geomspace(1e-6, 10, 50))
    return timed(lambda: study(ours), 2)[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def scale():
    """50 ridge penalties and 5 folds on 100 columns, each size in a new process."""
    for n_rows in (200_000, 600_000, 2_000_000):
        seconds, gigabytes = in_new_process(peak, table((n_rows, 100)))
        show(f"{n_rows:,} rows ({n_rows * 808 / 1e9:.2f} GB)", seconds, f"{gigabytes:.2f} GB at most")


if __name__ == "__main__":
    main({case.__name__: case for case in (ridge_loo, ridge_folds, lasso, least_squares, logistic, wide, scale)})
