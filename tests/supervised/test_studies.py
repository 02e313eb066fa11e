import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.datasets import load_breast_cancer

import fa_torch

NETWORK = {
    "model": {"name": "mlp", "hidden": [8]},
    "fit": {"epochs": 5, "patience": 2},
    "sweep": {"fit.lr": [0.003, 0.03]},
}
RIDGE = {"sweep": {"fit.l2": [1e-3, 1.0]}}
FAMILIES = [NETWORK, RIDGE, {"fit": {"l1": "auto"}}, RIDGE | {"model": {"name": "polynomial"}}]


def out_of_fold(run):
    return pd.read_csv(run.path / "out_of_fold.csv")


def labelled(n_rows, n_classes=2, shift=0.0, noise=1.0):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=list("abcd"))
    return frame.assign(y=np.digitize(frame.a + noise * rng.normal(size=n_rows), np.arange(n_classes - 1) + shift))


def test_the_lectures_equations_and_table(configs, tmp_path):
    run = fa_torch.train(configs / "lecture" / "degrees.yaml", tmp_path / "a", overrides=["report=false"])
    train = [0.2178, 0.1495, 0.1370, 0.1243, 0.0747, 0.0601, 0.0464, 0]
    valid = [0.3543, 0.3070, 0.4739, 1.1720, 1.3048, 1.3107, 33.4023, 4468.74]
    assert run.results["train_mse"][:8].tolist() == pytest.approx(train, abs=5.1e-5)
    assert run.results["valid_mse"][:8].tolist() == pytest.approx(valid, abs=5.1e-5, rel=2e-6)
    assert run.summary["best"]["setting"] == {"model.degree": 2}
    assert pd.read_csv(run.path / "coefficients.csv")["value"].tolist() == pytest.approx(
        [0.73961, 1.74737, 0.68670], abs=5e-6
    )
    line = fa_torch.train(configs / "lecture" / "line.yaml", tmp_path / "b", overrides=["report=false"])
    assert "y = 1.61017 x + 1.05881" in json.loads((line.path / "report.json").read_text())["headline"]


def test_gradient_descent_from_zero_finds_the_least_norm(configs, tmp_path):
    path = configs / "lecture" / "minimum_norm.yaml"
    runs = [
        fa_torch.train(path, tmp_path / str(len(o)), overrides=["report=false", *o])
        for o in ([], ["fit={method: exact}"])
    ]
    descended, exact = (pd.read_csv(run.path / "coefficients.csv")["value"].tolist() for run in runs)
    assert descended == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_test_rows_values_change_neither_selection_nor_validation(train, houses, family):
    config = {"data": {"target": "price"}, **family}
    first = train(frame=houses, **config)
    test = ~np.isin(np.arange(len(houses)) + 1, out_of_fold(first).row)
    assert test.sum() == first.summary["test_rows"] == 41
    houses.loc[test, ["age", "town", "price"]] = np.nan, "Aaa", -5.0
    houses.loc[test, "area"] = 1e6 + np.arange(41)  # Equal rows would be copies, which move the splits.
    second = train(frame=houses, **config)
    pd.testing.assert_frame_equal(first.members, second.members, check_exact=True)
    assert first.summary["best"]["setting"] == second.summary["best"]["setting"]
    assert second.summary["best"]["metrics"]["test_mse"] > 100 * first.summary["best"]["metrics"]["test_mse"]


def test_patience_never_watches_the_fold_that_scores(train, houses):
    config = {"data": {"target": "price"}, "model": NETWORK["model"], "fit": {"patience": 2, "lr": 0.05}}
    first = train(frame=houses, **config)
    rows = out_of_fold(first).query("fold == 0")
    houses.loc[rows.row - 1, "price"] *= -3
    assert out_of_fold(train(frame=houses, **config)).query("fold == 0").prediction.equals(rows.prediction)


def test_a_members_score_does_not_depend_on_the_rest_of_the_study(train, houses):
    houses.loc[:2, "town"] = "Deal"  # Rare, so that folds differ in width.
    houses.loc[3, "town"] = "Ely"
    config = {
        "data": {"target": "price"},
        "model": NETWORK["model"],
        "precision": "float64",
        "validation": {"test_fraction": 0},
    }
    alone = train(frame=houses, fit={"method": "sgd", "epochs": 9}, **config)
    swept = train(frame=houses, fit={"method": "sgd", "epochs": 9}, sweep={"fit.lr": [1e3, 0.01]}, seeds=2, **config)
    same = swept.members.query("`fit.lr` == 0.01 and seed == 0")
    assert same.valid_mse.tolist() == pytest.approx(alone.members.valid_mse.tolist(), rel=1e-10)
    assert swept.results["diverged"].tolist() == [10, 0] and swept.summary["best"]["setting"] == {"fit.lr": 0.01}


@pytest.mark.parametrize("family", FAMILIES[:2] + FAMILIES[3:])
def test_a_columns_units_never_change_the_fit(train, houses, family):
    config = {"data": {"target": "price"}, "precision": "float64", **family}
    moved = houses.assign(area=houses.area * 1e-40, age=houses.age * 1e3 + 1e9)
    assert train(frame=moved, **config).results.valid_mse.tolist() == pytest.approx(
        train(frame=houses, **config).results.valid_mse.tolist(), rel=1e-6
    )


@pytest.mark.parametrize("family", [NETWORK, RIDGE])
def test_pure_noise_scores_at_chance(train, family):
    found = train("classification", labelled(2000, noise=1e9), data={"target": "y"}, **family).summary["best"][
        "metrics"
    ]
    assert [found[name] for name in ("valid_auc", "test_auc", "test_accuracy")] == pytest.approx([0.5] * 3, abs=0.07)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_class_metrics_equal_scikit_learns(train, n_classes):
    run = train("classification", labelled(303, n_classes, 0.5).round(0), data={"target": "y"})
    rows, found = out_of_fold(run), run.summary["best"]["metrics"]
    chances, average = rows.filter(like="probability").to_numpy(), "binary" if n_classes == 2 else "macro"
    hot = np.eye(n_classes)[rows.actual]
    by_fold = [(hot[rows.fold == f, n_classes == 2 :], chances[rows.fold == f, n_classes == 2 :]) for f in range(5)]
    expected = {
        "log_loss": metrics.log_loss(rows.actual, chances),
        "accuracy": metrics.accuracy_score(rows.actual, rows.prediction),
        "balanced_accuracy": metrics.balanced_accuracy_score(rows.actual, rows.prediction),
        "precision": metrics.precision_score(rows.actual, rows.prediction, average=average),
        "recall": metrics.recall_score(rows.actual, rows.prediction, average=average),
        "auc": np.mean([metrics.roc_auc_score(*fold) for fold in by_fold]),
        "average_precision": np.mean([metrics.average_precision_score(*fold) for fold in by_fold]),
    }
    assert {name: found[f"valid_{name}"] for name in expected} == pytest.approx(expected)


def test_regression_metrics_pool_the_folds_and_intervals_are_students(train, houses):
    run = train(frame=houses, data={"target": "price"})
    rows, found = out_of_fold(run), run.summary["best"]["metrics"]
    assert found["valid_r2"] == pytest.approx(metrics.r2_score(rows.actual, rows.prediction))
    folds = (rows.actual - rows.prediction).pow(2).groupby(rows.fold).mean()
    assert found["valid_mse_high"] - found["valid_mse"] == pytest.approx(stats.t.ppf(0.975, 4) * stats.sem(folds))
    assert run.summary["baseline"]["r2"] == pytest.approx(0, abs=0.05)


def test_a_chosen_threshold_finds_a_rare_class(train):
    frame = labelled(6000, shift=2.9)
    plain, chosen = (train("classification", frame, data={"target": "y"}, threshold=t, **RIDGE) for t in (0.5, "auto"))
    assert (
        plain.summary["best"]["metrics"]["test_recall"] < 0.4 < 0.7 < chosen.summary["best"]["metrics"]["test_recall"]
    )
    rows = out_of_fold(chosen)
    false, true, _ = metrics.roc_curve(rows.actual, rows.probability_1)
    assert metrics.balanced_accuracy_score(rows.actual, rows.prediction) == pytest.approx(
        (1 + (true - false).max()) / 2
    )
    model = fa_torch.load(chosen)
    assert (model.predict(frame) == (model.predict_proba(frame)[:, 1] > chosen.summary["threshold"])).all()


@pytest.mark.parametrize("family", [{}, {"model": NETWORK["model"], "fit": {"epochs": 3}}])
def test_leave_one_out_copes_with_a_class_of_one_row(train, family):
    frame = labelled(14)
    frame.loc[0, "y"] = 2
    run = train("classification", frame, data={"target": "y"}, validation={"folds": "loo"}, **family)
    assert len(run.members) == 14 and run.summary["diverged"] == 0 and "valid_auc" not in run.results


def test_grouping_stops_a_model_from_recognising_its_rows(train):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30, 41))).add_prefix("c").assign(who=range(30)).loc[np.arange(180) % 30]
    leaky = train(frame=frame, data={"target": "c0", "drop": "who"}, validation={"copies": "split"})
    honest = train(frame=frame, data={"target": "c0"}, validation={"group": "who"})
    assert leaky.results.valid_r2[0] > 0.99 and honest.results.valid_r2[0] < 0.2


def test_the_winner_is_refitted_on_every_row_and_predicts_in_a_new_process(train, houses, tmp_path):
    run = train(frame=houses, data={"target": "price"}, sweep={"fit.l2": [0, 10]})
    design = pd.get_dummies(houses.drop(columns="price").fillna(houses.age.mean()), dtype=float).to_numpy()
    houses.to_parquet(tmp_path / "t.parquet")
    code = "import sys, fa_torch, pandas\n"
    code += "print(fa_torch.load(sys.argv[1]).predict(pandas.read_parquet(sys.argv[2])).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code, run.path, tmp_path / "t.parquet"])
    assert json.loads(printed) == pytest.approx(design @ np.linalg.lstsq(design, houses.price)[0])


def test_a_users_module_trains_from_a_config_beside_it(configs, tmp_path):
    run = fa_torch.train(configs / "custom" / "gated.yaml", tmp_path, overrides=["report=false", "validation.folds=2"])
    assert run.summary["best"]["metrics"]["test_r2"] > 0.9
    assert fa_torch.load(run).predict(pd.DataFrame({"x0": [0.5], "x1": [0.0]})) == pytest.approx([1.0], abs=0.2)


def test_several_targets_are_fitted_and_predicted_together(train, houses):
    run = train(frame=houses, data={"target": ["price", "area"]}, model=NETWORK["model"], fit={"epochs": 3})
    assert fa_torch.load(run).predict(houses).mean(axis=0) == pytest.approx(
        houses[["price", "area"]].mean().to_numpy(), rel=0.2
    )


def test_if_all_diverge_the_command_says_what_to_change_and_frees_the_folder(cli, configs, tmp_path):
    command = [
        "train",
        configs / "lecture" / "step_sizes.yaml",
        "--out",
        tmp_path,
        "report=false",
        "sweep=null",
        "fit={method: sgd}",
    ]
    status, _, error = cli(*command, "fit.lr=50")
    assert status == 2 and "Lower fit.lr" in error and "Traceback" not in error
    assert cli(*command, "fit.lr=0.05")[0] == 0


def test_wdbc_test_accuracy_averages_at_least_95_percent(configs, tmp_path):
    runs = [
        fa_torch.train(configs / "wdbc_mlp.yaml", tmp_path / str(s), overrides=[f"seed={s}", "report=false"])
        for s in range(5)
    ]
    assert np.mean([run.summary["best"]["metrics"]["test_accuracy"] for run in runs]) >= 0.95
    assert len(runs[0].members) == 200 and runs[0].summary["positive"] == "malignant"
    cancer = load_breast_cancer(as_frame=True)
    assert (fa_torch.load(runs[0]).predict(cancer.data) == cancer.target_names[cancer.target]).mean() > 0.97


@pytest.mark.parametrize("family", [*FAMILIES[:2], FAMILIES[3]])
def test_a_trained_module_exports_and_runs_without_the_package(train, houses, tmp_path, family):
    model = fa_torch.load(train(frame=houses, data={"target": "price"}, **family))
    x = model.encode(houses)
    program = torch.export.export(model.module, (x[:5],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert program.module()(x)[:, 0].tolist() == pytest.approx(model.predict(houses).tolist())
    if "model" in family and family is not NETWORK:
        torch.export.save(program, tmp_path / "model.pt2")
        code = "import sys, torch; sys.modules['fa_torch'] = None\n"
        code += f"print(torch.export.load(sys.argv[1]).module()(torch.tensor({x[:2].tolist()}, dtype=float))[0].item())"
        assert float(subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.pt2"])) == pytest.approx(
            model.predict(houses)[0]
        )


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_lower_precisions_still_learn(train, houses, precision):
    run = train(
        frame=houses,
        data={"target": "price"},
        model=NETWORK["model"],
        fit={"epochs": 15, "lr": 0.03},
        precision=precision,
    )
    assert run.results.valid_r2[0] > 0.95


@pytest.mark.cuda
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES,
        {"validation": {"folds": "loo"}},
        {"fit": {"method": "sgd", "epochs": 5}},
        {"model": {"name": "polynomial"}, "fit": {"method": "adam", "epochs": 5}},
        {"model": {"name": "custom", "factory": "torch.nn:Linear"}, "fit": {"epochs": 5}},
    ],
)
def test_cuda_agrees_with_the_cpu(train, task, family):
    cpu, cuda = (
        train(task, labelled(120), data={"target": "y"}, precision="float64", device=d, **family)
        for d in ("cpu", "cuda")
    )
    assert cuda.summary["device"] == "cuda"
    pd.testing.assert_frame_equal(cpu.results, cuda.results, rtol=1e-5)


def test_a_chosen_threshold_finds_nothing_in_noise(train):
    frame, found = labelled(500), []
    for seed in range(15):
        frame["y"] = np.random.default_rng(seed).permutation(500) < 10
        found.append(
            train("classification", frame, data={"target": "y"}, threshold="auto").results.valid_balanced_accuracy[0]
        )
    assert np.mean(found) == pytest.approx(0.5, abs=0.05)


def test_settings_can_be_selected_by_recall_but_not_by_an_undefined_metric(train):
    config = {"data": {"target": "y"}, "sweep": {"fit.l2": [100, 1, 0.01]}}
    run = train("classification", labelled(200), threshold="auto", select="valid_recall", **config)
    assert run.summary["best"]["metrics"]["valid_recall"] == pytest.approx(run.results.valid_recall.max())
    frame = labelled(60).eval("g = 2 * (index % 3) + y")
    with pytest.raises(ValueError, match="valid_auc is undefined"):
        train("classification", frame, validation={"group": "g", "folds": "loo"}, select="valid_auc", **config)


def test_a_polynomial_multiplies_no_two_levels_of_one_category(train):
    frame = labelled(900).assign(c=[f"level {i % 90}" for i in range(900)]).drop(columns="d")
    run = train(
        frame=frame, data={"target": "y"}, model={"name": "polynomial", "degree": 3}, validation={"folds": None}
    )
    assert run.summary["terms"] == 10 + 90 * 6  # Terms in a and b up to degree 3, and up to 2 beside each level.


def test_a_test_file_that_shares_groups_is_not_called_untouched(train, houses, tmp_path):
    houses[:20].to_csv(tmp_path / "test.csv", index=False)
    run = train(
        frame=houses[20:],
        data={"target": "price"},
        validation={"folds": 3, "group": "town", "test": tmp_path / "test.csv"},
    )
    assert "3 of their values of town are in the training rows" in (run.path / "report.json").read_text()


OWN = """
import torch
from torch import nn
class Waves(nn.Linear):
    def __init__(self, n_in, n_out, registered):
        super().__init__(32, n_out)
        if registered:
            self.register_buffer("waves", torch.randn(n_in, 32), persistent=False)
        else:
            self.waves = torch.randn(n_in, 32)
    def forward(self, x):
        return super().forward((x @ self.waves).sin())
def twice(n_in, n_out):
    shared = nn.Linear(4, 4)
    return nn.Sequential(nn.Linear(n_in, 4), shared, nn.Tanh(), shared, nn.Linear(4, n_out))
"""


@pytest.mark.parametrize(("name", "kwargs"), [("Waves", {"registered": True}), ("twice", {})])
def test_a_users_module_is_saved_whole(train, tmp_path, name, kwargs):
    (tmp_path / "own.py").write_text(OWN)
    frame, model = labelled(80), {"factory": f"{tmp_path}/own:{name}", "kwargs": kwargs}
    run = train(frame=frame, data={"target": "y"}, model=model, fit={"epochs": 3}, validation={"folds": None}, seeds=2)
    assert np.mean((fa_torch.load(run).predict(frame) - frame.y) ** 2) == pytest.approx(
        run.members.train_mse[0], rel=1e-5
    )
    with pytest.raises(ValueError, match="waves is drawn at random"):
        train(
            frame=frame,
            data={"target": "y"},
            model={"factory": f"{tmp_path}/own:Waves", "kwargs": {"registered": False}},
        )
