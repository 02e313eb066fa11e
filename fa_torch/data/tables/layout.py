"""Where a table starts in a file or sheet, and what its columns are called."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fa_torch import limits
from fa_torch.config.table import TableConfig
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables.cells import NO_VALUE
from fa_torch.data.tables.table import normalized_name, targets
from fa_torch.errors import UserError

Record = tuple[int, list[str]]  # A row's number in the source, and its cells.
HEAD_ROWS = 100
_VALUE = re.compile(r"[-+−(]?[$€£]?[.,]?\d[\d.,:/'T \u00a0+-]*([eE][-+]?\d+)?[)%Z]?")  # A number or a date.


@dataclass(frozen=True)
class ReadOptions:
    """What is known about a table before it is opened."""

    source: str
    options: TableConfig
    section: str
    specs: tuple[ColumnSpec, ...] | None = None  # For prediction: the columns that the model needs.

    @cached_property
    def wanted(self) -> set[str] | None:
        return None if self.specs is None else {normalized_name(spec.name) for spec in self.specs}

    @property
    def skipped(self) -> list[int]:
        """Row numbers belong to the file that was trained on."""
        return self.options.skip_rows if self.specs is None else []

    @cached_property
    def _verbatim(self) -> set[str]:
        if self.specs is None:
            return {normalized_name(name) for name, kind in self.options.types.items() if kind == "category"}
        return {normalized_name(spec.name) for spec in self.specs if spec.verbatim}

    def text_places(self, names: Sequence[str]) -> set[int]:
        """Which of these columns are declared categories, whose cells must not be made numbers."""
        return {at for at, name in enumerate(names) if self._verbatim and normalized_name(name) in self._verbatim}

    def error(self, problem: str, row: int | None = None) -> UserError:
        return UserError(f"{self.source}{f', row {row}' if row else ''}: {problem}")

    def check_width(self, n_columns: int) -> None:
        if n_columns > limits.COLUMNS:
            raise self.error(f"it has {n_columns:,} columns, and the limit is {limits.COLUMNS:,}.")

    def named(self, cells: Sequence[str]) -> int:
        """How many of the wanted columns a row names."""
        return len({normalized_name(clean_name(cell)) for cell in cells} & (self.wanted or set()))

    def headerless(self) -> list[list[str]]:
        """The lists of names that a file without a header may stand for, the likeliest first."""
        if not (columns := self.options.columns):
            return []
        if self.specs is None:
            return [columns]
        target, wanted = targets(self.options), {spec.name for spec in self.specs}
        return [columns, [c for c in columns if c not in target], [c for c in columns if c in wanted]]


@dataclass(frozen=True)
class TableLayout:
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


def _is_word(cell: str, reading: ReadOptions) -> bool:
    return not (cell.lower() in NO_VALUE or cell in reading.options.missing or _VALUE.fullmatch(cell))


def _over_values(cells: list[str], below: list[Record], reading: ReadOptions) -> tuple[list[str], list[str]]:
    """The words and the values that a row has above columns of numbers or dates."""
    words, values = [], []
    for at in [*range(len(cells))[:-200][:200], *range(len(cells))[-200:]]:
        column = [row[at] for _, row in below[:20] if at < len(row) and row[at].lower() not in NO_VALUE]
        if 3 * sum(not _is_word(other, reading) for other in column) >= 2 * len(column) > 0:
            if _is_word(cells[at], reading):
                words.append(cells[at])
            elif _VALUE.fullmatch(cells[at]):
                values.append(cells[at])
    return words, values


def _only_words(rows: list[Record], reading: ReadOptions) -> list[str]:
    """The words that the first row has above numbers, unless it has a number there too."""
    words, values = _over_values(rows[0][1], rows[1:], reading) if rows else ([], [])
    return [] if values else words


def _is_header(cells: list[str], below: list[Record], reading: ReadOptions) -> bool:
    words, values = _over_values(cells, below, reading)
    if words:
        return True
    if values:  # Only a run such as 0, 1, 2 or 2019, 2020 is taken for names.
        run = len(values) > 1 and all(value.isdecimal() for value in values)
        run = run and all(int(b) - int(a) == 1 for a, b in pairwise(values))
        return run and (1900 < int(values[0]) < 2100 or (values[0] == "0" and len(values) > 2))
    repeated = sum(any(row[at : at + 1] == [cell] for _, row in below) for at, cell in enumerate(cells) if cell)
    return 2 * repeated < len(_filled(cells))


def _start(rows: list[Record], reading: ReadOptions) -> int:
    """The first row that belongs to the table. Titles, notes and group names above it fill fewer cells."""
    comments = next((at for at, (_, cells) in enumerate(rows) if not cells[0].startswith("#")), 0)
    if comments and _only_words(rows[comments:], reading):
        return comments
    body = rows[len(rows) // 2 :]
    used = set().union(*(_filled(cells) for _, cells in body))
    usual = Counter(len(_filled(cells)) for _, cells in body).most_common(1)[0][0]
    start = next(at for at, (_, cells) in enumerate(rows) if 2 * len(_filled(cells)) > usual)
    for at in range(start + 1, min(len(rows) - 1, start + 20)):
        names = set(rows[at][1]) - {""}
        above = [set(row) - {""} for _, row in rows[start:at]]
        fuller = len(names) > max(map(len, above))
        apart = rows[at][0] > rows[at - 1][0] + 1 and len(names) >= len(used) and at > start + 1
        if (fuller or apart) and _only_words(rows[at:], reading):
            return at
    return start


def find_layout(head: list[Record], reading: ReadOptions) -> TableLayout:
    """Find the header among the first rows."""
    options, section = reading.options, reading.section
    reading.check_width(max((len(cells) for _, cells in head), default=0))
    stripped = [(row, [cell.strip() for cell in cells]) for row, cells in head]
    rows = [(row, cells) for row, cells in stripped if any(cells)]
    if not (rows := [(row, cells) for row, cells in rows if row not in reading.skipped]):
        raise reading.error("the file is empty.")
    if reading.wanted is not None:
        return _find_wanted(rows, reading)

    if options.header_row:
        start = next((at for at, (row, _) in enumerate(rows) if row == options.header_row), -1)
        if start < 0:
            raise reading.error(f"{section}.header_row is {options.header_row}, but that row is empty.")
    else:
        start = _first_data(rows, reading) if options.columns else _start(rows, reading)
    (row, cells), below = rows[start], rows[start + 1 :]
    notes = [f"Left out {start} row{'s' * (start > 1)} above the table."] if start else []

    if names := options.columns:
        if not span(cells) <= len(names) <= len(cells):
            raise reading.error(f"it has {span(cells)} cells, but {section}.columns has {len(names)} names.", row)
        same = list(map(normalized_name, cells[: span(cells)])) == list(map(normalized_name, names))
        if options.header_row or same or len(_only_words(rows[start:], reading)) > 1:
            return TableLayout(names, row + 1, [*notes, f"{section}.columns replaces the names in row {row}."])
        return TableLayout(names, row, notes)

    if not options.header_row and not _is_header(cells, below, reading):
        raise reading.error(
            f"this looks like data ({', '.join(cells[:3])[:60]}, ...), not like column names. For a file "
            f"without a header, list the names under {section}.columns; else set {section}.header_row: {row}.",
            row,
        )
    if _is_units(below, reading):
        row = below[0][0]
        notes.append(f"Left out row {row}, which holds units.")
    elif len(words := _only_words(below, reading)) > 1 and len(below) > 3:
        second = below[0][0]
        raise reading.error(
            f"it has words ({', '.join(words[:3])}) where the rows below have numbers. If it is no data, set "
            f"{section}.skip_rows: [{second}]; if it holds the names, {section}.header_row: {second}.",
            second,
        )
    return TableLayout(_names(cells, below), row + 1, notes)


def _names(cells: list[str], below: list[Record]) -> list[str]:
    if cells[0] == "#" and below and len(cells) > len(below[0][1]):
        cells = cells[1:]  # A header that was written as a comment.
    return [clean_name(cell) for cell in cells[: span(cells)]]


def _first_data(rows: list[Record], reading: ReadOptions) -> int:
    """Without a header, a row of the table's width is data however sparse, unless it is a lone title."""
    start = _start(rows, reading)
    for at, (_, cells) in enumerate(rows[:start]):
        if len(cells) == len(rows[start][1]) and (span(cells) > 1 or not _is_word(cells[0], reading)):
            return at
    return start


def _is_units(rows: list[Record], reading: ReadOptions) -> bool:
    """Whether the first row has nothing but short words and dashes, and the words only above numbers."""
    if len(rows) < 3:
        return False
    filled = [cell for cell in rows[0][1] if cell]
    words = [cell for cell in filled if cell != "-"]
    over_numbers = _only_words(rows, reading)
    bracketed = all(cell[0] + cell[-1] in ("()", "[]") for cell in words)
    short = len(over_numbers) == len(words) and all(len(word) <= 12 for word in words)
    return len(filled) > 1 and (short or (bracketed and bool(over_numbers)))


def _find_wanted(rows: list[Record], reading: ReadOptions) -> TableLayout:
    """For prediction: the header is the row that names the model's columns."""
    found = [reading.named(cells) for _, cells in rows]
    start = found.index(max(found)) if any(found) else _start(rows, reading)
    named = 2 * max(found) > len(reading.wanted or ()) or (any(found) and _only_words(rows[start:], reading))
    if named or not (choices := reading.headerless()):
        (row, cells), below = rows[start], rows[start + 1 :]
        skips = len(_only_words(below, reading)) > (1 if reading.options.skip_rows else 0)
        if skips and (reading.options.skip_rows or _is_units(below, reading)):
            return TableLayout(_names(cells, below), below[0][0] + 1, [f"Left out row {below[0][0]}: it is no data."])
        return TableLayout(_names(cells, below), row + 1, [])

    start = _first_data(rows, reading)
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
    if len(_only_words(rows[start:], reading)) > 1:
        return TableLayout(fitting[0], row + 1, [f"{reading.section}.columns replaces the names in row {row}."])
    return TableLayout(fitting[0], row if start else 1, [])
