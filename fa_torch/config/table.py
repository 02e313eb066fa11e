"""The keys that say how to read a table, for every task that reads one."""

from typing import Literal

from fa_torch.config.section import Name, Names, Section, When, key

_FILE: When = {"path": "set"}


class TableConfig(Section):
    path: str | None = key(None, "A CSV, TSV, space-separated, Parquet or xlsx file.", refers="file")
    columns: Names | None = key(None, "Column names, for a file without a header.", when=_FILE)
    drop: Names = key([], "Columns that are not inputs.")
    missing: Names = key([], "Further values that mean missing, such as -200.")
    types: dict[Name, Literal["number", "category", "date"]] = key({}, "What a column holds, by its name.")
