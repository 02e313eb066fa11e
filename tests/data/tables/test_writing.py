import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_torch.data.tables import read_table, write_csv
from fa_torch.errors import UserError


def written(chunks):
    out = io.BytesIO()
    write_csv(out, chunks)
    return list(csv.reader(io.StringIO(out.getvalue().decode(), newline="")))


def test_a_tables_own_cells_come_out_as_typed(files):
    table = read_table(files.save(";zip;x;prediction\n0;007;-1,50;NA\n1;012;;Zoë\n2;013;2;b\n"))
    chunks = ((chunk, {"prediction": -chunk.rows / 4, "class": ["NA"] * len(chunk)}) for chunk in table.chunks(2))
    assert written(chunks) == [
        ["", "zip", "x", "prediction_input", "prediction", "class"],
        ["0", "007", "-1,50", "NA", "-0.5", "NA"],
        ["1", "012", "", "Zoë", "-0.75", "NA"],
        ["2", "013", "2", "b", "-1", "NA"],
    ]


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =A1", "-1e5*A1"])
def test_a_formula_stays_text_in_a_cell_and_in_a_header(formula):
    assert written(pd.DataFrame({formula: [formula, "-3.5", "-"]})) == [[f"'{formula}"]] * 2 + [["-3.5"], ["-"]]


@given(st.lists(st.tuples(st.floats(allow_nan=False), st.text('aé ,;"\n')), min_size=1, max_size=5))
def test_numbers_and_text_survive_exactly(rows):
    _, *lines = written(pd.DataFrame(rows, columns=["x", "text"]))
    assert [(float(x), text) for x, text in lines] == rows


def test_a_missing_value_is_an_empty_cell_that_keeps_its_row():
    assert written(pd.DataFrame({"x": [np.nan, 1.5]})) == [["x"], [""], ["1.5"]]


def test_the_source_is_never_overwritten(files):
    path = files.save("a,b\n1,2\n")
    (link := files.path()).symlink_to(path)
    for out in path, link:
        with pytest.raises(UserError, match="table being read"):
            write_csv(out, [(read_table(path), {"prediction": [1.0]})])
    assert path.read_text() == "a,b\n1,2\n"


def test_a_failure_part_way_leaves_the_old_file(tmp_path):
    def chunks():
        yield None, {"x": [1.0]}
        raise UserError("a bad row")

    (out := tmp_path / "out.csv").write_text("old")
    with pytest.raises(UserError, match="a bad row"):
        write_csv(out, chunks())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]
