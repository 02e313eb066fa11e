"""What one column holds: numbers, dates or categories."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables import dates, numbers
from fa_torch.data.tables.categories import read_categories
from fa_torch.data.tables.cells import (
    MOSTLY,
    Arrow,
    CellError,
    Cells,
    Distinct,
    as_text,
    is_number,
    is_text,
    matches,
)

Kind = Literal["number", "category", "date"]
_NO_NUMBER = (
    "is not a number. Correct it, list it under {section}.missing, or make the column a category in "
    "{section}.types"
)
_NO_DATE = "is not a date like the others. Correct it, or list it under {section}.missing"
_EITHER_MARK = "could hold a decimal mark or a thousands mark. Set {section}.decimal to point or comma"
_EITHER_ORDER = "could have its day or its month first. Set {section}.date_order to dmy or mdy"
_IN_NEW_TABLE = {  # A trained model's keys cannot be changed, so the fix lies in the table.
    _NO_NUMBER: "is not a number like those that the model was trained on. Correct it, or leave it empty",
    _NO_DATE: "is not a date like those that the model was trained on. Correct it, or leave it empty",
    _EITHER_MARK: "could hold a decimal mark or a thousands mark. Save the table with commas between "
    "cells, decimal points and no thousands marks",
    _EITHER_ORDER: "could have its day or its month first. Write the dates as 2024-01-31",
}


@dataclass(frozen=True)
class Request:
    """How to read a column."""

    spec: ColumnSpec  # With the conventions known so far. Its kind counts only if `forced`.
    forced: bool = False
    trained: bool = False  # The spec is complete, and comes from a model.
    merge: bool = True  # Spellings of one word are one category.
    firm: bool = False  # The spec's decimal mark holds even against the column's own cells.
    whole: Callable[[], Cells] | None = None  # The whole column, of which these cells are a chunk.


Typed = tuple[ColumnSpec, Cells, tuple[str, ...]]  # The spec, numbers or codes, and any levels.


def read_column(cells: Cells, request: Request) -> Typed:
    try:
        return _read(cells, request)
    except CellError as error:
        if request.trained:
            error.problem = _IN_NEW_TABLE.get(error.problem, error.problem)
        raise


def _read(cells: Cells, request: Request) -> Typed:
    spec = request.spec
    kind = spec.kind if request.forced else None
    if is_number(cells):
        if kind in (None, "number"):
            return spec, cells, ()
    elif pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        if kind in (None, "date"):
            return replace(spec, kind="date"), dates.days_of(cells.to_numpy(zero_copy_only=False)), ()
    elif pa.types.is_duration(cells.type) and kind in (None, "number"):
        return spec, cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"), ()
    elif pa.types.is_nested(cells.type) and len(cells):
        raise CellError(0, "holds several values. Give each a column, or list this one under {section}.drop")
    elif pa.types.is_dictionary(cells.type):
        kind = kind or "category"

    if not is_text(cells):
        if not isinstance(cells, np.ndarray) and pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if not is_text(cells):  # The text made from typed numbers has points, whatever the user's has.
            request = replace(request, spec=replace(spec, decimal="."))
    cells = as_text(cells)
    if kind in (None, "number") and (typed := _plain_numbers(cells, request)):
        return typed
    if kind != "category":
        column = Distinct.of(cells, spec.missing)
        if kind in (None, "number") and (typed := _numbers(column, request)):
            return typed
        if typed := _dates(column, request):
            return typed
    typed = read_categories(
        cells,
        replace(spec, kind="category"),
        request.spec.decimal,
        trained=request.trained,
        merge=request.merge,
    )
    return typed if kind or typed[2] else (spec, np.full(len(cells), np.nan), ())


def _has_codes(text: Arrow) -> bool:
    return bool(matches(text, r"\s*0\d+\s*").any())


def _plain_numbers(text: Arrow, request: Request) -> Typed | None:
    spec = request.spec
    if (
        spec.decimal is None
        or spec.unit == "%"
        or (values := numbers.parse_plain(text, spec.decimal)) is None
    ):
        return None
    if not request.forced:
        whole = not matches(text[:64], r".*[.,].*").any()
        if whole and _has_codes(text):
            return None
    return spec, values, ()


def _mark(column: Distinct, digits: Arrow, request: Request) -> str | None:
    """The column's decimal mark: what its cells prove, or else what the table does."""
    known = request.spec.decimal
    if known and request.firm:
        return known
    if request.whole:
        digits = numbers.split_unit(Distinct.of(as_text(request.whole()), request.spec.missing).values)[0]
    return numbers.shown_mark(digits) or known


def _numbers(column: Distinct, request: Request) -> Typed | None:
    spec = request.spec
    digits, units = numbers.split_unit(column.values)
    fit = numbers.fits(digits)
    numeric = fit["."] | fit[","]
    infinite = matches(column.values, numbers.INFINITE)
    unit_of = units.fill_null("").to_numpy(zero_copy_only=False)
    bare = numeric & (unit_of == "")

    unit = spec.unit
    if not request.trained and numeric.any() and column.share(bare) < 0.5:
        names, places = np.unique(unit_of[numeric & ~bare], return_inverse=True)
        unit = str(names[np.bincount(places, column.counts[numeric & ~bare]).argmax()])
    readable = numeric & (unit_of == unit)
    if unit != "%":  # A bare 45 beside percentages could be 45% or 4500%.
        readable |= bare
    if not unit:
        readable |= numeric & matches(units, numbers.CURRENCY)

    if not request.forced:
        codes = _has_codes(column.values) and not matches(digits, r".*[.,].*").any()
        if codes or column.share(readable | infinite) < MOSTLY:
            return None
    elif spec.kind == "number":
        truth = matches(column.values, "(?i)true")
        if column.share(truth | matches(column.values, "(?i)false")) == 1:
            return spec, np.where(column.counts > 0, truth, np.nan)[column.places], ()

    mark = _mark(column, digits, request)
    if mark is None:
        column.refuse(readable & matches(digits, numbers.AMBIGUOUS), _EITHER_MARK)
    used = mark or max(fit, key=lambda mark: column.share(fit[mark]))
    if unit == "%":  # Moving the exponent rounds once, as if 0.45 had been typed.
        digits = pc.replace_substring_regex(digits, r"^([^eE]*)$", r"\1e-2")
    values = numbers.parse(digits, used)
    values[infinite] = np.where(matches(column.values, "-.*"), -np.inf, np.inf)[infinite]
    column.refuse(np.isnan(values) | ~(readable | infinite), _NO_NUMBER)
    return spec if request.trained else replace(spec, decimal=mark, unit=unit), values[column.places], ()


def _dates(column: Distinct, request: Request) -> Typed | None:
    spec = request.spec
    days = dates.readings(column.values)
    best = max(column.share(~np.isnan(read)) for read in days.values())
    if not request.forced and best < MOSTLY:
        return None
    seen, seen_days = column, days
    if request.whole and dates.possible_orders(column, days):
        seen = Distinct.of(as_text(request.whole()), spec.missing)
        seen_days = dates.readings(seen.values)
    orders = dates.possible_orders(seen, seen_days)
    order = spec.date_order
    if orders and (order is None or (request.trained and order not in orders)):
        order = dates.customary_order(seen, seen_days, orders)
        if order is None:
            column.refuse(days[orders[0]] != days[orders[1]], _EITHER_ORDER)
    values = days[order or (orders or ["dmy"])[0]]
    if request.forced:
        values = np.where(np.isnan(values), dates.from_numbers(numbers.parse(column.values, ".")), values)
    column.refuse(np.isnan(values), _NO_DATE)
    return replace(spec, kind="date", date_order=order), values[column.places], ()


def store(values: Cells, spec: ColumnSpec, out: Array) -> None:
    """Copy a column of numbers into its place, with sentinels as NaN."""
    start = 0
    for part in values.chunks if isinstance(values, pa.ChunkedArray) else [values]:
        piece = part if isinstance(part, np.ndarray) else part.to_numpy(zero_copy_only=False)
        out[start : start + len(piece)] = piece
        start += len(piece)
    if spec.missing and spec.kind == "number":
        out[np.isin(out, numbers.sentinels(spec.missing))] = np.nan
    if (infinite := np.isinf(out)).any():
        raise CellError(int(infinite.argmax()), "is infinite. Correct it, or leave the cell empty")
