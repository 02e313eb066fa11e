"""The solvers, through the calls that users make, against scikit-learn and optimality conditions."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.impute import SimpleImputer
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import fa_torch
from fa_torch import Classifier, Regressor
from fa_torch.solvers import fits, logistic, qr_reduction
from fa_torch.solvers.chunks import Chunks

SHAPES = ["tall", "wide", "deficient"]


def problem(shape, n_classes=0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(17, 60) if shape == "wide" else (140, 6))
    x[:, 1] += 0.8 * x[:, 0]
    if shape == "deficient":
        x = np.column_stack([x, x[:, 0], x[:, 1] - x[:, 2], np.full(len(x), 0.3)])
    y = x[:, :3] @ [1, -2, 0.5] + rng.normal(size=len(x))
    return x * 10.0 ** rng.integers(-2, 3, x.shape[1]) + 5, np.argsort(np.argsort(y)) * n_classes // len(
        y
    ) if n_classes else y + 7


def standard(x):
    return np.where(np.ptp(x, axis=0) > 0, StandardScaler().fit_transform(x), 0)


def table(x, y):
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def coefficients(run):
    return pd.read_csv(run.path / "coefficients.csv").set_index("term")["value"]


@pytest.mark.parametrize("shape", SHAPES)
def test_least_squares_has_least_norm_and_reports_its_rank(shape, train):
    x, y = problem(shape)
    run = train(frame=table(x, y), data={"target": "y"})
    expected = np.linalg.pinv(standard(x), rcond=1e-10) @ (y - y.mean())
    assert coefficients(run)[1:].to_numpy() * x.std(axis=0) == pytest.approx(expected, abs=1e-9)
    assert run.summary["rank"] == (17 if shape == "wide" else 7)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
def test_ridge_with_several_targets_equals_scikit_learns(shape, intercept, standardize):
    x, y = problem(shape)
    x, y = x[:, np.ptp(x, axis=0) > 0], np.column_stack([y, y**2])
    scale = x.std(axis=0) if standardize else 1
    theirs = Ridge(alpha=0.03 * len(x), fit_intercept=intercept, solver="svd").fit(x / scale, y)
    ours = Regressor(l2=0.03, intercept=intercept, standardize=standardize).fit(x, y)
    assert ours.coef_ * scale == pytest.approx(theirs.coef_, abs=1e-8)
    assert ours.intercept_ == pytest.approx(theirs.intercept_, abs=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("l1", "l2"), [(0.3, 0), (0.002, 0), (0.2, 0.05)])
def test_lasso_meets_its_optimality_conditions_with_exact_zeros(shape, l1, l2):
    x, y = problem(shape)
    ours = Regressor(l1=l1, l2=l2).fit(x, y)
    z, w = standard(x), ours.coef_ * x.std(axis=0)
    pull = 2 * z.T @ (y - ours.predict(x)) / len(x) - 2 * l2 * w
    assert pull[w != 0] == pytest.approx(l1 * np.sign(w[w != 0]), abs=1e-9)
    assert (np.abs(pull) <= l1 + 1e-9).all() and (l1 < 0.1 or (w == 0).any())
    theirs = ElasticNet(alpha=l1 / 2 + l2, l1_ratio=l1 / (l1 + 2 * l2), tol=1e-12, max_iter=10**6).fit(z, y)
    assert ours.predict(x) == pytest.approx(theirs.predict(z), abs=1e-6)


def test_lasso_converges_on_nearly_collinear_powers():
    x = np.linspace(0, 1, 50)[:, None]
    ours = Regressor("polynomial", degree=12, l1=1e-6).fit(x, y := np.sin(9 * x[:, 0]))
    z = standard(PolynomialFeatures(12, include_bias=False).fit_transform(standard(x)))
    assert np.abs(2 * z.T @ (y - ours.predict(x)) / 50).max() == pytest.approx(1e-6, rel=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("mode", ["fresh Hessians", "reused Hessians", "conjugate gradients"])
def test_logistic_regression_defaults_to_scikit_learns_c_of_one(shape, n_classes, mode, monkeypatch):
    if mode != "fresh Hessians":
        monkeypatch.setattr(logistic, "_CHEAP" if mode == "reused Hessians" else "_DENSE", 0)
    x, y = problem(shape, n_classes)
    theirs = LogisticRegression(tol=1e-12, solver="newton-cg", max_iter=1000).fit(standard(x), y)
    assert Classifier().fit(x, y).predict_proba(x) == pytest.approx(theirs.predict_proba(standard(x)), abs=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(("l1", "l2"), [(0.03, 0), (0.001, 0), (0.02, 0.01), (0, 1e-6)])
def test_penalised_logistic_regression_meets_its_optimality_conditions(shape, n_classes, l1, l2):
    x, y = problem(shape, n_classes)
    ours = Classifier(l1=l1, l2=l2).fit(x, y)
    logits, w = x @ ours.coef_.T + ours.intercept_, ours.coef_ * x.std(axis=0)
    error = y[:, None] - expit(logits) if n_classes == 2 else np.eye(4)[y] - softmax(logits, axis=1)
    pull = error.T @ standard(x) / len(x) - 2 * l2 * w
    assert pull[w != 0] == pytest.approx(l1 * np.sign(w[w != 0]), abs=1e-7)
    assert (np.abs(pull) <= l1 + 1e-7).all() and error.mean(axis=0) == pytest.approx(0, abs=1e-7)
    assert l1 < 0.03 or (w == 0).any()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_explicit_zero_penalty_is_honoured(n_classes):
    x, y = problem("tall", n_classes)
    theirs = LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cg").fit(standard(x), y)
    assert Classifier(l2=0).fit(x, y).predict_proba(x) == pytest.approx(theirs.predict_proba(standard(x)), abs=1e-6)


@pytest.mark.parametrize("partly", [False, True])
def test_separable_classes_without_a_penalty_are_called_that(train, partly):
    x, y = problem("tall", 2)
    frame = table(x, y).assign(flag=y * (np.arange(len(y)) < 60 if partly else 1))
    with pytest.raises(ValueError, match="separable"):
        train("classification", frame, data={"target": "y"}, fit={"l2": 0})
    run = train("classification", frame, data={"target": "y"}, sweep={"fit.l2": [0, 0.1]})
    assert run.results["diverged"].tolist() == [5, 0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("intercept", [True, False])
def test_leave_one_out_equals_refitting_in_fixed_coordinates(shape, intercept, train):
    x, y = problem(shape)
    x = np.column_stack([x[:, np.ptp(x, axis=0) > 0], np.arange(len(x)) == 3])  # Row 3 has leverage 1.
    penalties = [0.0, 1e-3, 0.5]
    validation = {"folds": "loo", "test_fraction": 0}
    run = train(
        frame=table(x, y),
        data={"target": "y"},
        model={"intercept": intercept},
        validation=validation,
        sweep={"fit.l2": penalties},
    )
    z = x / x.std(axis=0)
    for l2, (_, found) in zip(penalties, run.results.iterrows(), strict=True):
        errors = []
        for keep in ~np.eye(len(z), dtype=bool):
            own, target = z - intercept * z[keep].mean(axis=0), y - intercept * y[keep].mean()
            ridge = np.vstack([own[keep], np.eye(z.shape[1]) * (l2 * keep.sum()) ** 0.5])
            errors.append((own @ np.linalg.pinv(ridge, rcond=1e-10)[:, : keep.sum()] @ target[keep] - target) ** 2)
        assert found["valid_mse"] == pytest.approx(np.diag(errors).mean(), rel=1e-7)
        assert found["train_mse"] == pytest.approx(
            np.array(errors)[~np.eye(len(z), dtype=bool)].mean(), rel=1e-7, abs=1e-9
        )
    assert len(run.members) == 3


@pytest.mark.parametrize("variant", ["shared", "gaps", "polynomial", "time", "outlier"])
def test_k_fold_equals_a_pipeline_refitted_on_each_fold(variant, train):
    x, y = problem("tall")
    x[7, 2] = {"gaps": np.nan, "outlier": 1e9}.get(variant, x[7, 2])
    model = {"name": "polynomial"} if variant == "polynomial" else {}
    sweep = {"fit.l2": [0.01, 1.0]} | ({"model.degree": [1, 2, 3]} if model else {})
    validation = {"folds": 4, "test_fraction": 0} | ({"time": "x0"} if variant == "time" else {})
    run = train(frame=table(x, y), data={"target": "y"}, model=model, sweep=sweep, validation=validation)
    scored = pd.read_csv(run.path / "out_of_fold.csv")
    for _, member in run.members.iterrows():
        own = scored[scored.fold == member.fold]
        valid = np.isin(np.arange(len(x)), own.row - 1)
        kept = x[:, 0] < x[valid, 0].min() if variant == "time" else ~valid
        terms = PolynomialFeatures(int(member.get("model.degree", 1)), include_bias=False)
        ridge = Ridge(member["fit.l2"] * kept.sum(), solver="svd")
        theirs = make_pipeline(SimpleImputer(), StandardScaler(), terms, StandardScaler(), ridge).fit(x[kept], y[kept])
        assert member["valid_mse"] == pytest.approx(np.mean((theirs.predict(x[valid]) - y[valid]) ** 2), rel=1e-7)
        assert member["train_mse"] == pytest.approx(np.mean((theirs.predict(x[kept]) - y[kept]) ** 2), rel=1e-7)
        if member.setting == run.summary["best"]["index"]:
            assert own.prediction.to_numpy() == pytest.approx(theirs.predict(x[valid]), rel=1e-6)


@pytest.mark.parametrize("penalty", [{"l2": 0.05}, {"l1": 0.3}])
@pytest.mark.parametrize("method", ["sgd", "adam"])
@pytest.mark.parametrize("kind", [Regressor, Classifier])
def test_gradient_descent_converges_to_the_exact_answer(kind, method, penalty):
    x, y = problem("tall", 2 if kind is Classifier else 0)
    penalty = {name: value / (10 if kind is Classifier else 1) for name, value in penalty.items()}
    exact = kind("polynomial", **penalty).fit(x[:, :3], y)
    steps = {"method": method, "lr": 0.1, "batch_size": "full", "epochs": 6000, "schedule": "cosine"}
    found = kind("polynomial", **steps, **penalty).fit(x[:, :3], y)
    assert found._outputs(x[:, :3]) == pytest.approx(exact._outputs(x[:, :3]), abs=0.01)
    assert type(found.module_) is type(exact.module_) is fa_torch.Polynomial


def test_auto_starts_the_lasso_path_where_every_weight_is_zero(train):
    x, y = problem("tall")
    run = train(frame=table(x, y), data={"target": "y"}, fit={"l1": "auto"}, validation={"test_fraction": 0})
    assert run.results["fit.l1"].max() == pytest.approx(2 * np.abs(standard(x).T @ y).max() / len(y), rel=2e-3)
    assert 0 < run.summary["best"]["index"] < len(run.results) - 1


def test_powers_of_calendar_years_keep_their_digits(train):
    year = np.arange(1990.0, 2025.0)
    run = train(
        frame=pd.DataFrame({"year": year, "y": (year - 2000) ** 3 + 7}),
        data={"target": "y"},
        model={"name": "polynomial", "degree": 3},
    )
    expected = {"intercept": 7 - 8e9, "year": 1.2e7, "year^2": -6000, "year^3": 1}
    assert coefficients(run).to_dict() == pytest.approx(expected, rel=1e-11)


def test_chosen_terms_that_omit_a_factor_are_not_shifted(train):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(3, 9, (30, 2)), columns=["a", "b"]).eval(
        "y = 1 + 2*a**2 - 3*a*b"
    )
    run = train(frame=frame, data={"target": "y"}, model={"name": "polynomial", "terms": ["a^2", "b*a"]})
    assert coefficients(run).to_dict() == pytest.approx({"intercept": 1, "a^2": 2, "a*b": -3})


@pytest.mark.parametrize("name", ["Norris", "NoInt1", "NoInt2", "Longley", "Filip", "Wampler1", "Wampler2", "Wampler5"])
def test_nists_certified_coefficients(reference, name, tmp_path, cli):
    lines = (reference / "nist" / f"{name}.dat").read_text().splitlines()
    certified = np.array(
        [
            float(words[1])
            for words in map(str.split, lines[:60])
            if words and words[0][:1] == "B" and words[0][1:].isdigit()
        ]
    )
    cells = pd.read_csv(StringIO("\n".join(lines[60:])), sep=r"\s+", header=None, dtype=str)
    cells.add_prefix("c").to_csv(tmp_path / "t.csv", index=False)
    model = (
        "{name: linear}"
        if name == "Longley"
        else "{intercept: false}"
        if "NoInt" in name
        else f"{{name: polynomial, degree: {len(certified) - 1}}}"
    )
    (tmp_path / "c.yaml").write_text(f"task: regression\ndata: {{path: t.csv, target: c0}}\nmodel: {model}")
    assert cli("train", tmp_path / "c.yaml", "validation.folds=null", "report=false", "--out", tmp_path / "run")[0] == 0
    found = pd.read_csv(tmp_path / "run" / "coefficients.csv")["value"].to_numpy()
    assert found == pytest.approx(certified, rel=10**-6.5 if name == "Wampler5" else 1e-9, abs=0)


@pytest.mark.parametrize(
    ("l1", "expected", "error"),
    [
        (0.0, [2.465, 0.680, 0.263, -0.141, 0.210, 0.305, -0.288, -0.021, 0.267], 0.521),
        (0.4184, [2.468, 0.533, 0.169, 0, 0.002, 0.094, 0, 0, 0], 0.479),
    ],
)
def test_the_prostate_table(reference, train, tmp_path, l1, expected, error):
    frame = pd.read_csv(reference / "esl" / "prostate.data", sep="\t", index_col=0)
    trained, inputs = frame.pop("train") == "T", frame.columns[:8]
    frame[inputs] = (frame[inputs] - frame[inputs].mean()) / frame[inputs].std()
    frame[~trained].to_csv(tmp_path / "test.csv", index=False)
    run = train(
        frame=frame[trained], data={"target": "lpsa"}, fit={"l1": l1}, validation={"test": tmp_path / "test.csv"}
    )
    assert coefficients(run).tolist() == pytest.approx(expected, abs=1.1e-3)
    assert run.summary["best"]["metrics"]["test_mse"] == pytest.approx(error, abs=1e-3)


def test_the_solvers_make_no_tensor_on_the_default_device():
    # With meta as the default, a tensor that does not follow the data's device cannot be mixed with it.
    x, y = problem("deficient", 3)
    rows, l1, l2 = torch.tensor(np.column_stack([np.ones(len(x)), x, y])), np.array([0, 0.01]), np.array([0.1, 0])
    scaled, labels = torch.ones(x.shape[1], dtype=torch.bool), torch.tensor(y)
    chunks = Chunks.of(*rows.shape, lambda piece: rows[piece].clone(), rows.device)
    with torch.device("meta"):
        system = qr_reduction.standardise(qr_reduction.reduce_rows(chunks, True), len(x), 1, True, scaled)
        found = [fits.fit_regression(system, l1, l2), fits.fit_classes(system, chunks, labels, 3, l1, l2)]
        [residuals] = fits.Spectrum(system, True).left_out(torch.from_numpy(l2), chunks, lambda first, _: first)
    assert all(fit.solutions.isfinite().all() for fit in found) and residuals.isfinite().all()


@pytest.mark.parametrize(("n_classes", "folds", "l2"), [(0, "loo", 0.1), (0, 3, 0), (2, 3, 0.01), (3, 3, 0.01)])
def test_many_chunks_on_many_threads_give_what_one_does(train, monkeypatch, n_classes, folds, l2):
    config = {"data": {"target": "y"}, "fit": {"l2": l2}, "validation": {"folds": folds}}
    task, frame = "classification" if n_classes else "regression", table(*problem("tall", n_classes))
    whole = train(task, frame, **config)
    monkeypatch.setattr("fa_torch.solvers.chunks.chunk_rows", lambda width, device: 19)
    pd.testing.assert_frame_equal(train(task, frame, **config).results, whole.results, rtol=1e-7)
