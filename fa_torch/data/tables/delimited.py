"""Text files: cells between commas, semicolons, tabs, bars or runs of spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables.body import assemble, filled_rows
from fa_torch.data.tables.cells import Arrow
from fa_torch.data.tables.layout import HEAD_ROWS, Layout, Reading, Record, find_layout, span
from fa_torch.data.tables.table import Table

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = {",": ",", ";": ";", "tab": "\t", "|": "|", "space": " "}
_HEAD_CHARACTERS = 2_000_000
_FENCE = re.compile(r"```\w*\s*|\x1a\s*")  # Around text that was pasted; the end mark of old systems.


def read_delimited(data: bytes, reading: Reading) -> Table:
    data = _utf8(data, reading)
    lines: list[str] = []
    options, size = reading.options, 0
    for line in islice(_lines(data), HEAD_ROWS + (options.header_row or 0)):
        lines.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS and len(lines) > 3 + (options.header_row or 0):
            break
    separator = _separator(lines, reading)
    head = list(islice(_records(data, separator, reading), len(lines)))
    layout = find_layout(head, reading)
    widths = Counter(len(cells) for row, cells in head if row >= layout.first_row and span(cells))
    width = max([len(layout.names), *(width for width, _ in widths.most_common(1))])
    read = _in_bulk(data, separator, layout, width, reading)
    columns, rows = read or _row_by_row(data, separator, layout, head, reading)
    return assemble(layout, columns, rows, reading, separator)


def _utf8(data: bytes, reading: Reading) -> bytes:
    if data.isascii():
        return data
    from charset_normalizer import from_bytes

    # A table is no prose, so the library's measure of mess is not let overrule valid UTF-8.
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    if not found:
        raise reading.error("this is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    return min(found, key=lambda match: _ENCODINGS.index(match.encoding)).output()


def _lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def _split(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _separator(lines: list[str], reading: Reading) -> str:
    given = _SEPARATORS.get(reading.options.separator or "")
    if given and reading.wanted is None:
        return given
    if lines and (declared := re.fullmatch(r'"?sep=([,;\t|])"?\s*', lines[0])):
        return declared[1]
    filled = [line for line in lines if line.strip() and not _FENCE.fullmatch(line)]
    choices = list(dict.fromkeys([given or ",", *_SEPARATORS.values()]))

    # Known names, or their number, settle it even for a single row or column.
    if reading.wanted:
        named = {
            each: max((reading.named(_split(line, each)) for line in filled[:30]), default=0)
            for each in choices
        }
        choices = [each for each in choices if named[each] == max(named.values())]
        if max(named.values()):
            whole = len(reading.wanted) == 1 and any(reading.named([line]) for line in filled[:30])
            return "\x1f" if whole else choices[0]
    for names in reading.headerless():
        fitting = [
            each
            for each in choices
            if all(
                span(row := _split(line, each)) <= len(names) <= len(row)
                for line in filled[-20:][:-1] or filled
            )
        ]
        if len(fitting) == 1 or (fitting and len(names) == 1):
            return fitting[0]

    from clevercsv import Detector

    # Titles come first, and the last line may be a note, so the lines between them are the best sample.
    sample = [re.sub(" +", " ", line[:1000].strip(" \r\n")) for line in filled[-40:]]
    dialect = Detector().detect("\n".join(sample), delimiters=choices) if sample else None
    found: str = dialect.delimiter if dialect else ""
    spaced = sum(bool(re.match(r"([-+.\deE]+ ){2}[-+.\deE]*\.", line)) for line in sample)
    if found == "\t" and 2 * spaced > len(sample):
        return " "  # Numbers lined up with both spaces and tabs.
    if dialect is None and sample:
        raise reading.error(f"its separator is unclear. Set {reading.section}.separator.")
    return found or ","


def _records(data: bytes, separator: str, reading: Reading) -> Iterator[Record]:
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
            if len(taken) > 1:  # A quote that was never closed would swallow rows unseen.
                tidy = re.sub(r'" +(?=[,;|\t\r\n]|$)', '"', "".join(taken))
                list(csv.reader([tidy], delimiter=separator, skipinitialspace=True, strict=True))
            yield row, cells
            row += len(taken)
            taken.clear()
    except csv.Error:
        raise reading.error("a quote opens here and is not closed, or a cell is far too long.", row) from None


def _in_bulk(
    data: bytes, separator: str, layout: Layout, width: int, reading: Reading
) -> tuple[list[Arrow], Array] | None:
    """What `_row_by_row` gives, but many times faster. None unless each line is one row of this width."""
    from pyarrow import csv as arrow_csv

    quoted = b'"' in data
    if width == 1 or (quoted and f'{separator} "'.encode() in data):
        return None
    if separator == " " and (
        b"\t" in data or b"  " in data or b"\n " in data or b" \n" in data or b" \r" in data
    ):
        return None
    start = sum(len(line.encode()) for line in islice(_lines(data), layout.first_row - 1))
    names = [str(at) for at in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:]),
            arrow_csv.ReadOptions(column_names=names, block_size=min(max(2**22, width << 14), 2**28)),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=quoted, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns, n_rows = table.columns, table.num_rows
    if quoted and n_rows != data.count(b"\n", start) + (not data.endswith(b"\n")):
        return None
    if quoted and b"\r" in data and data.count(b"\r", start) != data.count(b"\r\n", start):
        return None
    if filled_rows(columns[len(layout.names) :], n_rows).any():
        return None
    if reading.wanted is not None and not filled_rows(columns, n_rows).all():
        return None  # Here an empty line and a row of empty cells look alike.
    return columns, np.arange(n_rows) + layout.first_row


def _row_by_row(
    data: bytes, separator: str, layout: Layout, head: list[Record], reading: Reading
) -> tuple[list[Arrow], Array]:
    named = len(layout.names)
    header = [cells for row, cells in head if row < layout.first_row and cells]
    width = named if reading.options.columns or not header else max(named, len(header[-1]))
    skipped = set(reading.options.skip_rows if reading.wanted is None else ())
    blocks, rows = [], []
    flat: list[str] = []
    last_filled = 0
    for row, cells in _records(data, separator, reading):
        if row < layout.first_row or row in skipped or (not cells and width > 1):
            continue
        if len(cells) != width:
            if (filled := span(cells)) and (len(cells) < named or filled > width):
                raise reading.error(
                    f"it has {max(filled, min(len(cells), named))} cells, but the table has {named} columns. "
                    "Correct the row, and put quotes around any cell that holds the separator"
                    + (f"; or list it under {reading.section}.skip_rows." if reading.wanted is None else "."),
                    row,
                )
            flat += (cells + [""] * width)[:width]
        else:
            flat += cells
        rows.append(row)
        last_filled = len(rows) if cells else last_filled
        if len(flat) > 2**20:
            blocks.append(pa.array(flat, pa.string()))
            flat = []
    blocks.append(pa.array(flat, pa.string()))
    columns = [
        pa.chunked_array([pc.take(block, np.arange(at, len(block), width)) for block in blocks])[:last_filled]
        for at in range(width)
    ]
    return columns, np.array(rows[:last_filled], dtype=np.int64)
