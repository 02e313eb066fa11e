import pytest

from fa_torch.data.dataset import from_table
from fa_torch.data.tables import read_for_prediction, read_table
from fa_torch.errors import UserError


def spoilt(**faults):
    """100 rows, in which each keyword maps a column's row numbers to other cells."""
    columns = {"size": "1.5", "day": "2024-03-15", "y": "2.5"}
    rows = (",".join(faults.get(name, {}).get(row, cell) for name, cell in columns.items()) for row in range(2, 102))
    return "\n".join([",".join(columns), *rows])


def test_one_refusal_lists_the_faults_of_inputs_and_target(files):
    text = spoilt(size={5: "big", 9: "inf", 70: "2 or 3"}, day={11: "soon"}, y={40: "tbd"})
    with pytest.raises(UserError) as refusal:
        from_table(read_table(files.save(text)), ["y"], False)
    for part in ("row 5, column size: 'big'", "row 70 ('2 or 3')", "'inf' is infinite", "row 11, column day", "'tbd'"):
        assert part in str(refusal.value)


def test_a_long_list_shows_each_spelling_and_counts_the_rest(files):
    text = spoilt(size=dict.fromkeys(range(2, 52), "big") | {90: "small"})
    with pytest.raises(UserError, match=r"row 90 \('small'\), and 41 more"):
        files.read(text, types={"size": "number"})


def test_the_first_faulty_chunk_lists_the_faults_of_later_ones(files):
    specs = files.columns(spoilt()).specs
    table = read_for_prediction(files.save(spoilt(size={3: "big"}, day={99: "soon"})), specs)
    with pytest.raises(UserError, match=r"(?s)row 3, column size.*row 99, column day"):
        next(table.chunks(10)).read_as(specs)
