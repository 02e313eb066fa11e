"""init's winner beside scikit-learn's tuned linear model and its MLP, on the same folds of real tables.

FA_TORCH_DATA names a folder whose tables/ holds the files.
"""

import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from timing import main, show, timed

import fa_torch
from fa_torch import api
from fa_torch.config import text
from fa_torch.config.study import read_study
from fa_torch.supervised.prepared import read_data

os.environ["PYTHONWARNINGS"] = "ignore"
warnings.simplefilter("ignore")
TABLES = {
    "titanic": ("titanic_train.csv", "Survived"),
    "penguins": ("penguins.csv", "species"),
    "wine": ("winequality-red.csv", "quality"),
    "cancer": ("kaggle_breast_cancer_data.csv", "diagnosis"),
    "energy": ("ENB2012_data.xlsx", "Y1"),
    "housing": ("housing.csv", "median_house_value"),
}


def starter(name):
    file, target = TABLES[name]
    config = text.parse(api.starter_config(Path(os.environ["FA_TORCH_DATA"], "tables", file), [target]))
    return config | {"validation": {"folds": 5, "test_fraction": 0}, "report": False}


def compare(config, peers):
    classify = config["task"] == "classification"
    metric = "valid_log_loss" if classify else "valid_rmse"
    with tempfile.TemporaryDirectory() as folder:
        seconds, run = timed(lambda: fa_torch.train(config, folder))
        best, folds = run.summary["best"], pd.read_csv(run.path / "out_of_fold.csv").fold
    value, low, high = (best["metrics"][metric + end] for end in ("", "_low", "_high"))
    show("fa_torch", seconds, f"{metric} {value:.5g} ({low:.5g} to {high:.5g}) {text.inline(best['setting'])}")
    data = read_data(read_study(config).config, None)
    x, y, count = np.column_stack([data.inputs.numbers, data.inputs.codes]), data.y[:, 0], data.inputs.numbers.shape[1]
    numbers, words = make_pipeline(SimpleImputer(), StandardScaler()), OneHotEncoder(handle_unknown="ignore")
    columns = [("numbers", numbers, list(range(count))), ("words", words, list(range(count, x.shape[1])))]

    def score(model):
        model = make_pipeline(ColumnTransformer(columns, sparse_threshold=0), model)
        if classify:
            return log_loss(
                y, cross_val_predict(model, x, y, cv=PredefinedSplit(folds), method="predict_proba", n_jobs=2)
            )
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
        return np.sqrt(np.mean((cross_val_predict(model, x, y, cv=PredefinedSplit(folds), n_jobs=2) - y) ** 2))

    for name, models in peers.items():
        seconds, found = timed(lambda models=models: min(map(score, models)))
        show(name, seconds, f"{metric} {found:.5g}")


def table(name):
    config, strengths = starter(name), np.geomspace(1e-3, 1e3, 13)
    classify = config["task"] == "classification"
    linear = [LogisticRegression(C=c, max_iter=1000) if classify else Ridge(c) for c in strengths]
    network = (MLPClassifier if classify else MLPRegressor)(hidden_layer_sizes=(64, 64), random_state=0)
    compare(config, {"best of 13 linear models": linear, "MLP (64, 64)": [network]})


def tuned():
    """A tuned network on housing, beside gradient boosting."""
    config = starter("housing") | {"sweep": None, "model": {"name": "mlp", "hidden": [128, 128, 128]}}
    config["data"]["transform"] = "quantile"
    config["fit"] = {"lr": 3e-3, "batch_size": 128, "epochs": 200, "weight_decay": 0.2, "average": 0.25}
    compare(config, {"HistGradientBoostingRegressor": [HistGradientBoostingRegressor(random_state=0)]})


if __name__ == "__main__":
    cases = {name: partial(table, name) for name in TABLES}
    for name, case in cases.items():
        case.__doc__ = "{}, predicting {}.".format(*TABLES[name])
    main(cases | {"tuned": tuned})
