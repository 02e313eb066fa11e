"""One column's cells as the source holds them, and what all kinds of column share."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.columns import ColumnSpec

Arrow = Any  # A pyarrow array, chunked or not.
Cells = Any  # Arrow, or a NumPy array of numbers.

MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "N/a", "N.A.", "n.a.", "NaN", "nan", "NAN", "NaT", "NULL", "null", "Null"}
    | {"<NA>", "\\N", "#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
)
# Among numbers or dates these mean missing too, in any case. Among words they may be categories.
NO_VALUE = frozenset({word.lower() for word in MISSING} | {"none", "missing", "-nan", "-", "--", "---", "–", "—", "."})
MOSTLY = 0.95  # The share of filled cells that decides what a column holds.
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_PADDING = " \t\r\n\0\u00a0\u2009\u200b\u202f\u3000\ufeff"


class TypedColumn(NamedTuple):
    """One column, once it is read."""

    spec: ColumnSpec
    values: Cells  # Numbers, or for categories each cell's place among the levels, with -1 for missing.
    levels: tuple[str, ...] = ()  # Sorted.
    notes: Sequence[str] = ()  # For the user, on cells that were not taken as typed.


class CellError(Exception):
    """Cells of one column that cannot be read. The table adds the file, rows and column, and fills in {section}."""

    def __init__(self, problems: dict[str, Array]) -> None:
        """problems: for each, flags of the cells that have it."""
        self.places = {problem: np.flatnonzero(chosen) for problem, chosen in problems.items() if chosen.any()}


@dataclass(frozen=True)
class Distinct:
    """A column of text as its distinct values, so that each is judged once."""

    values: Arrow  # Trimmed; null where missing.
    places: Array  # (N,) each cell's place in `values`.
    counts: Array  # How many cells hold each value; 0 where missing.

    @classmethod
    def of(cls, cells: Cells, missing: Sequence[str]) -> "Distinct":
        """Missing is meant as among numbers and dates."""
        values, places = factorize(cells)
        absent = pc.is_in(pc.utf8_lower(values), pa.array([*NO_VALUE, *(word.lower() for word in missing)]))
        counts = np.bincount(places, minlength=len(values)) * ~flags(absent)
        return cls(pc.if_else(absent, None, values), places, counts)

    def share(self, chosen: Array) -> float:
        """The share of filled cells whose value is chosen."""
        return float(self.counts[chosen].sum() / max(self.counts.sum(), 1))

    def refuse(self, problems: dict[str, Array]) -> None:
        """Raise for the filled cells whose values are flagged with a problem, if there are any."""
        faulty = {problem: chosen & (self.counts > 0) for problem, chosen in problems.items()}
        if any(chosen.any() for chosen in faulty.values()):
            raise CellError({problem: chosen[self.places] for problem, chosen in faulty.items()})


def trim(text: Arrow) -> Arrow:
    return pc.utf8_trim(text, _PADDING)


def factorize(cells: Cells) -> tuple[Arrow, Array]:
    """Distinct cells as trimmed text, and each cell's place among them."""
    if not is_number(cells):
        cells = as_text(cells)
    elif isinstance(cells, np.ndarray):
        cells = pa.array(cells)
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    return trim(as_text(encoded.dictionary).fill_null("")), encoded.indices.to_numpy()


def flags(booleans: Arrow) -> Array:
    return np.asarray(booleans.fill_null(False).to_numpy(zero_copy_only=False), dtype=bool)


def matches(text: Arrow, pattern: str) -> Array:
    """Which cells match a pattern from end to end."""
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray) and cells.type in _TEXT


def is_number(cells: Cells) -> bool:
    return isinstance(cells, np.ndarray) or pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)


def as_text(cells: Cells) -> Arrow:
    """Cells of any type as text, null where there is no value."""
    if isinstance(cells, np.ndarray):
        cells = pa.array(cells, from_pandas=True)
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_floating(cells.type):
        text = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.string())
        if not (pc.max(pc.abs(cells)).as_py() or 0) >= 1e6:
            return text
        long = pc.and_(pc.match_substring(text, "e+"), pc.less(pc.abs(cells), 2.0**53))
        whole = pc.and_(long, pc.equal(pc.floor(cells), cells))  # An ID reads better without an exponent.
        return pc.if_else(whole, cells.cast(pa.int64(), safe=False).cast(pa.string()), text)
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(cells.cast(pa.string()), r"( 00:00:00(\.0+)?|\.0+)$", "")
    if not pa.types.is_duration(cells.type):
        with suppress(pa.ArrowException):  # Lists and raw bytes have no cast.
            return cells.cast(pa.string())
    return pa.array([cell_text(cell) for cell in cells.to_pylist()], pa.string())


def cell_text(cell: object) -> str:
    """A Python object as a person would type it."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else str(cell)
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


def from_objects(cells: Sequence[object], *, keep_text: bool = False) -> Arrow:
    """A column of Python objects. Numbers stay numbers, so that no decimal mark applies to them.

    keep_text: a word such as NA among numbers is kept, and so makes the column text.
    """
    if set(map(type, cells)) <= {str, type(None)}:
        return pa.array(cells, pa.string())
    gaps = {""} if keep_text else MISSING
    filled: list[Any] = [None if isinstance(cell, str) and cell in gaps else cell for cell in cells]
    types = set(map(type, filled)) - {type(None)}
    if bool not in types and all(issubclass(kind, Real | Decimal) for kind in types):
        if not all(issubclass(kind, Integral) for kind in types):
            return pa.array([cell if cell is None else float(cell) for cell in filled], pa.float64())
        with suppress(pa.ArrowException, OverflowError):  # Beyond 64 bits, text keeps the digits.
            return pa.array(filled, pa.int64())
    return pa.array([cell_text(cell) for cell in cells], pa.string())
