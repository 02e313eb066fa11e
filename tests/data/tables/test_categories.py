import pandas as pd
import pytest

from fa_torch.config.table import TableConfig
from fa_torch.data.tables import bulk, read_table
from fa_torch.errors import UserError

DECLARED = {"types": {"x": "category"}}


def csv(cells):
    return "k,x\n" + "".join(f"{7 * at % 5},{cell}\n" for at, cell in enumerate(cells))


def frame(cells, dtype=None):
    return pd.DataFrame({"k": [7 * at % 5 for at in range(len(cells))], "x": pd.Series(cells, dtype=dtype)})


def saved(files, form, cells):
    if form == "csv":
        return files.save(csv(["" if cell is None else cell for cell in cells]))
    if form == "xlsx":
        return files.workbook(Sheet=[["k", "x"], *([7 * at % 5, cell] for at, cell in enumerate(cells))])
    if form == "parquet":
        frame(cells).to_parquet(path := files.path(".parquet"))
        return path
    return frame(cells, object)


@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet", "frame"])
@pytest.mark.parametrize(
    "cells",
    [["2.1", "2.10", None, "2.2"], ["007", "7", "1.0", "1"], ["None", "null", "NA", None, "?"], ["TRUE", "true"]],
)
def test_a_declared_category_keeps_its_text_in_training_and_prediction(files, form, cells):
    source = saved(files, form, cells)
    assert files.read(source, **DECLARED)["x"] == cells
    assert files.predict(source, saved(files, "csv", cells[::-1]), **DECLARED)["x"] == cells[::-1]


@pytest.mark.parametrize("form", ["xlsx", "frame"])
def test_a_declared_word_among_stored_numbers_is_kept(files, form):
    source = saved(files, form, [4, "NA", None, 5])
    assert files.read(source, **DECLARED)["x"] == ["4", "NA", None, "5"]
    assert files.predict(source, source, **DECLARED)["x"] == ["4", "NA", None, "5"]


def test_a_large_file_keeps_declared_text(files, monkeypatch):
    monkeypatch.setattr(bulk, "_PIECE_BYTES", 1)
    cells = ["2.1", "2.10", "2.25"] * 5000
    assert files.read(csv(cells), **DECLARED)["x"] == cells


def test_a_categorical_is_a_declared_category(files):
    assert files.read(frame(["2.1", "2.10", "NA", None], "category"))["x"] == ["2.1", "2.10", "NA", None]


def test_listed_values_are_missing_in_a_declared_category(files):
    assert files.read(csv(["a", "NA", "-9", "-9.0"]), missing=["NA", -9], **DECLARED)["x"] == ["a", None, None, None]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["EMEA", "LATAM"], "NA"),
        (["EU", "EU", "Other"], "NA"),
        (["NO", "SE"], "NA"),
        (["YES", "NO"], None),
        (["Red", "Tan"], None),
    ],
)
def test_na_is_a_level_among_codes_only(files, others, expected):
    assert files.read(csv([*others, "NA"]))["x"][-1] == expected


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["Oslo", "Oslo", "OSLO", "Rome"], "'OSLO' as 'Oslo'"),
        (["2.1", "2.10"], "'2.10' as '2.1'"),
        (["Oslo", "", "null"], "'null' as an empty cell"),
        (["EU", "NA"], "NA is a code"),
        (["True", "False", ""], None),
        (["1.0", "2.0"], None),
    ],
)
def test_merged_spellings_are_reported(files, cells, said):
    table = read_table(files.save(csv(cells)), TableConfig())
    table.columns(["x"], {"x": "category"})
    assert [said in note for note in table.notes] == ([True] if said else [])


@pytest.mark.parametrize("options", [{}, DECLARED])
@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (["yes", "no"], frame([True, False]), ["yes", "no"]),
        (["Y", "N"], csv(["0", "1.0", "TRUE", " no "]), ["N", "Y", "Y", "N"]),
        (["true", "false"], frame([0.0, 1.0, None]), ["false", "true", None]),
        (["M", "F"], csv(["m", "0", "false"]), ["M", "0", "false"]),
        (["yes", "no", "maybe"], csv(["1"]), ["1"]),
        (["WA", "New York"], csv(["wa", "new  york ", "NA"]), ["WA", "New York", None]),
        (["BB", "Bb"], csv(["bb", "Bb"]), ["bb", "Bb"]),
        (["01", "02", "x"], csv(["1.0", "2"]), ["01", "02"]),
    ],
)
def test_a_new_cell_finds_the_one_level_that_it_spells(files, training, new, expected, options):
    assert files.predict(csv(training), new, **options)["x"] == expected


def test_flags_and_codes_stored_as_numbers_take_words(files):
    assert files.predict(csv([1, 0]), csv(["Yes", "false", "1", ""]))["x"] == [1, 0, 1, None]
    assert files.predict(csv([1, 0]), frame([True, False]), **DECLARED)["x"] == ["1", "0"]
    assert files.predict(csv([1, 2]), csv(["2.0", "1"]), **DECLARED)["x"] == ["2", "1"]
    with pytest.raises(UserError, match="'yes' is not a number"):
        files.predict(csv([30, 40]), csv(["yes"]))


def test_a_word_that_makes_numbers_a_category_is_named(files):
    table = read_table(files.save(csv([1.5, 2.5, 3.5, 4.5, 5.5, "ask"])))
    table.columns(["x"])
    assert "because of cells such as 'ask'" in table.notes[0]


def test_levels_are_matched_however_many_there_are(files):
    assert files.predict(csv([f"K{at}" for at in range(3000)]), csv(["k2999"]))["x"] == ["K2999"]


def test_a_version_is_matched_by_value_only_where_its_text_is_lost(files):
    assert files.predict(csv(["2.10", "2.9"]), csv(["2.1"]), **DECLARED)["x"] == ["2.1"]
    assert files.predict(csv(["2.10", "2.9"]), frame([2.1]), **DECLARED)["x"] == ["2.10"]
    with pytest.raises(UserError, match=r"row 2, column x: '2\.1' .* Store the column as text"):
        files.predict(csv(["2.10", "2.1", "2.9"]), frame([2.9, 2.1]), **DECLARED)


@pytest.mark.parametrize("options", [{}, DECLARED, {"types": {"x": "date"}}])
def test_a_column_that_was_empty_in_training_takes_anything(files, options):
    assert files.predict(csv(["", ""]), csv(["late", "3"]), **options)["x"] == [None, None]
