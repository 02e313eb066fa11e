import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fa_torch import Classifier, Regressor

NETWORK = {"hidden": (16,), "lr": 0.01, "epochs": 30}


@parametrize_with_checks([Regressor(), Classifier(), Regressor("mlp", **NETWORK), Classifier("mlp", **NETWORK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_one_grid_search_compares_model_families_in_a_pipeline():
    grid = {"classifier__model": ["linear", "polynomial", "mlp"], "classifier__l2": np.array([1e-3, 10.0])}
    search = GridSearchCV(make_pipeline(PCA(3), Classifier(**NETWORK)), grid, error_score="raise").fit(
        *load_iris(return_X_y=True)
    )
    assert search.best_params_["classifier__l2"] == 1e-3 and search.best_score_ > 0.94


def test_a_frame_may_hold_categories_and_gaps(houses):
    x, y = houses.drop(columns="price"), houses.price
    assert cross_val_score(Regressor(), x, y).mean() > 0.99
    model = Regressor().fit(x, y)
    weights = dict(zip(model.terms_, model.coef_, strict=True))
    assert weights["town=Bath"] - weights["town=Ayr"] == pytest.approx(3e4, rel=0.1)
