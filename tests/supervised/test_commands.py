"""init, train and predict, as an analyst calls them."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.config import text


def initial(cli, frame, folder, target):
    frame.to_csv(folder / "table.csv", index=False)
    status, config, error = cli("init", folder / "table.csv", "--target", target)
    assert status == 0, error
    (folder / "study.yaml").write_text(config)
    return text.parse(config), config


def test_three_commands_from_a_spreadsheet_to_predictions(cli, houses, tmp_path):
    houses = houses.assign(
        id=np.arange(203) + 1000, remark=[f"=note {i}" for i in range(203)], log_price=np.log(houses.price)
    )
    houses.loc[9, "price"] = np.nan
    config, printed = initial(cli, houses, tmp_path, "price")
    assert config["task"] == "regression" and config["data"]["drop"] == ["id", "remark", "log_price"]
    assert "a copy of price" in printed and {g["model"][0]["name"] for g in config["sweep"]} == {
        "linear",
        "polynomial",
        "mlp",
    }
    status, output, _ = cli("train", tmp_path / "study.yaml", "--out", tmp_path / "run")
    assert (
        status == 0
        and "Left out 1 rows" in output
        and "age (3 missing, imputed)" in output
        and "town (3 levels)" in output
    )
    assert "untouched test rows" in output and "tensorboard --logdir" in output

    new = houses[["remark", "town", "age", "area"]].copy()
    new.loc[0, "town"], new.loc[1, ["town", "age", "area"]] = "Nowhere", None
    new.to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    assert cli("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "priced.csv")[0] == 0
    priced = pd.read_csv(tmp_path / "priced.csv")
    assert list(priced) == [*new, "prediction"] and priced.prediction.notna().all() and priced.remark[5] == "'=note 5"
    assert (priced.prediction - houses.price)[2:].std() < 8000
    new[7:8].to_csv(tmp_path / "one.csv", index=False)
    single = pd.read_csv(StringIO(cli("predict", tmp_path / "run", tmp_path / "one.csv")[1]))
    assert single.prediction[0] == pytest.approx(priced.prediction[7], rel=1e-12)


def test_predict_names_a_missing_column_and_never_overwrites_its_input(cli, train, houses, tmp_path):
    run = train(frame=houses, data={"target": "price"})
    houses.drop(columns="age").to_csv(tmp_path / "short.csv", index=False)
    status, _, error = cli("predict", run.path, tmp_path / "short.csv")
    assert status == 2 and "no column age" in error
    houses.to_csv(path := tmp_path / "all.csv", index=False)
    before = path.read_bytes()
    assert cli("predict", run.path, path, "--out", path)[0] == 2 and path.read_bytes() == before
    assert cli("predict", run.path, path, "--out", run.path / "model" / "model.json")[0] == 2


@pytest.mark.parametrize("labels", [["cheap", "dear"], [10, 2], [False, True], ["007", "08"], [0.5, 1.5], ["1", "2"]])
def test_classes_come_out_as_the_users_own_labels(train, houses, labels):
    frame = houses.assign(price=np.array(labels)[(houses.area > 150).to_numpy(int)])
    model = fa_torch.load(train("classification", frame, data={"target": "price"}))
    assert model.predict(pd.DataFrame({"area": [50, 199], "age": 9, "town": "Ayr"})).tolist() == labels
    assert model.classes.tolist() == labels  # The rarer one is positive, and comes last.


def test_init_groups_by_an_id_that_repeats_and_orders_by_a_date(cli, houses, tmp_path):
    assert (
        initial(cli, houses.assign(owner_id=np.arange(203) % 50), tmp_path, "price")[0]["validation"]["group"]
        == "owner_id"
    )
    dated = houses.assign(sold=pd.date_range("2020-01-01", periods=203))
    assert initial(cli, dated, tmp_path, "price")[0]["validation"]["time"] == "sold"


@pytest.mark.parametrize("count", [8, 30])
def test_init_groups_by_patient_though_they_are_few_or_one_is_missing(cli, houses, tmp_path, count):
    frame = houses.assign(patient_id=[None, *(f"P{i % count}" for i in range(202))])
    assert initial(cli, frame, tmp_path, "price")[0]["validation"]["group"] == "patient_id"
    assert cli("train", tmp_path / "study.yaml", "fit.epochs=1", "report=false", "--out", tmp_path / "run")[0] == 0


def test_init_keeps_a_smooth_curves_input_and_drops_a_flag_that_is_empty_for_one_class(cli, houses, tmp_path):
    curve = pd.DataFrame({"hours": np.arange(1, 41), "rain": houses.area[:40]}).eval("y = hours ** 3 + hours")
    assert "drop" not in initial(cli, curve, tmp_path, "y")[0]["data"]
    frame = houses.assign(price=houses.area > 100, sold=np.where(houses.area > 100, "yes", None))
    assert initial(cli, frame, tmp_path, "price")[0]["data"]["drop"] == ["area", "sold"]


def test_predicted_classes_are_spelled_as_in_the_file(cli, train, houses, tmp_path):
    houses.assign(price=np.where(houses.area > 150, "TRUE", "FALSE")).to_csv(path := tmp_path / "t.csv", index=False)
    run = train("classification", data={"path": path, "target": "price"})
    assert set(pd.read_csv(StringIO(cli("predict", run.path, path)[1]), dtype=str).prediction) == {"TRUE", "FALSE"}


def test_init_chooses_the_threshold_for_a_rare_class_and_the_report_leads_with_recall(cli, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 2)), columns=["a: #1", "b"])
    config, _ = initial(cli, frame.assign(fraud=np.where(frame.sum(axis=1) > 2.9, "yes", "no")), tmp_path, "fraud")
    assert config["threshold"] == "auto" and config["data"]["positive"] == "yes"
    output = cli("train", tmp_path / "study.yaml", "fit.epochs=3", "report=false", "--out", tmp_path / "run")[1]
    assert "untouched test rows: balanced accuracy" in output and "recall" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "extra", "metric", "least"),
    [
        ("titanic_train.csv", "Survived", [], "accuracy", 0.77),
        ("penguins.csv", "species", [], "accuracy", 0.97),
        ("winequality-red.csv", "quality", [], "r2", 0.33),
        ("kaggle_breast_cancer_data.csv", "diagnosis", [], "accuracy", 0.96),
        ("ENB2012_data.xlsx", "Y1", [], "r2", 0.99),
        ("AirQualityUCI.csv", "CO(GT)", ["data.missing=-200"], "r2", 0.7),
        ("auto-mpg.data", "mpg", ["data.columns=[mpg,cylinders,size,power,weight,pace,year,origin,name]"], "r2", 0.85),
    ],
)
def test_three_commands_on_real_tables(cli, reference, tmp_path, name, target, extra, metric, least):
    (tmp_path / "c.yaml").write_text(cli("init", reference / "tables" / name, "--target", target, *extra)[1])
    assert cli("train", tmp_path / "c.yaml", "report=false", "--out", tmp_path / "run")[0] == 0
    assert pd.read_csv(tmp_path / "run" / "results.csv").query("rank == 1")[f"valid_{metric}"].item() > least
    assert cli("predict", tmp_path / "run", reference / "tables" / name, "--out", tmp_path / "p.csv")[0] == 0
    assert pd.read_csv(tmp_path / "p.csv").prediction.notna().all()


@pytest.mark.slow
def test_housing_from_inits_config_beats_49_000(cli, reference, tmp_path):
    (tmp_path / "c.yaml").write_text(
        cli("init", reference / "tables" / "housing.csv", "--target", "median_house_value")[1]
    )
    run = fa_torch.train(
        tmp_path / "c.yaml", tmp_path / "run", overrides=["validation.test_fraction=0", "report=false"]
    )
    assert run.summary["best"]["metrics"]["valid_rmse"] < 49_000


def test_init_lists_the_faulty_cells_of_all_columns_in_one_refusal(cli, houses, tmp_path):
    typed = houses.astype(object)
    typed.loc[5, "area"], typed.loc[9, "age"], typed.loc[12, "price"] = "1O4", "4O", "12x"
    typed.to_csv(tmp_path / "typed.csv", index=False)
    status, _, error = cli("init", tmp_path / "typed.csv", "--target", "price")
    assert status == 2 and all(cell in error for cell in ("'1O4'", "'4O'", "'12x'"))
