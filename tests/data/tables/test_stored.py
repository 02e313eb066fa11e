import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fa_torch.data.tables import read_table
from fa_torch.errors import UserError

FRAME = pd.DataFrame(
    {
        "x": [1.234, np.nan, -200.0],
        "grade": [1.0, 2.0, np.nan],
        "flag": [True, False, True],
        "word": ["a", None, "None"],
        "when": pd.to_datetime(["2024-01-31 00:00", None, "2024-02-01 12:00"]),
    }
)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "excel"])
def test_every_source_gives_the_same_columns(files, form):
    source = FRAME
    if form != "frame":
        source = files.path(".xlsx" if form == "excel" else ".data")
        getattr(FRAME, f"to_{form}")(source)  # With the index, which is no input.
    assert files.read(source, {"grade": "category"}, missing=[-200]) == {
        "x": [1.234, None, None],
        "grade": ["1", "2", None],
        "flag": ["true", "false", "true"],
        "word": ["a", None, "None"],
        "when": [19753, None, 19754.5],
    }


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series([1.5, None], dtype="Float32"), [1.5, None]),
        (pd.Series([1.5, 2], dtype="float16"), [1.5, 2]),
        (pd.Series([1, 2], dtype="uint8"), [1, 2]),
        (pd.Series([True, None], dtype="boolean"), ["true", None]),
        (pd.Series(["1.5", None], dtype="string"), [1.5, None]),
        (pd.Series([1, None], dtype="category"), ["1", None]),
        (pd.Series(["a", 1], dtype="category"), ["a", "1"]),
        (pd.Series(pd.cut([1, 3], [0, 2, 4])), ["(0, 2]", "(2, 4]"]),
        (pd.Series([1, 2.5, pd.NA, "NA"], dtype=object), [1, 2.5, None, None]),
        (pd.Series([1.0, "a"], dtype=object), ["1", "a"]),
        (pd.Series([None, None], dtype=object), [None, None]),
        (pd.Series([Decimal("1.234"), None]), [1.234, None]),
        (pd.Series([datetime.date(2024, 1, 31), None]), [19753, None]),
        (pd.Series(pd.to_datetime(["2024-01-31 13:00+01:00"])), [19753.5]),
        (pd.Series(pd.to_timedelta(["36h", None])), [1.5, None]),
        (pd.Series(pd.arrays.SparseArray([0.0, 2.0])), [0, 2]),
        (pd.Series([], dtype=float), []),
        (pd.Series([], dtype=object), []),
    ],
)
def test_each_dtype_of_a_frame_is_understood(files, series, expected):
    assert files.read(pd.DataFrame({7: series})) == {"7": expected}


def test_reading_leaves_a_frame_as_it_was(files):
    frame = pd.DataFrame(np.array([[1.0, -200.0], [3.0, 4.0], [5.0, 6.0]]))
    columns = files.columns(frame, missing=[-200])
    assert files.plain(columns) == {"0": [1, 3, 5], "1": [None, 4, 6]}
    assert frame.iloc[0, 1] == -200
    assert not np.shares_memory(columns.numbers, frame.to_numpy())


def test_an_infinite_number_in_a_frame_is_named(files):
    with pytest.raises(UserError, match="row 2, column b: 'inf' is infinite"):
        files.read(pd.DataFrame({"a": [1.0, 2.0], "b": [1.0, np.inf]}))


def test_a_saved_index_is_no_input_but_can_be_asked_for(files):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=[5, 3])
    frame.to_parquet(path := files.path(".parquet"))
    assert read_table(path).names == ["x"]
    frame.rename_axis("id").to_parquet(path)
    assert read_table(path).inputs([]) == ["x"]
    assert files.plain(read_table(path).columns(["id"])) == {"id": [5, 3]}


def test_a_workbook_is_searched_for_its_one_table(files):
    rows = [["x", "y"], *([n + 0.125, "NA" if n else 2] for n in range(12))]
    path = files.workbook(Notes=[["Made in May"], ["by", "us"]], Data=[["Title"], [], *([None, *r] for r in rows)])
    assert files.read(path, decimal="comma") == {"x": [n + 0.125 for n in range(12)], "y": [2] + [None] * 11}
    assert read_table(path).rows[0] == 4
    path = files.workbook(Old=rows, New=[*rows, [0, 0]])
    with pytest.raises(UserError, match=r"Old, New\. Choose one with data\.sheet"):
        read_table(path)
    assert len(files.read(path, sheet="New")["x"]) == 13
