import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_torch import limits
from fa_torch.data.tables import bulk, delimited, read_table
from fa_torch.errors import UserError

CLEAN = "size,town,price\n1.5,Köln,100\n-2.25,New York,250\n3,Köln,75\n4.5,Rome,30\n"
EXPECTED = {"size": [1.5, -2.25, 3, 4.5], "town": ["Köln", "New York", "Köln", "Rome"], "price": [100, 250, 75, 30]}
SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "runs of spaces": CLEAN.replace("New York", '"New York"').replace(",", "   "),
    "commented header": "# " + CLEAN.replace("New York", '"New York"').replace(",", " "),
    "spaces around cells": CLEAN.replace("New York", '"New York"').replace(",", " , "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("ö", "o\u0308"),
    "title": "Sales, by town\n\n" + CLEAN,
    "comments": "# By size, town, year\n# Draft\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-01-31\nBy,shop\n\n" + CLEAN,
    "group names": "Goods,,Money\n" + CLEAN,
    "units": CLEAN.replace("price\n", "price\nm,,EUR\n"),
    "totals": CLEAN + "6.75,Total,455\n",
    "empty end": CLEAN + "\n,,\n",
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "empty rows": CLEAN.replace("\n3,", "\n\n  \n,,\n3,") + ",,\n,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separator after the header": CLEAN.replace("price", "price,"),
    "separator after one row": CLEAN.replace("250", "250,"),
    "saved index": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(files, way):
    assert files.read(SAVED[way]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("250", "250,9"), "row 3: the table has 3 columns, but this row has 4"),
        (CLEAN.replace("100", "100,9"), "row 2: .* has 4"),
        (CLEAN.replace(",250", ""), "row 3: .* has 2"),
        (CLEAN.replace("250", '"250'), "row 3: a quote opens"),
        (CLEAN.replace("250", '"250').replace("Rome", '"Rome"'), "row 3: a quote opens"),
        ("", "empty"),
        ("a,b\n", "no rows"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        (b"PK\x03\x04 broken", "no workbook"),
        (b"PAR1 broken", "Parquet"),
        (bytes(range(256)) * 9, "not text"),
        (CLEAN.split("\n", 1)[1], r"data\.columns"),
        ("a,x\nb,x\na,y\nb,y\n", r"data\.columns"),
        (CLEAN.replace("price\n", "price\nmetres,name,euros\n"), r"data\.skip_rows: \[2\]"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(files, content, message):
    with pytest.raises(UserError, match=message):
        files.read(content)


def test_keys_settle_the_layout(files):
    body = CLEAN.split("\n", 1)[1]
    assert files.read(body, columns=list(EXPECTED)) == EXPECTED
    assert files.read("a,b,c\n" + body, columns=list(EXPECTED)) == EXPECTED
    assert files.read("size,town,price\nmetres,name,euros\n" + body + "The end\n", skip_rows=[2, 7]) == EXPECTED
    assert files.read("400,410\n1,2\n", header_row=1) == {"400": [1], "410": [2]}
    assert files.read("a b;c\nx y;1\n", separator=";") == {"a b": ["x y"], "c": [1]}
    with pytest.raises(UserError, match=r"3 cells, but data\.columns has 2"):
        files.read(body, columns=["a", "b"])


def test_a_sparse_first_row_without_a_header_is_data(files):
    assert files.read(",,7\n1,2,3\n4,5,6\n", columns=["a", "b", "c"])["c"] == [7, 3, 6]


def test_years_can_be_column_names(files):
    assert list(files.read("2019,2020,2021\n1,5,2\n4,4,9\n")) == ["2019", "2020", "2021"]


def test_a_column_of_phrases_is_one_column(files):
    assert files.read("town\nNew York\nLe Mans\nSan Jose\n") == {"town": ["New York", "Le Mans", "San Jose"]}


def test_a_last_row_of_sums_needs_no_label(files):
    rows = "".join(f"{n},{n * n}\n" for n in range(6))
    assert files.read(f"a,b\n{rows}15,55\n")["a"] == list(range(6))
    assert files.read(f"a,b\n{rows}15,56\n")["a"] == [*range(6), 15]


def test_a_firm_called_total_is_no_row_of_totals(files):
    assert files.read("firm,x\nShell,1\nBP,2\nEni,4\nTotal,5\n")["x"] == [1, 2, 4, 5]


def test_rows_are_lines_of_the_file(files):
    assert read_table(files.save('Title\n\na,b\n1,"x\ny"\n\n2,z\n3,z')).rows.tolist() == [4, 7, 8]
    assert read_table(files.save("Title\n\na,b\n1,x\n\n2,z\n")).rows.tolist() == [4, 6]


def test_an_address_is_a_missing_file():
    with pytest.raises(UserError, match="not fetched"):
        read_table("file:///no/such/table.csv")


def test_too_many_columns_are_refused(files):
    with pytest.raises(UserError, match="the limit is 100,000"):
        read_table(files.save(("1," * limits.COLUMNS + "1\n") * 2))


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_a_wide_file_finds_its_separator(files, separator):
    rows = [[f'"name{at}"' for at in range(700)], *([f"{at / 8 + row}" for at in range(700)] for row in range(3))]
    cells = files.read("\n".join(map(separator.join, rows)))
    assert len(cells) == 700
    assert cells["name699"] == [87.375, 88.375, 89.375]


WORDS = st.sampled_from(["red", "dark blue", "a, b", "x;y", 'say "hi"', "two\nlines", "Zoë", "o'clock", None])
ROWS = st.lists(st.tuples(st.floats(-1e9, 1e9), WORDS, st.none() | st.integers(-999, 9999)), min_size=1, max_size=12)


@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans(), st.booleans())
def test_any_dialect_reads_back_what_was_written(files, rows, separator, end, commas, quote_all, title):
    rows = [(0.5, "green", 1), *rows]
    text = io.StringIO()
    text.write(f"Monthly report{end}{end}" * title)
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerow(["x", "word", "n"])
    writer.writerows((repr(x).replace(".", "," if commas else "."), word, n) for x, word, n in rows)
    assert list(files.read(text.getvalue()).values()) == [list(column) for column in zip(*rows, strict=True)]


@given(st.lists(st.text('a1,,,"" \n', max_size=7), max_size=5))
def test_the_quick_parser_agrees_with_the_careful_one(files, lines):
    path = files.save("\n".join(["p,q", "1,2", "3,4", *lines]))

    def outcome():
        try:
            return files.read(path, separator=",", header_row=1), read_table(path).rows.tolist()
        except UserError as error:
            return str(error)

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_in_bulk", lambda *_: None)
        assert outcome() == quick


def test_a_file_of_many_pieces_keeps_its_rows_in_order(files, monkeypatch):
    monkeypatch.setattr(bulk, "_PIECE_BYTES", 1)
    monkeypatch.setattr("fa_torch.data.tables.reading._MAPPED_BYTES", 1)
    for note in "x", '"é,\n1,x"':
        cells = files.read("n,note\n" + "".join(f"{n},{note}\n" for n in range(25_000)))
        assert cells == {"n": list(range(25_000)), "note": [note.strip('"')] * 25_000}


@pytest.mark.parametrize("mark", ".,")
def test_a_large_files_fractions_are_judged_to_its_last_row(files, monkeypatch, mark):
    monkeypatch.setattr(bulk, "_PIECE_BYTES", 1)
    text = ("x;y;code\n" + "".join(f"{n}.25;1.234;{n}\n" for n in range(9000))).replace(".", mark)
    cells = files.read(text + "NA;1;007\n")
    assert cells["x"] == [n + 0.25 for n in range(9000)] + [None]
    assert (cells["y"][0], cells["code"][-1]) == (1.234, "007")
    assert files.read(text + "(2);1;1\n")["x"][-1] == -2
    with pytest.raises(UserError, match="row 9002, column x: 'oops'"):
        files.read(text + "oops;1;1\n")
