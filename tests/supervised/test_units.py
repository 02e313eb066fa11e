"""Rounding is no signal, an offset hides none, and extreme units fit or are refused."""

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.data.dataset import number_columns
from fa_torch.errors import UserError
from fa_torch.report.elements import read_page

RNG = np.random.default_rng(2)
X, NOISE, SHARES = RNG.uniform(-1, 1, 120), RNG.normal(0, 0.01, 120), RNG.dirichlet(np.ones(8), 120)
STEPS = RNG.integers(0, 10, 120).astype(float)
FITS = {
    "least squares": {},
    "ridge": {"l2": 1e-6},
    "polynomial": {"degree": 3},
    "adam": {"method": "adam", "lr": 0.05, "epochs": 150},
    "network": {"hidden": [8], "lr": 0.02, "epochs": 150},
}


def total(dtype, scale=1):
    return sum((SHARES * scale).astype(dtype).T)


ROUNDED = {
    "float64": total(np.float64),
    "float32": total(np.float32),
    "large float32": total(np.float32, 1e6),
    "printed float32": total(np.float32, 100).astype(str).astype(float),
    "steps of a clock": np.diff(np.arange(5000, 5121) * 0.1),
    "zero": total(np.float64) - 1,
    "15 digits": np.where(X > 0, 1, 0.999999999999999),
}
OFFSET = {
    "seconds": 1.7e9 + STEPS,
    "microseconds": 1.7e15 + 3 * STEPS,
    "thirteen leading digits": 1e12 + (STEPS % 3 + 3) / 10,
    "seven leading digits": 1e6 + (STEPS % 3 + 1) / 10,
    "whole numbers in float32": (1e7 + STEPS % 3).astype(np.float32),
    "small units": 1e-15 * STEPS,
    "latitude": 51.507351 + STEPS * 1e-6,
}


@pytest.mark.parametrize("options", [*FITS.values(), {"quantile": True, "l2": 1e-6}, {"standardize": False}])
@pytest.mark.parametrize("kind", ROUNDED)
def test_an_input_that_varies_only_by_rounding_has_no_effect(kind, options):
    values = ROUNDED[kind].astype(float)
    assert np.ptp(values) > 0
    model = fa_torch.Regressor(**options).fit(x := np.column_stack([X, values]), X + NOISE)
    assert (x[:, 1] == values).all()
    np.testing.assert_allclose(model.predict(x * [1, 0.99] + [0, 1e-3]), model.predict(x), atol=1e-9)


@pytest.mark.parametrize("kind", ROUNDED)
def test_a_target_that_varies_only_by_rounding_is_not_explained(kind):
    assert fa_torch.Regressor().fit(X[:, None], ROUNDED[kind]).coef_.tolist() == [0]


@pytest.mark.parametrize("options", [{}, {"degree": 2}, FITS["adam"]])
@pytest.mark.parametrize("kind", OFFSET)
def test_a_small_variation_on_a_large_offset_is_learned(kind, options):
    values = OFFSET[kind].astype(float)
    small = (values - values[0]) / np.ptp(values)
    assert fa_torch.Regressor(**options).fit(values[:, None], small).score(values[:, None], small) > 0.98
    assert fa_torch.Regressor(**options).fit(small[:, None], values).score(small[:, None], values) > 0.98


@pytest.mark.parametrize("config", [{}, {"fit": {"l2": "auto"}}, {"model": {"name": "polynomial"}}])
def test_a_fold_in_which_a_column_varies_only_by_rounding_is_not_spoilt(train, config):
    frame = pd.DataFrame({"x": X, "total": np.append(ROUNDED["float64"][1:], 0.9), "y": X + NOISE})
    run = train(frame=frame, data={"target": "y"}, validation={"test_fraction": 0}, **config)
    assert run.summary["best"]["metrics"]["valid_rmse"] < 0.02


@pytest.mark.parametrize("options", [{}, FITS["adam"]])
def test_the_square_of_an_even_flag_is_a_constant_term(options):
    flag = np.tile([10.1, 10.3], 60)
    model = fa_torch.Regressor(degree=2, **options).fit(flag[:, None], flag + NOISE)
    assert model.predict([[10.2]]) == pytest.approx(10.2, abs=0.02)


def test_a_span_leaves_out_missing_cells():
    specs = number_columns(np.array([[np.nan, np.nan], [3, np.nan], [-2, np.nan]]), ["a", "b"]).specs
    assert [(spec.span, spec.empty) for spec in specs] == [((-2, 3), False), ((), True)]


@pytest.mark.parametrize("name", [*FITS, "lasso"])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e70, 1e-44), (1e-70, 1e44)])
def test_units_within_the_limits_fit(name, x_unit, y_unit):
    model = fa_torch.Regressor(**FITS.get(name, {"l1": 1e-4 * y_unit})).fit(X[:, None] * x_unit, X * y_unit)
    np.testing.assert_allclose(model.predict(X[:, None] * x_unit) / y_unit, X, atol=0.1)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "config", "message"),
    [
        (1e300, 1, {"model": {"name": "mlp"}}, "mass reaches .* too large"),
        (1e-310, 1, {}, "mass reaches only .* too small"),
        (1, 1e100, {}, "y reaches .* too large for a target"),
        (1, 1e-100, {"fit": {"l1": "auto"}}, "y reaches only .* too small for a target"),
        (1e150, 1, {"model": {"name": "polynomial", "degree": 3}}, "too large for coefficients of degree 3"),
        (1e-200, 1, {"data": {"standardize": False}}, "too small without data.standardize"),
        (1, 1e30, {"fit": {"method": "sgd"}}, "too large for sgd in float32"),
    ],
)
def test_units_beyond_the_limits_are_refused_by_name(train, x_unit, y_unit, config, message):
    frame = pd.DataFrame({"mass": X * x_unit, "y": X * y_unit})
    with pytest.raises(UserError, match=message):
        train(frame=frame, **config | {"data": {"target": "y", **config.get("data", {})}})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_huge_inputs_and_targets_are_scored_and_drawn_without_overflow(train):
    frame = pd.DataFrame({"a": X * 1e285, "b": STEPS * 1e285, "y": X + NOISE})
    run = train(frame=frame, data={"target": "y"}, sweep={"fit.l2": [1e-9, 1e-8, 1e-7]}, report=True)
    [path] = [plot for plot in read_page(run.path).exhibits if plot.name == "path_l2"]
    assert path.series[0].y[0] == pytest.approx(X.std(), rel=0.1)
    frame = pd.DataFrame({"a": X, "y": (X + NOISE) * 1e30})
    run = train(frame=frame, data={"target": "y"}, validation={"test_fraction": 0.2})
    assert run.summary["best"]["metrics"]["test_r2"] > 0.99


def test_r2_is_undefined_on_test_rows_that_vary_only_by_rounding(train):
    y = np.where(np.arange(120) < 96, 1 + X * (np.arange(120) % 4 == 0), ROUNDED["float64"])
    frame = pd.DataFrame({"day": np.arange(120.0), "a": X, "y": y})
    run = train(frame=frame, data={"target": "y"}, validation={"time": "day", "test_fraction": 0.2})
    assert np.ptp(y[96:]) > 0 and {"test_mse", "test_r2"} & run.summary["best"]["metrics"].keys() == {"test_mse"}
