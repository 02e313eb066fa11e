import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from fa_torch.config.table import TableConfig
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables import read_for_prediction, read_table
from fa_torch.errors import UserError

EUROPEAN = [
    "x;big;when;zip;grade;town;share",
    "0,5;1.234,5;31/01/2024;01234;1;Paris;5%",
    "1,234;1.234;01/02/2024;12345;2;paris;",
    "-200;;;;3+;;7,5%",
    ";;;;;;",
    "2;7;02/03/2024;00017;1;Paris;1%",
]


class Supervised(TableConfig):
    target: str


@pytest.mark.parametrize("row", range(1, len(EUROPEAN)))
def test_one_row_reads_as_it_does_in_the_full_file(files, row):
    full = "\n".join(EUROPEAN)
    everything = files.predict(full, full, missing=[-200])
    assert everything["x"] == [0.5, 1.234, None, None, 2]
    assert everything["big"] == [1234.5, 1234, None, None, 7]
    alone = files.predict(full, f"{EUROPEAN[0]}\n{EUROPEAN[row]}\n", missing=[-200])
    assert alone == {name: [cells[row - 1]] for name, cells in everything.items()}


def test_specs_survive_json(files):
    specs = files.columns("\n".join(EUROPEAN), missing=[-200]).specs
    loaded = tuple(ColumnSpec(**fields) for fields in json.loads(json.dumps([asdict(spec) for spec in specs])))
    assert {loaded} == {specs}


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ("x,y\n1.5,2\n", "extra;Y;X\na;2;1,5\n", [1.5]),
        ("x,y\n1.5,2\n", "x;y\n1,234;0,5\n", [1.234]),
        ("x;y\n1,5;2\n", "x,y\n1.234,2\n", [1.234]),
        ("x;y\n1,5;2\n", pd.DataFrame({"x": [1.234], "y": [2]}), [1.234]),
        ("x,y\n31/01/2024,2\n", "x,y\n02/01/2024,2\n01/31/2024,2\n", [19754, 19753]),
        ("x,y\n1/31/2024,2\n", "x,y\n01.02.2024,2\n", [19754]),
        ("x,y\n31/01/2024,2\n", "x,y\n2024-02-01,2\n", [19754]),
        ("x,y\n01234,2\n", pd.DataFrame({"x": [1234.0, None], "y": 2}), ["01234", None]),
        ("x,y\nParis,2\n", "x,y\nPARIS,2\nOslo,2\n17,2\n", ["Paris", "Oslo", "17"]),
        ("x,y\nParis,2\n", pd.DataFrame({"x": [np.nan], "y": 2}), [None]),
        ("x,y\n2024-01-31,2\n", pd.DataFrame({"x": [np.nan], "y": 2}), [None]),
        ("x,y\n1,2\n", "x,y\n007,2\n\n,\n3,4\n,\n,\n", [7, None, 3]),
    ],
)
def test_a_new_table_may_follow_other_conventions(files, training, new, expected):
    assert files.predict(training, new)["x"] == expected


@pytest.mark.parametrize(
    ("training", "new", "message"),
    [
        ("x,y\n1.5,2\n", "x;y\n1,234;2\n", "decimal mark or a thousands mark"),
        ("x,y\n1200,2\n", "x;y\n1.200;2\n", "decimal mark or a thousands mark"),
        ("x,y\n2024-01-31,2\n", "x,y\n01/02/2024,2\n", "more than one date"),
        ("x,y\n5%,2\n", "x,y\n5,2\n", "row 2, column x"),
        ("x,y\n5 kg,2\n", "x,y\n5 g,2\n", "row 2, column x"),
        ("x,y\n5,2\n", "x,y\nfive,2\n", "row 2, column x"),
        ("size,y\n5,2\n", "sizes,y\n5,2\n", r"no column size\. Did you mean sizes\?"),
        ("x,X\n5,2\n", "x,z\n5,2\n", "no column X"),
    ],
)
def test_a_new_table_that_could_be_misread_is_refused(files, training, new, message):
    with pytest.raises(UserError, match=message):
        files.predict(training, new)


def test_a_single_column_keeps_every_row(files):
    specs = read_table(files.save("x;town\n0,5;Rome\n")).columns(["x", "town"]).specs
    numbers = read_for_prediction(files.save('x\n1,234\n\n2\n""\n'), specs[:1])
    assert files.plain(numbers.read_as(specs[:1])) == {"x": [1.234, None, 2, None]}
    words = read_for_prediction(files.save("town\nNew York\nLe Mans\n"), specs[1:])
    assert files.plain(words.read_as(specs[1:])) == {"town": ["New York", "Le Mans"]}


@pytest.mark.parametrize("new", ["e,9,red,2.5\n", "9,red,2.5", "red;2,5", "x\tcolour\n2.5\tred\n", "9 red 2.5\n"])
def test_a_model_trained_without_a_header_reads_rows_with_or_without_the_target(files, new):
    options = Supervised(columns=["label", "id", "colour", "x"], target="label", drop=["id"])
    table = read_table(files.save("e,1,red,0.5\np,2,blue,1.5\n"), options)
    specs = table.columns(table.inputs(["label"])).specs
    read = read_for_prediction(files.save(new), specs, options).read_as(specs)
    assert files.plain(read) == {"colour": ["red"], "x": [2.5]}


def test_chunks_share_the_whole_tables_conventions_and_rows(files):
    specs = files.columns("when,x\n31/01/2024,1\n").specs
    table = read_for_prediction(files.save("when,x\n02/01/2024,1\n01/31/2024,2\n\n1/1/2024,bad\n"), specs)
    first, second, third = table.chunks(1)
    assert files.plain(first.read_as(specs)) == {"when": [19754], "x": [1]}
    assert files.plain(second.read_as(specs)) == {"when": [19753], "x": [2]}
    with pytest.raises(UserError, match="row 5, column x"):
        third.read_as(specs)


@pytest.mark.parametrize(
    ("name", "header", "n_rows", "n_numbers", "n_categories"),
    [
        ("tables/winequality-red.csv", True, 1599, 12, 0),
        ("tables/auto-mpg.data", False, 398, 8, 1),
        ("tables/titanic_train.csv", True, 891, 7, 5),
        ("tables/penguins.csv", True, 344, 5, 3),
        ("tables/kaggle_breast_cancer_data.csv", True, 569, 31, 1),
        ("tables/AirQualityUCI.csv", True, 9357, 14, 1),
        ("tables/ENB2012_data.xlsx", True, 768, 10, 0),
        ("tables/housing.csv", True, 20640, 9, 1),
        ("bandit/adult.data", False, 32561, 6, 9),
        ("bandit/agaricus-lepiota.data", False, 8124, 0, 23),
        ("bandit/letter-recognition.data", False, 20000, 16, 1),
        ("bandit/shuttle.trn", False, 43500, 10, 0),
        ("esl/prostate.data", True, 97, 9, 1),
        ("open_bandit/bts_men.csv", True, 10000, 39, 4),
        ("wisconsin/wdbc.data", False, 569, 31, 1),
        ("wisconsin/wpbc.data", False, 198, 34, 1),
    ],
)
def test_reference_tables_have_their_published_shapes(files, reference, name, header, n_rows, n_numbers, n_categories):
    names = None if header else [f"c{at}" for at in range(n_numbers + n_categories)]
    columns = files.columns(reference / name, columns=names)
    assert (columns.numbers.shape, columns.codes.shape) == ((n_rows, n_numbers), (n_rows, n_categories))
    if not header:
        with pytest.raises(UserError, match=r"env\.columns"):
            read_table(reference / name, section="env")


def test_air_quality_agrees_with_pandas_when_that_is_told_every_convention(files, reference):
    path = reference / "tables/AirQualityUCI.csv"
    frame = pd.read_csv(path, sep=";", decimal=",").dropna(how="all")
    days = (pd.to_datetime(frame["Date"], format="%d/%m/%Y") - pd.Timestamp(0)).dt.days
    expected = np.column_stack([days, frame.iloc[:, 2:15].replace(-200, np.nan)])
    np.testing.assert_allclose(files.columns(path, missing=[-200]).numbers, expected, rtol=1e-15)


def test_the_reader_loads_no_heavy_library_until_it_needs_one():
    heavy = "{'torch', 'pandas', 'clevercsv', 'python_calamine', 'charset_normalizer'}"
    code = f"import sys, fa_torch.data.tables; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
