"""init drops what gives the class away, and marks codes for missing."""

import numpy as np
import pandas as pd
import pytest

from fa_torch import api
from fa_torch.config import text

GIVEAWAYS = {
    "amount": lambda y, rng: (y == 1) * rng.uniform(5, 50, len(y)),
    "signed amount": lambda y, rng: (y == 1) * rng.normal(size=len(y)),
    "ranges": lambda y, rng: y + rng.uniform(0, 0.9, len(y)),
    "ranges with gaps": lambda y, rng: np.where(rng.random(len(y)) < 0.1, np.nan, y + rng.uniform(0, 0.9, len(y))),
    "levels": lambda y, rng: [f"reason {5 * label + rng.integers(5)}" for label in y],
    "numbered levels": lambda y, rng: y + 10 * rng.integers(4, size=len(y)),
    "missing number": lambda y, rng: np.where(y == 1, rng.normal(size=len(y)), np.nan),
    "missing word": lambda y, rng: np.where(y == 1, None, rng.choice(["a", "b"], len(y))),
    "missing date": lambda y, rng: pd.Series(pd.date_range("2020-01-01", periods=len(y))).where(y == 1),
    "coded as missing": lambda y, rng: np.where(y == 1, -999, rng.uniform(size=len(y))),
}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("kind", GIVEAWAYS)
def test_a_giveaway_is_dropped(init, rng, kind, n_classes):
    y = rng.integers(n_classes, size=400)
    config = init(pd.DataFrame({"x": y + rng.normal(size=400), "after": GIVEAWAYS[kind](y, rng), "y": y}))
    assert config["data"]["drop"] == ["after"] and config["validation"]["group"] is None


def test_honest_strong_columns_are_kept(init, rng):
    from sklearn.datasets import load_iris, load_wine

    iris, wine = (load(as_frame=True).frame.rename(columns={"target": "y"}) for load in (load_iris, load_wine))
    tiny = pd.DataFrame({"a": range(12), "b": rng.normal(size=12), "y": np.arange(12) > 5})
    for frame in (iris, iris[:100], wine, tiny):
        assert init(frame)["data"]["drop"] == []


@pytest.mark.parametrize("code", [-200, -999, 9999, -1, 999.9])
@pytest.mark.parametrize("column", ["x", "y"])
def test_a_code_for_missing_is_written(init, rng, code, column):
    frame = pd.DataFrame(rng.uniform(20, 90, (300, 2)).round(1), columns=["x", "y"])
    frame.loc[::15, column] = code
    assert init(frame)["data"]["missing"] == [code]
    assert init(frame, "data.missing=[]")["data"]["missing"] == []


def test_several_codes_are_found_and_leave_a_target_of_two_classes(init, rng):
    frame = pd.DataFrame({"x": rng.normal(size=300), "y": rng.integers(2, size=300)})
    frame.loc[:9, "x"], frame.loc[10:19, "x"], frame.loc[20:29, "x"], frame.loc[30:39, "y"] = -999, -998, 9999, -99
    config = init(frame)
    assert sorted(config["data"]["missing"]) == [-999, -998, -99, 9999] and config["task"] == "classification"


def test_zeros_caps_and_signs_are_no_codes(init, rng):
    gain = np.where(rng.random(2000) < 0.9, 0, rng.lognormal(8.5, 0.8, 2000).clip(max=40_000).round())
    gain[:15] = 99_999
    frame = pd.DataFrame({"gain": gain, "salary": rng.uniform(5e4, 6e4, 2000) * (rng.random(2000) < 0.7)})
    frame = frame.assign(sign=rng.integers(-1, 2, 2000), change=rng.integers(-1, 30, 2000))
    assert init(frame.assign(y=rng.normal(800, 150, 2000).clip(max=999)))["data"]["missing"] == []


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("tables/penguins.csv", "species", {}),
        ("tables/kaggle_breast_cancer_data.csv", "diagnosis", {"drop": ["id"]}),
        ("tables/AirQualityUCI.csv", "CO(GT)", {"missing": [-200]}),
        ("suite/amazon_access.parquet", "ACTION", {}),
        ("suite/king_county.parquet", "price", {}),
        ("suite/ames.parquet", "price", {}),
    ],
)
def test_real_tables_keep_their_inputs(reference, name, target, expected):
    config = text.parse(api.starter_config(reference / name, [target]))
    assert {key: value for key, value in config["data"].items() if key in ("drop", "missing", "types")} == expected
    assert "group" not in config["validation"]


@pytest.mark.parametrize("n_rows", [60, 250])
@pytest.mark.parametrize("rule", [lambda score: score > 0.3, lambda score: abs(score) > 0.7])
def test_the_score_behind_the_class_is_dropped_from_a_small_table(init, rng, n_rows, rule):
    score = rng.normal(size=n_rows)
    frame = pd.DataFrame({"x": 2.5 * rule(score) + rng.normal(size=n_rows), "score": score, "y": rule(score)})
    assert init(frame)["data"]["drop"] == ["score"]


@pytest.mark.parametrize(
    ("values", "odd", "missing"),
    [(range(-80, 81), -250, [-250]), (range(10, 30), 255, [255]), ([9, 19, 29, 49, 99], 999, [])],
)
def test_a_code_for_missing_is_told_from_a_price(init, rng, values, odd, missing):
    frame = pd.DataFrame({"x": rng.choice(values, 400), "y": rng.normal(size=400)})
    frame.loc[::15, "x"] = odd
    assert init(frame)["data"]["missing"] == missing
