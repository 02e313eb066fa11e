"""Which rows and columns below a header belong to the table."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables import numbers
from fa_torch.data.tables.cells import Arrow, as_text, flags, is_number, is_text, trim
from fa_torch.data.tables.layout import ReadOptions, TableLayout
from fa_torch.data.tables.table import Table

_TOTAL = re.compile(r"(?i)(grand )?(totals?|totale?|sum|summe|gesamt|somme|totaal|average|mean):?")


def _filled(cells: Arrow) -> Array:
    return flags(pc.not_equal(trim(cells), "") if is_text(cells) else cells.is_valid())


def filled_rows(columns: list[Arrow], n_rows: int) -> Array:
    """Which rows have a cell that is not blank."""
    blank = np.arange(n_rows)
    for column in columns:
        if len(blank):
            blank = blank[~_filled(column if len(blank) == n_rows else column.take(blank))]
    filled = np.ones(n_rows, dtype=bool)
    filled[blank] = False
    return filled


def _values(cells: Arrow) -> Array:
    if is_number(cells):
        return np.asarray(cells.to_numpy(zero_copy_only=False), dtype=np.float64)
    digits = numbers.split_unit(trim(as_text(cells)))[0]
    return numbers.parse(digits, numbers.shown_mark(digits) or ".")


@np.errstate(over="ignore", invalid="ignore")  # A sum that overflows equals no cell.
def _sums_up(column: Arrow, labelled: bool) -> bool:
    """Whether the last cell is the sum of those above or, beside a label, their mean."""
    end = _values(column[-50:])
    if np.isnan(end[-1]) or (not labelled and len(column) > 50 and end[-1] < np.nansum(np.abs(end[:-1])) / 2):
        return False  # Told from the end alone, as a long column is slow to read this way.
    above = _values(column[:-1])
    above = above[~np.isnan(above)]
    if np.count_nonzero(above) < 2:
        return False
    return bool(np.isclose(end[-1], [above.sum(), above.mean()][: 1 + labelled], 1e-3, 0).any())


def _ends_in_totals(columns: list[Arrow], reading: ReadOptions) -> bool:
    """Whether the last row adds up those above: in one column if it says so, else in all, and two at least."""
    last = [(as_text(column[-1:])[0].as_py() or "").strip() for column in columns[:200]]
    labelled = any(_TOTAL.fullmatch(cell) for cell in last)
    figures = [column for column, cell in zip(columns, last, strict=False) if re.search("[1-9]", cell)]
    if labelled:
        return any(_sums_up(column, True) for column in figures)
    if reading.specs is not None:
        return False  # Sums can agree by chance, and every row needs a prediction.
    wordless = len(figures) == sum(cell not in ("", "0") for cell in last)
    return wordless and len(columns[0]) > 5 and len(figures) > 1 and all(_sums_up(c, False) for c in figures)


def _kept(columns: list[Arrow], rows: Array, reading: ReadOptions) -> Array:
    filled = filled_rows(columns, len(rows))
    if reading.wanted is None:
        return np.asarray(filled & ~np.isin(rows, reading.skipped))
    # A row of empty cells needs a prediction too, but a run of them at the end is a spreadsheet's padding.
    end = int(np.flatnonzero(filled).max(initial=-1)) + 1
    return np.arange(len(rows)) < (len(rows) if len(rows) - end == 1 else end)


def assemble(
    layout: TableLayout, columns: list[Arrow], rows: Array, reading: ReadOptions, separator: str | None = None
) -> Table:
    """Leave out empty rows, empty columns without a name, and a row of totals."""
    notes = list(layout.notes)
    if not (kept := _kept(columns, rows, reading)).all():
        places = np.flatnonzero(kept)
        only_end = not len(places) or places[-1] == len(places) - 1
        columns = [column[: len(places)] if only_end else column.take(places) for column in columns]
        rows = rows[kept]
    if len(rows) and _ends_in_totals(columns, reading):
        notes.append(f"Left out row {rows[-1]}, which holds totals.")
        columns, rows = [column[:-1] for column in columns], rows[:-1]

    names: list[str] = []
    cells: list[Arrow] = []
    index, unnamed = set(), set()
    for at, column in enumerate(columns):
        name = layout.names[at] if at < len(layout.names) else ""
        if not name and not _filled(column).any():
            continue
        label = name or f"column_{at + 1}"
        if not names and name in ("", "Unnamed: 0") and len(column.unique()) == len(column):
            index.add(label)
        unnamed |= set() if name else {label}
        names.append(label)
        cells.append(column)
    table = Table(reading.source, names, cells, rows, reading.options, reading.section, separator, notes=notes)
    return replace(table, index=frozenset(index), unnamed=frozenset(unnamed))
