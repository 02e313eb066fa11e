"""The quick way through a text file in which each line is one row: pieces of it, parsed side by side."""

import mmap
import re
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from fa_torch.data.tables import numbers
from fa_torch.data.tables.cells import MISSING, Arrow

Bytes = bytes | mmap.mmap
_PIECE_BYTES = 2**21


@dataclass(frozen=True)
class Body:
    """The lines below a header."""

    data: Bytes
    start: int
    separator: str
    width: int

    def parse(self, keep_text: Container[int]) -> tuple[list[Arrow], str | None] | None:
        """The columns, and the decimal mark of any that were parsed as numbers. None for an irregular file.

        keep_text: the columns that stay text. In a large file, any others that start with plain fractions
        become numbers at once, which takes less time and memory and reads the same.
        """
        data, cuts = self.data, [self.start]
        end = len(data) - len(data[-1000:]) + len(data[-1000:].rstrip(b"\r\n"))
        while cuts[-1] < end:
            cuts.append(data.find(b"\n", cuts[-1] + max(_PIECE_BYTES, self.width << 13), end) + 1 or end)
        if self.width == 1 or len(cuts) == 1:
            return None
        fractions, mark = ([], None) if len(cuts) < 4 else self._fractions(keep_text)
        if fractions and (columns := self._pieces(cuts, fractions, mark)):
            return columns, mark
        columns = self._pieces(cuts, [], None)
        return (columns, None) if columns else None

    def _fractions(self, keep_text: Container[int]) -> tuple[list[int], str | None]:
        """The columns whose first cells are bare numbers that prove one decimal mark, and that mark."""
        end = self.data.find(b"\n", self.start + 200 * self.width) + 1
        head = self._piece(self.start, end, [], None) if end else None
        proven: dict[str, list[int]] = {}
        for at, column in enumerate([] if head is None else head.columns):
            if at in keep_text:
                continue
            cells = {cell or "" for cell in column.to_pylist()} - MISSING
            marks = {found[1] for cell in cells if (found := re.fullmatch(r"-?\d+([.,])\d+", cell))}
            sure = any(re.search("[.,]", cell) and not re.fullmatch(numbers.AMBIGUOUS, cell) for cell in cells)
            if len(marks) == 1 and sure and all(re.fullmatch(r"[-+\d.,eE]+", cell) for cell in cells):
                proven.setdefault(marks.pop(), []).append(at)
        if len(proven) != 1:
            return [], None
        mark, places = proven.popitem()
        return places, mark

    def _pieces(self, cuts: list[int], fractions: list[int], mark: str | None) -> list[Arrow]:
        pieces = []
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            for piece in pool.map(lambda start, end: self._piece(start, end, fractions, mark), cuts, cuts[1:]):
                if piece is None:
                    pool.shutdown(cancel_futures=True)
                    return []
                pieces.append(piece)
        return list(pa.concat_tables(pieces).columns)

    def _piece(self, start: int, end: int, fractions: list[int], mark: str | None) -> Arrow | None:
        """Some whole lines as a table, or None unless each is one row of the table's width."""
        from pyarrow import csv

        data, separator = self.data, self.separator
        quoted = data.find(b'"', start, end) >= 0
        text = b"\n" + data[start:end] if quoted or separator == " " else b""
        if quoted and b' "' in text and re.search(rb'[\n\r%b] +"' % separator.encode(), text):
            return None
        if separator == " " and any(gap in text for gap in (b"\t", b"  ", b"\n ", b" \n", b" \r")):
            return None
        types = dict.fromkeys(map(str, range(self.width)), pa.string())
        types |= dict.fromkeys(map(str, fractions), pa.float64())
        try:
            table = csv.read_csv(
                pa.BufferReader(pa.py_buffer(data)[start:end]),
                csv.ReadOptions(column_names=list(types), block_size=end - start + 1, use_threads=False),
                csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                csv.ConvertOptions(
                    column_types=types, null_values=list(MISSING), decimal_point=mark or ".", check_utf8=False
                ),
            )
        except (pa.ArrowInvalid, OverflowError):
            return None
        open_quote = str(table.column(self.width - 1)[-1].as_py()).endswith(("\n", "\r"))
        return None if quoted and (open_quote or len(table) != len(text[1:].splitlines())) else table
