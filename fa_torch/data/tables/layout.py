"""Where a table starts in a file or sheet, and what its columns are called."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fa_torch import limits
from fa_torch.config.table import TableConfig
from fa_torch.data.tables.cells import NO_VALUE
from fa_torch.data.tables.table import loose, targets
from fa_torch.errors import UserError

Record = tuple[int, list[str]]  # A row's number in the source, and its cells.
HEAD_ROWS = 100
_VALUE = re.compile(r"[-+−(]?[$€£]?[.,]?\d[\d.,:/'T \u00a0+-]*([eE][-+]?\d+)?[)%Z]?")  # A number or a date.


@dataclass(frozen=True)
class Reading:
    """What is known about a table before it is opened."""

    source: str
    options: TableConfig
    section: str
    wanted: tuple[str, ...] | None = None  # For prediction: the columns that the model needs.

    def error(self, problem: str, row: int | None = None) -> UserError:
        return UserError(f"{self.source}{f', row {row}' if row else ''}: {problem}")

    def check_width(self, n_columns: int) -> None:
        if n_columns > limits.COLUMNS:
            raise self.error(f"it has {n_columns:,} columns, and the limit is {limits.COLUMNS:,}.")

    def named(self, cells: Sequence[str]) -> int:
        """How many of the wanted columns a row names."""
        return len({loose(clean_name(cell)) for cell in cells} & set(map(loose, self.wanted or ())))

    def headerless(self) -> list[list[str]]:
        """The lists of names that a file without a header may stand for, the likeliest first."""
        if not (columns := self.options.columns):
            return []
        if self.wanted is None:
            return [columns]
        target, wanted = targets(self.options), set(self.wanted)
        return [columns, [c for c in columns if c not in target], [c for c in columns if c in wanted]]


@dataclass(frozen=True)
class Layout:
    names: list[str]  # Empty text where a column has no name.
    first_row: int  # Data starts here.
    notes: list[str]


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\ufeff", "").splitlines()).strip())


def span(cells: Sequence[str]) -> int:
    """The width of a row without its empty end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _filled(cells: list[str]) -> set[int]:
    return {at for at, cell in enumerate(cells) if cell}


def _is_word(cell: str, reading: Reading) -> bool:
    return not (cell.lower() in NO_VALUE or cell in reading.options.missing or _VALUE.fullmatch(cell))


def _over_values(cells: list[str], below: list[Record], reading: Reading) -> tuple[list[str], list[str]]:
    """The words and the values that a row has above columns of numbers or dates."""
    words, values = [], []
    for at, cell in enumerate(cells):
        column = [row[at] for _, row in below[:20] if at < len(row) and row[at].lower() not in NO_VALUE]
        if 3 * sum(not _is_word(other, reading) for other in column) > 2 * len(column) - (len(column) == 3):
            if _is_word(cell, reading):
                words.append(cell)
            elif _VALUE.fullmatch(cell):
                values.append(cell)
        if len(words) + len(values) >= 500 and words:
            break
    return words, values


def _is_header(cells: list[str], below: list[Record], reading: Reading) -> bool:
    words, values = _over_values(cells, below, reading)
    if words:
        return True
    if values:  # Only a run such as 0, 1, 2 or 2019, 2020 is taken for names.
        run = len(values) > 1 and all(value.isdecimal() for value in values)
        run = run and all(int(b) - int(a) == 1 for a, b in pairwise(values))
        return run and (1900 < int(values[0]) < 2100 or (values[0] == "0" and len(values) > 2))
    repeated = sum(
        any(row[at : at + 1] == [cell] for _, row in below) for at, cell in enumerate(cells) if cell
    )
    return 2 * repeated < len(_filled(cells))


def _start(rows: list[Record], reading: Reading) -> int:
    """The first row that belongs to the table. Titles, notes and group names above it fill fewer cells."""
    body = rows[len(rows) // 2 :]
    used = set().union(*(_filled(cells) for _, cells in body))
    usual = Counter(len(_filled(cells)) for _, cells in body).most_common(1)[0][0]
    start = next(at for at, (_, cells) in enumerate(rows) if 2 * len(_filled(cells)) > usual)
    for at in range(start + 1, min(len(rows) - 1, start + 20)):
        cells, names = rows[at][1], set(rows[at][1]) - {""}
        above = [set(row) - {""} for _, row in rows[start:at]]
        fuller = len(names) > max(map(len, above))
        apart = rows[at][0] > rows[at - 1][0] + 1 and len(names) >= len(used) and at > start + 1
        if fuller or apart:
            words, values = _over_values(cells, rows[at + 1 :], reading)
            if words and not values:
                return at
    return start


def find_layout(head: list[Record], reading: Reading) -> Layout:
    """Find the header among the first rows."""
    options, section = reading.options, reading.section
    reading.check_width(max((len(cells) for _, cells in head), default=0))
    stripped = [(row, [cell.strip() for cell in cells]) for row, cells in head]
    rows = [(row, cells) for row, cells in stripped if any(cells)]
    if not rows:
        raise reading.error("the file is empty.")
    if reading.wanted is not None:
        return _find_wanted(rows, reading)

    rows = [(row, cells) for row, cells in rows if row not in options.skip_rows] or rows
    if options.header_row:
        start = next((at for at, (row, _) in enumerate(rows) if row == options.header_row), -1)
        if start < 0:
            raise reading.error(f"{section}.header_row is {options.header_row}, but that row is empty.")
    else:
        start = _start(rows, reading)
    (row, cells), below = rows[start], rows[start + 1 :]
    notes = [f"Left out {start} row{'s' * (start > 1)} above the table."] if start else []

    if options.columns:
        if not span(cells) <= len(options.columns) <= len(cells):
            raise reading.error(
                f"it has {span(cells)} cells, but {section}.columns has {len(options.columns)} names.", row
            )
        words, values = _over_values(cells, below, reading)
        same = list(map(loose, cells[: span(cells)])) == list(map(loose, options.columns))
        if options.header_row or same or (len(words) > 1 and not values):
            return Layout(options.columns, row + 1, [*notes, f"{section}.columns replaces row {row}."])
        # Only titles are left out: without a header, a sparse first row is data.
        first = next(number for number, other in rows if number == row or len(_filled(other[1:])) > 0)
        first = next((n for n, other in rows[:start] if not _is_word(other[0], reading)), first)
        return Layout(options.columns, min(first, row), notes if first >= row else [])

    if not options.header_row and not _is_header(cells, below, reading):
        raise reading.error(
            f"this looks like data ({', '.join(cells[:3])[:60]}, ...), not like column names. For a file without "
            f"a header, list the names under {section}.columns; or else set {section}.header_row: {row}.",
            row,
        )
    if units := _units(below, reading):
        raise reading.error(
            f"it has words ({', '.join(units[:3])}) where the rows below have numbers. If they are units, set "
            f"{section}.skip_rows: [{below[0][0]}]; if they are the names, {section}.header_row: {below[0][0]}.",
            below[0][0],
        )
    return Layout([clean_name(cell) for cell in cells[: span(cells)]], row + 1, notes)


def _units(below: list[Record], reading: Reading) -> list[str]:
    """The words of a second header row, if the first row below the names is one."""
    words, values = _over_values(below[0][1], below[1:], reading) if len(below) > 1 else ([], [])
    return words if len(words) > 1 and not values else []


def _find_wanted(rows: list[Record], reading: Reading) -> Layout:
    """For prediction: the header is the row that names the model's columns."""
    found = [reading.named(cells) for _, cells in rows[:30]]
    start, choices = found.index(max(found)), reading.headerless()
    if choices and 2 * max(found) <= len(reading.wanted or ()):
        start = _start(rows, reading) if len(rows[0][1]) < min(map(len, choices)) else 0
        row, cells = rows[start]
        widest = max(span(other) for _, other in rows[start:])
        fitting = [names for names in choices if len(names) == len(cells)]
        fitting += [names for names in choices if widest <= len(names) <= len(cells)]
        if not fitting:
            raise reading.error(
                f"it has {len(cells)} cells and no header, but the model was trained on the {len(choices[0])} "
                f"columns of {reading.section}.columns. Give those, with or without the target, or add a header.",
                row,
            )
        words, values = _over_values(cells, rows[start + 1 :], reading)
        return Layout(fitting[0], row + (len(words) > 1 and not values), [])
    start = start if max(found) else _start(rows, reading)
    (row, cells), below = rows[start], rows[start + 1 :]
    if reading.options.skip_rows and _units(below, reading):
        row = below[0][0]
    return Layout([clean_name(cell) for cell in cells[: span(cells)]], row + 1, [])
