"""A trained model reads new rows as training would have, and says which are unlike any that it saw."""

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.supervised import predictor


@pytest.fixture
def shops():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "land": rng.choice(["DE", "FR"], 80),
            "open": rng.random(80) < 0.5,
            "size": np.linspace(10, 20, 80),
            "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 300, 80), "D"),
            "remark": np.nan,
        }
    )
    return frame.assign(y=5.0 * (frame.land == "FR") + 3 * frame.open + frame["size"])


def test_the_command_counts_unfamiliar_cells_by_column_over_all_chunks(shops, train, cli, tmp_path, monkeypatch):
    run = train(frame=shops, data={"target": "y"})
    monkeypatch.setattr(predictor, "_CHUNK_CELLS", 1)
    new = pd.concat([shops] * 30, ignore_index=True).assign(remark="closed", open="yes")
    new.loc[0, ["land", "size"]] = "fr", 24.0
    new.to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict", run.path, tmp_path / "new.csv")[::2] == (0, "")

    new.loc[[1, 2, 2000], "land"], new.loc[[5, 2300], "size"] = "Spain", [26.0, 4.0]
    new.to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict", run.path, tmp_path / "new.csv")[2].splitlines() == [
        "land: 3 rows have a level unseen in training ('Spain').",
        "size: 2 rows have a value far outside the training range (10 to 20).",
    ]


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("kind", ["run", "frame", "array"])
def test_every_way_to_predict_takes_other_spellings(shops, train, kind, capsys):
    x = shops.drop(columns="y")
    if kind == "run":
        model = fa_torch.load(train(frame=shops, data={"target": "y"}).path)
    else:
        model = fa_torch.Regressor().fit(x if kind == "frame" else x.to_numpy(), shops.y)
    new = x.assign(land=" " + x.land.str.lower(), open=x.open.astype(float), remark="words")
    forms = [new] if kind == "run" else [new, x.to_numpy(), new.to_numpy(), new.to_numpy().tolist()]
    for rows in forms:
        np.testing.assert_allclose(model.predict(rows), shops.y)
    assert capsys.readouterr().err == ""
    model.predict(x.assign(land="IT", since=pd.Timestamp("1990-01-01")))
    assert [line.split(": ")[1][:7] for line in capsys.readouterr().err.splitlines()] == ["80 rows"] * 2


@pytest.mark.parametrize("versions", [["1.1", "1.10", "1.2"], ["1.10", "1.2"], ["NA", "null", "None"]])
def test_declared_classes_keep_their_text(train, versions):
    frame = pd.DataFrame({"x": [f"of {version}" for version in versions] * 12, "y": versions * 12})
    run = train("classification", frame, data={"target": "y", "types": {"y": "category"}})
    assert fa_torch.load(run.path).predict(frame).tolist() == frame.y.tolist()


def test_merged_classes_are_reported(cli, tmp_path):
    pd.DataFrame({"x": range(30), "y": ["spam", "Spam", "spam", "ham", "ham"] * 6}).to_csv(tmp_path / "t.csv")
    (tmp_path / "s.yaml").write_text("task: classification\ndata: {path: t.csv, target: y}\nreport: false")
    _, *said = cli("train", tmp_path / "s.yaml", "--out", tmp_path / "run")
    assert "In y, read 'Spam' as 'spam'" in "".join(said)


def test_terms_have_distinct_names_whatever_the_columns_are_called():
    names = ["intercept", "a", "b", "a*b", "a^2", "town=Ayr", "`a*b`"]
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 7)), columns=names)
    y = 2 * x.intercept + 3 * x["a*b"] + 4 * x.a * x.b + 5 * x["a^2"]
    named = fa_torch.Regressor(degree=2).fit(x.assign(town=["Ayr", "Ayr*a", "(missing)", None] * 75), y).terms_
    assert len({"intercept", *named}) == 1 + len(named)
    model = fa_torch.Regressor(degree=2).fit(x, y)
    found = dict(zip(model.terms_, model.coef_, strict=True))
    terms = ["`intercept`", "`a*b`", "a*b", "`a^2`", "a^2"]
    np.testing.assert_allclose([found[term] for term in terms], [2, 3, 4, 5, 0], atol=1e-6)


def test_chosen_terms_take_quoted_names_and_plain_names_stay_plain(train):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["intercept", "m^2"])
    frame["y"] = 1 + 2 * frame.intercept + 3 * frame["m^2"]
    run = train(frame=frame, data={"target": "y"}, model={"name": "polynomial", "terms": ["`intercept`", "m^2"]})
    found = pd.read_csv(run.path / "coefficients.csv")
    assert dict(found.to_numpy()) == pytest.approx({"intercept": 1, "`intercept`": 2, "`m^2`": 3})
    assert fa_torch.Regressor().fit(frame[["m^2"]], frame.y).terms_ == ["m^2"]
