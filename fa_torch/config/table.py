"""The keys that say how to read a table, for every task that reads one."""

from typing import Literal

from fa_torch.config.section import Count, Counts, Name, Names, Section, When, key

_FILE: When = {"path": "set"}


class TableConfig(Section):
    path: str | None = key(None, "A CSV, TSV, space-separated, Parquet or xlsx file.", refers="file")
    columns: Names | None = key(None, "Column names, for a file without a header.", when=_FILE)
    drop: Names = key([], "Columns that are not inputs.")
    missing: Names = key([], "Further values that mean missing, such as -200.")
    types: dict[Name, Literal["number", "category", "date"]] = key({}, "What a column holds, by its name.")
    sheet: Name | None = key(None, "Sheet of a workbook that holds several tables.", when=_FILE)
    separator: Literal[",", ";", "|", "tab", "space"] | None = key(
        None, "What lies between cells, if it is not found rightly.", when=_FILE
    )
    header_row: Count | None = key(None, "Row of the column names, counted from 1.", when=_FILE)
    skip_rows: Counts = key([], "Rows that hold no data, such as units, counted from 1.", when=_FILE)
    decimal: Literal["point", "comma"] | None = key(None, "The decimal mark, where 1,234 could be either.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = key(
        None, "Order of day, month and year, where 01/02/2024 could be either."
    )
