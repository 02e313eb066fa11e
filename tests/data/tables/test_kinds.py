import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_torch.config.table import TableConfig
from fa_torch.data.tables import read_table
from fa_torch.errors import UserError


def table(cells, separator=";"):
    return f"k{separator}x\n" + "".join(f'{7 * at % 5}{separator}"{cell}"\n' for at, cell in enumerate(cells))


def day(*parts):
    return (datetime.datetime(*parts) - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "NA", "", "?", "n/a", "None", "-", "#DIV/0!", " 2 "], [1.5, *[None] * 7, 2]),
        (["1,234.5", "12", "1,234"], [1234.5, 12, 1234]),
        (["1.234,5", "12", "1.234"], [1234.5, 12, 1234]),
        (["1\u00a0234,5", "1'000"], [1234.5, 1000]),
        (["(2.5)", "2.5-", "−2.5", "+2.5", "２.５", "25E-1", ".5"], [-2.5] * 3 + [2.5] * 3 + [0.5]),
        (["$1,200.50", "-$3", "($4)", "5"], [1200.5, -3, -4, 5]),
        (["7%", "14.3 %"], [0.07, 0.143]),
        (["1 year", "2.5 years"], [1, 2.5]),
        (["0", "0.5", "10"], [0, 0.5, 10]),
        (["", "NA"], [None, None]),
        (["007", "12", "0"], ["007", "12", "0"]),
        (["None", "Gas", "NA", "-"], ["None", "Gas", None, "-"]),
        (["EU", "NA", "AS"], ["EU", "NA", "AS"]),
        (["TRUE", "false", "True"], ["true", "false", "true"]),
        (["Paris", "paris", "Paris", "PARIS."], ["Paris"] * 4),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["1", "2", "3+"], ["1", "2", "3+"]),
        (["1.10", "1.1", "beta"], ["1.10", "1.1", "beta"]),
        (["Marketing 2024", "Decor 2023"], ["Marketing 2024", "Decor 2023"]),
        (["2024-01-31", "2024/2/1", "2 Feb 2024", "February 3rd, 2024", "04-Feb-24"], range(19753, 19758)),
        (["31/01/2024", "01/02/2024"], [19753, 19754]),
        (["1/31/24", "2/1/24"], [19753, 19754]),
        (["01.02.2024", ""], [19754, None]),
        (["2024-01-31T18:00:00Z", "2024-01-31 18:00+06:00", "2024-01-31 6:00 PM"], [19753.75, 19753.5, 19753.75]),
    ],
)
def test_cells_are_read_as_they_were_meant(files, cells, expected):
    assert files.read(table(cells))["x"] == list(expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5"] * 19 + ["about 2"], r"row 21, column x: 'about 2' is not a number.*data\.missing"),
        (["1.5"] * 30 + ["2 kg"], "row 32, column x"),
        (["1.5"] * 30 + ["2,5"], "row 32, column x"),
        (["$1"] * 30 + ["€2"], "row 32, column x"),
        (["1", "-inf"], "row 3, column x: '-inf' is infinite"),
        (["1", "1e999"], "row 3, column x: '1e999' is infinite"),
        (["1,234", "5"], r"row 2, column x.*data\.decimal"),
        (["1.234", "5"], r"data\.decimal"),
        (["01/02/2024", "03/04/2024"], r"row 2, column x.*data\.date_order"),
        (["2024-01-31"] * 30 + ["2024-02-31"], "row 32, column x: '2024-02-31' is not a date"),
    ],
)
def test_a_doubtful_cell_is_refused_by_row_and_column(files, cells, message):
    with pytest.raises(UserError, match=message):
        files.read(table(cells))


def test_keys_settle_what_cells_leave_open(files):
    assert files.read(table(["1,234"]), decimal="comma")["x"] == [1.234]
    assert files.read(table(["1,234"]), decimal="point")["x"] == [1234]
    assert files.read(table(["01/02/2024"]), date_order="mdy")["x"] == [day(2024, 1, 2)]
    assert files.read(table(["-200", "-200,0", "1,5", "gone"]), missing=[-200, "gone"])["x"] == [None, None, 1.5, None]
    assert files.read(table(["007", "08"]), types={"x": "number"})["x"] == [7, 8]
    assert files.read(table(["20240131", "45322"]), types={"x": "date"})["x"] == [19753, 19753]
    assert files.read(table(["Rose", "rose"]), types={"x": "category"})["x"] == ["Rose", "rose"]


def test_numbers_under_a_dates_name_are_dates_if_they_can_be(files):
    cells = files.read("Date,sale_date,paid_to_date,due date\n45322,20240131,45322,7\n,,1,45322\n")
    assert list(cells.values()) == [[19753, None], [19753, None], [45322, 1], [7, 45322]]


def test_the_rest_of_the_file_settles_the_decimal_mark(files):
    assert files.read("a;b\n1,234;0,5\n")["a"] == [1.234]
    assert files.read("a;b\n1,234;0.5\n")["a"] == [1234]
    assert files.read('a,b\n"1,234",5\n')["a"] == [1234]


def test_categories_made_from_numbers_agree_however_they_are_spelled(files):
    cells = ["1", "1.0", "1e0", "2.50", "007", "9007199254740993"]
    assert files.read(table(cells), {"x": "category"})["x"] == ["1", "1", "1", "2.5", "007", "9007199254740993"]
    assert files.read(table(["1,0", "2,50"]), {"x": "category"})["x"] == ["1", "2.5"]
    assert files.read(table(["1", "2"]), {"x": "category"}, types={"x": "number"})["x"] == [1, 2]


def test_only_columns_that_are_asked_for_are_judged(files):
    found = read_table(files.save("a,b,c,c\n1,inf,1,2\n2,3,4,5\n"), TableConfig(drop=["bb"]), section="env")
    assert found.columns(["a"]).numbers.tolist() == [[1], [2]]
    with pytest.raises(UserError, match="both called c"):
        found.columns(["c"])
    with pytest.raises(UserError, match=r"env\.drop: .* has no column bb"):
        found.inputs([])
    with pytest.raises(UserError, match=r"env\.target: .* has no column A\. Did you mean a\?"):
        found.require(["A"], "env.target")


@given(
    st.lists(
        st.builds("{}.{:04}e{}".format, st.integers(-(10**19), 10**19), st.integers(0, 10**25), st.integers(-99, 99)),
        min_size=1,
        max_size=5,
    )
)
def test_numbers_are_rounded_correctly(files, cells):
    expected = [float(cell) for cell in cells]
    assert files.read(table(cells))["x"] == expected
    assert files.read(table([cell.replace(".", ",") + " €" for cell in cells]))["x"] == expected


@given(
    st.lists(st.dates(datetime.date(1970, 1, 1), datetime.date(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%d %B %Y", "%b %d, %Y"]),
)
def test_dates_are_read_rightly_or_refused(files, dates, form):
    try:
        read = files.read(table([date.strftime(form) for date in dates]))["x"]
    except UserError:
        assert "/" in form and all(date.day <= 12 for date in dates)
    else:
        assert read == [day(*date.timetuple()[:3]) for date in dates]
