"""Text files: cells between commas, semicolons, tabs, bars or runs of spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables.body import assemble, filled_rows
from fa_torch.data.tables.bulk import Body, Bytes
from fa_torch.data.tables.cells import Arrow
from fa_torch.data.tables.layout import HEAD_ROWS, ReadOptions, Record, TableLayout, find_layout, span
from fa_torch.data.tables.table import ONE_COLUMN, Table

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = {",": ",", ";": ";", "tab": "\t", "|": "|", "space": " "}
_HEAD_CHARACTERS = 2_000_000
_LONGEST_CELL = 2**27
_NOT_TEXT = "this is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8."
_FENCE = re.compile(r"```\w*\s*|\x1a\s*")  # Around text that was pasted; the end mark of old systems.


def read_delimited(data: Bytes, reading: ReadOptions) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    data = _utf8(data, reading)
    lines: list[str] = []
    options, size = reading.options, 0
    for line in islice(_lines(data), HEAD_ROWS + (options.header_row or 0)):
        lines.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > 3 + (options.header_row or 0):
            break
    if lines and lines[0].count("\0") > len(lines[0]) / 4:
        raise reading.error(_NOT_TEXT)
    separator = _separator(lines, reading)
    head = list(islice(_records(data, separator, reading), len(lines)))
    layout = find_layout(head, reading)
    widths = Counter(len(cells) for row, cells in head if row >= layout.first_row and span(cells))
    width = max([len(layout.names), *(width for width, _ in widths.most_common(1))])
    if (table := _in_bulk(data, separator, layout, width, reading)) is not None:
        return table
    return assemble(layout, *_row_by_row(data, separator, layout, head, reading), reading, separator)


def _utf8(data: Bytes, reading: ReadOptions) -> Bytes:
    if np.frombuffer(data, np.uint8).max(initial=0) < 128:
        return data  # ASCII has nothing to decode.
    from charset_normalizer import from_bytes

    # The library's heuristics are made for prose, and must not overrule valid UTF-8.
    found = from_bytes(data[:], cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    if not found:
        raise reading.error(_NOT_TEXT)
    best = min(found, key=lambda match: _ENCODINGS.index(match.encoding))
    return data if best.encoding == "utf_8" and not best.bom else best.output()


def _lines(data: Bytes) -> Iterator[str]:
    return io.TextIOWrapper(pa.BufferReader(data), encoding="utf-8", newline="")


def _split(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _separator(lines: list[str], reading: ReadOptions) -> str:
    given = _SEPARATORS.get(reading.options.separator or "")
    if given and reading.wanted is None:
        return given
    if lines and (declared := re.fullmatch(r'"?sep=([,;\t|])"?\s*', lines[0])):
        return declared[1]
    filled = [line for line in lines if line.strip() and not _FENCE.fullmatch(line)]
    choices = list(dict.fromkeys([given or ",", *_SEPARATORS.values()]))
    return _by_names(filled, choices, reading) or _by_width(filled, choices, reading) or _sniff(filled, reading)


def _by_names(lines: list[str], choices: list[str], reading: ReadOptions) -> str | None:
    """The separator that brings out a model's columns, which works for a single row or column too."""
    if not (wanted := reading.wanted):
        return None
    best, most = None, 0
    for line in lines:
        for separator in ONE_COLUMN, *choices:
            if (count := reading.named(_split(line, separator))) > most:
                best, most = separator, count
        if most == len(wanted):
            break
    return best if 2 * most > len(wanted) or (best != ONE_COLUMN and not reading.options.columns) else None


def _by_width(lines: list[str], choices: list[str], reading: ReadOptions) -> str | None:
    """The one separator that gives a file without a header as many cells as there are names."""

    def fits(separator: str, names: list[str]) -> bool:
        rows = (_split(line, separator) for line in lines[-20:-1] or lines)
        return all(span(cells) <= len(names) <= len(cells) for cells in rows)

    for spec in (reading.specs or ())[:1]:  # Under decimal commas, 1,5 is one cell.
        if spec.decimal == "," and spec.separator and any(fits(spec.separator, n) for n in reading.headerless()):
            return spec.separator
    for names in reading.headerless():
        fitting = [separator for separator in choices if fits(separator, names)]
        if fitting and len(names) == 1:
            return ONE_COLUMN
        if len(fitting) == 1 or fitting == ["\t", " "]:
            return fitting[0]
    return None


def _sniff(lines: list[str], reading: ReadOptions) -> str:
    from clevercsv import Detector

    lines = [line for line in lines if not line.startswith("#")] or lines
    sample = [re.sub("[ \0]+", " ", line[:2000].strip(" \r\n")) for line in lines[:8] + lines[8:][-12:]]
    dialect = Detector().detect("\n".join(sample), delimiters=list(_SEPARATORS.values())) if sample else None
    if dialect is None and sample:
        raise reading.error(f"its separator is unclear. Set {reading.section}.separator.")
    found: str = dialect.delimiter if dialect else ""
    spaced = sum(bool(re.match(r"([-+.\deE]+ ){2}[-+.\deE]*\.", line)) for line in sample)
    if found == "\t" and 2 * spaced > len(sample):
        return " "  # Numbers lined up with both spaces and tabs.
    if found == " " and " " not in sample[0] and not re.search(r"\d", "".join(sample)):
        return ONE_COLUMN  # One name above phrases.
    return found or ","


def _records(data: Bytes, separator: str, reading: ReadOptions) -> Iterator[Record]:
    """Every row with its first line's number. An empty line has no cells."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for number, line in enumerate(_lines(data)):
            taken.append(line)
            if len(taken) == 1 and (_FENCE.fullmatch(line) or (not number and "sep=" in line[:5])):
                yield ""
            elif separator == " ":
                yield line.replace("\t", " ").strip() + "\n"
            else:
                yield line if len(taken) > 1 or separator in line or line.strip() else ""

    row = 1
    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1:  # An unclosed quote would silently merge the later rows.
                tidy = re.sub(r'" +(?=[,;|\t\r\n]|$)', '"', "".join(taken))
                list(csv.reader([tidy], delimiter=separator, skipinitialspace=True, strict=True))
            yield row, cells
            row += len(taken)
            taken.clear()
    except csv.Error:
        raise reading.error("a quote opens here and is not closed.", row) from None


def _in_bulk(data: Bytes, separator: str, layout: TableLayout, width: int, reading: ReadOptions) -> Table | None:
    """What `_row_by_row` gives, but many times faster. None for a file that is not regular."""
    start = sum(len(line.encode()) for line in islice(_lines(data), layout.first_row - 1))
    keep_text = reading.text_places(layout.names) if reading.specs is None else range(width)
    if (parsed := Body(data, start, separator, width).parse(keep_text)) is None:
        return None
    columns, mark = parsed
    n_rows = len(columns[0])
    if filled_rows(columns[len(layout.names) :], n_rows).any():
        return None
    if reading.wanted is not None and not filled_rows(columns, n_rows).all():
        return None  # Here an empty line and a row of empty cells look alike.
    table = assemble(layout, columns, np.arange(n_rows) + layout.first_row, reading, separator)
    return replace(table, decimal=mark)


def _row_by_row(
    data: Bytes, separator: str, layout: TableLayout, head: list[Record], reading: ReadOptions
) -> tuple[list[Arrow], Array]:
    named = len(layout.names)
    header = [cells for row, cells in head if row < layout.first_row and cells]
    width = named if reading.options.columns or not header else max(named, len(header[-1]))
    skipped = set(reading.skipped)
    blocks, rows = [], []
    flat: list[str] = []
    last_filled = 0
    for row, cells in _records(data, separator, reading):
        if row < layout.first_row or row in skipped or (not cells and width > 1):
            continue
        if len(cells) != width:
            if (filled := span(cells)) and (len(cells) < named or filled > width):
                raise reading.error(
                    f"the table has {named} columns, but this row has {max(filled, min(len(cells), named))}. "
                    "Correct the row, and put quotes around any cell that holds the separator"
                    + (f"; or list it under {reading.section}.skip_rows." if reading.wanted is None else "."),
                    row,
                )
            flat += (cells + [""] * width)[:width]
        else:
            flat += cells
        rows.append(row)
        last_filled = len(rows) if cells or len(rows) == 1 else last_filled
        if len(flat) > 2**20:
            blocks.append(pa.array(flat, pa.string()))
            flat = []
    blocks.append(pa.array(flat, pa.string()))
    columns = [
        pa.chunked_array([pc.take(block, np.arange(at, len(block), width)) for block in blocks])[:last_filled]
        for at in range(width)
    ]
    return columns, np.array(rows[:last_filled], dtype=np.int64)
