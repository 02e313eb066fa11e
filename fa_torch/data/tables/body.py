"""Which rows and columns below a header belong to the table."""

import re

import numpy as np
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables import numbers
from fa_torch.data.tables.cells import Arrow, as_text, flags, is_text, trim
from fa_torch.data.tables.layout import Layout, Reading
from fa_torch.data.tables.table import Table

_TOTAL = re.compile(r"(?i)(grand )?(totals?|totale?|sum|summe|gesamt|somme|totaal):?")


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


def _ends_in_totals(columns: list[Arrow]) -> bool:
    """Whether the last row adds up those above: in one column if it says so, else in all, and two at least."""
    last = [(as_text(column[-1:])[0].as_py() or "").strip() for column in columns[:200]]
    labelled = any(_TOTAL.fullmatch(cell) for cell in last)
    if len(columns[0]) < (3 if labelled else 6):
        return False
    sums = 0
    for column, cell in zip(columns, last, strict=False):
        if not re.search(r"[1-9]", cell):
            continue
        digits = numbers.split_unit(trim(as_text(column[-50:] if not labelled else column)))[0]
        mark = numbers.shown_mark(digits) or "."
        values = numbers.parse(digits, mark)
        if not labelled and len(column) > 50 and abs(values[-1]) > np.nansum(np.abs(values[:-1])) / 2:
            values = numbers.parse(numbers.split_unit(trim(as_text(column)))[0], mark)
        if np.count_nonzero(np.nan_to_num(values)) > 2 and np.isclose(
            np.nansum(values[:-1]), values[-1], 1e-3, 0
        ):
            sums += 1
        elif not labelled:
            return False
    return sums >= (1 if labelled else 2)


def _kept(columns: list[Arrow], rows: Array, reading: Reading) -> Array:
    filled = filled_rows(columns, len(rows))
    if reading.wanted is None:
        return np.asarray(filled & ~np.isin(rows, reading.options.skip_rows))
    # A row of empty cells is owed a prediction too, but a run of them at the end is a spreadsheet's padding.
    end = int(np.flatnonzero(filled).max(initial=-1)) + 1
    return np.arange(len(rows)) < (len(rows) if len(rows) - end == 1 else end)


def assemble(
    layout: Layout, columns: list[Arrow], rows: Array, reading: Reading, separator: str | None = None
) -> Table:
    """Leave out empty rows, empty columns without a name, and a row of totals."""
    notes = list(layout.notes)
    if not (kept := _kept(columns, rows, reading)).all():
        places = np.flatnonzero(kept)
        only_end = not len(places) or places[-1] == len(places) - 1
        columns = [column[: len(places)] if only_end else column.take(places) for column in columns]
        rows = rows[kept]
    if len(rows) and _ends_in_totals(columns):
        notes.append(f"Left out row {rows[-1]}, which holds totals.")
        columns, rows = [column[:-1] for column in columns], rows[:-1]

    names: list[str] = []
    cells: list[Arrow] = []
    index = set()
    for at, column in enumerate(columns):
        name = layout.names[at] if at < len(layout.names) else ""
        if not name and not _filled(column).any():
            continue
        label = name or f"column_{at + 1}"
        if not names and name in ("", "Unnamed: 0") and len(column.unique()) == len(column):
            index.add(label)
        names.append(label)
        cells.append(column)
    options, section = reading.options, reading.section
    return Table(reading.source, names, cells, rows, options, section, separator, frozenset(index), notes)
