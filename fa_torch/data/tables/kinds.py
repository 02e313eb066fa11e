"""What one column holds: numbers, dates or categories."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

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
    TypedColumn,
    as_text,
    is_number,
    is_text,
    matches,
)

Kind = Literal["number", "category", "date"]
_DATE_NAME = re.compile(r"(.*(?<!to)[ _])?date", re.IGNORECASE)  # Its numbers may be 20240131 or 45322.
_NO_NUMBER = (
    "is not a number. Correct it, list it under {section}.missing, or make the column a category in {section}.types"
)
_NO_DATE = "is not a date like the others. Correct it, or list it under {section}.missing"
_EITHER_MARK = "could hold a decimal mark or a thousands mark. Set {section}.decimal to point or comma"
_EITHER_ORDER = "could be more than one date. Set {section}.date_order to dmy, mdy or ymd"
_SEVERAL = "holds several values. Give each a column, or list this one under {section}.drop"
_INFINITE = "is infinite. Correct it, or leave the cell empty"
_IN_NEW_TABLE = {  # A trained model's keys cannot be changed, so the fix lies in the table.
    _NO_NUMBER: "is not a number like those that the model was trained on. Correct it, or leave it empty",
    _NO_DATE: "is not a date like those that the model was trained on. Correct it, or leave it empty",
    _EITHER_MARK: "could hold a decimal mark or a thousands mark. Save the table with commas between "
    "cells, decimal points and no thousands marks",
    _EITHER_ORDER: "could be more than one date. Write the dates as 2024-01-31",
}


class WholeColumn:
    """A whole column of a new table. Its chunks all follow the conventions that it shows."""

    def __init__(self, cells: Cells, missing: tuple[str, ...]) -> None:
        self._cells, self._missing = cells, missing

    @cached_property
    def mark(self) -> str | None:
        return numbers.shown_mark(numbers.split_unit(Distinct.of(self._cells, self._missing).values)[0])

    @cached_property
    def order(self) -> dates.DateEvidence:
        column = Distinct.of(self._cells, self._missing)
        return dates.DateEvidence.by(column, dates.readings(column.values))


class ColumnRequest(NamedTuple):
    """How to read a column."""

    spec: ColumnSpec  # With the conventions known so far. Its kind counts only if `forced`.
    forced: bool = False
    declared: bool = False  # The user gave the kind, so categories keep their text.
    guessed: bool = False  # The decimal mark comes from other columns, not from the user.
    whole: WholeColumn | None = None  # Given when the spec is complete, and comes from a model.

    @property
    def trained(self) -> bool:
        return self.whole is not None


def read_column(cells: Cells, request: ColumnRequest) -> TypedColumn:
    if request.spec.empty:
        blank = np.full(len(cells), -1 if request.spec.kind == "category" else np.nan)
        return TypedColumn(request.spec, blank)
    try:
        typed = _read(cells, request)
    except CellError as error:
        if request.trained:
            error.places = {_IN_NEW_TABLE.get(problem, problem): own for problem, own in error.places.items()}
        raise
    spec, values = typed.spec, typed.values
    if spec.kind == "number" and not request.forced and _DATE_NAME.fullmatch(spec.name):
        store(values, spec, read := np.empty(len(values)))
        days = dates.from_numbers(read)
        if len(filled := days[~np.isnan(read)]) and np.all((filled >= 0) & (filled < 30_000)):  # Up to 2052.
            return TypedColumn(replace(spec, kind="date"), days)
    return typed


def _read(cells: Cells, request: ColumnRequest) -> TypedColumn:
    spec, declared = request.spec, request.declared
    kind = spec.kind if request.forced else None
    if is_number(cells):
        if kind in (None, "number"):
            return TypedColumn(spec, cells)
    elif pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        if kind in (None, "date"):
            return TypedColumn(replace(spec, kind="date"), dates.days_of(cells.to_numpy(zero_copy_only=False)))
    elif pa.types.is_duration(cells.type) and kind in (None, "number"):
        return TypedColumn(spec, cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"))
    elif pa.types.is_nested(cells.type) and len(cells):
        raise CellError({_SEVERAL: np.arange(len(cells)) == 0})
    elif pa.types.is_dictionary(cells.type):
        kind, cells, declared = kind or "category", cells.cast(cells.type.value_type), True

    mark = spec.decimal if is_text(cells) else "."  # Text made from typed numbers has points.
    if kind in (None, "number") and (typed := _plain_numbers(as_text(cells), mark, request)):
        return typed
    if kind != "category":
        column = Distinct.of(cells, spec.missing)
        if kind in (None, "number") and (typed := _numbers(column, request)):
            return typed
        if typed := _dates(column, request):
            return typed
    verbatim = spec.verbatim if request.trained else declared and is_text(cells)
    typed = read_categories(cells, replace(spec, kind="category", verbatim=verbatim), mark, trained=request.trained)
    if kind:
        return typed
    if not typed.levels:
        return TypedColumn(spec, np.full(len(cells), np.nan))
    return typed._replace(notes=[*typed.notes, *_words_among_numbers(column, spec)])


def _words_among_numbers(column: Distinct, spec: ColumnSpec) -> list[str]:
    """A sentence on a column that too many words keep from being numbers."""
    numeric = matches(column.values, r"[-+]?[\d.,]+")
    words = column.values.filter(~numeric & (column.counts > 0))
    if numeric.sum() < 5 or column.share(numeric) <= 0.5 or not len(words):
        return []
    return [
        f"{spec.name} is mostly numbers, but is read as categories because of cells such as "
        f"{words[0].as_py()[:40]!r}. If they stand for no value, list them under missing."
    ]


def _plain_numbers(text: Arrow, mark: str | None, request: ColumnRequest) -> TypedColumn | None:
    if mark == "," and request.guessed and (grouped := numbers.look_grouped(text)).any():
        raise CellError({_EITHER_MARK: grouped})
    if request.spec.unit == "%" or (read := numbers.parse_plain(text, mark)) is None:
        return None
    values, trimmed = read
    return TypedColumn(request.spec, values) if request.forced or not numbers.are_codes(trimmed) else None


def _with_unit(column: Distinct, numeric: Array, units: Arrow, request: ColumnRequest) -> tuple[str, Array]:
    """The column's unit, and which values are numbers of that unit."""
    unit_of = units.fill_null("").to_numpy(zero_copy_only=False)
    bare, money = numeric & (unit_of == ""), numeric & matches(units, numbers.CURRENCY)
    # Among bare numbers, a currency sign is taken for formatting and any other unit for a mistake.
    marked = money if column.share(bare) >= 0.5 else numeric & ~bare
    unit = request.spec.unit
    if request.trained and not unit:
        return unit, bare | money
    if not request.trained and marked.any():
        names, places = np.unique(unit_of[marked], return_inverse=True)
        unit = str(names[np.bincount(places, column.counts[marked]).argmax()])
    same = numeric & (unit_of == unit)
    return unit, same if unit == "%" else same | bare  # A bare 45 could be 45% or 4500%.


def _numbers(column: Distinct, request: ColumnRequest) -> TypedColumn | None:
    spec = request.spec
    digits, units = numbers.split_unit(column.values)
    fit = numbers.fits(digits)
    unit, readable = _with_unit(column, fit["."] | fit[","], units, request)
    infinite = matches(column.values, numbers.INFINITE)
    if request.forced:
        yes, no = matches(column.values, "(?i)true"), matches(column.values, "(?i)false")
        if spec.span and set(spec.span) <= {0, 1}:  # Training had flags, as 1 and 0.
            yes = matches(column.values, r"(?i)true|yes|y|t|1([.,]00?)?")
            no = matches(column.values, r"(?i)false|no|n|f|0([.,]00?)?")
        if column.share(yes | no) == 1:
            return TypedColumn(spec, np.where(column.counts > 0, yes, np.nan)[column.places])
    elif column.share(readable | infinite) < MOSTLY or numbers.are_codes(column.values):
        return None

    mark = (request.whole.mark if request.whole else numbers.shown_mark(digits)) or spec.decimal
    doubtful = readable & matches(digits, numbers.AMBIGUOUS) & (mark is None)
    if unit == "%":  # Moving the exponent rounds once, as if 0.45 had been typed.
        digits = pc.replace_substring_regex(digits, r"^([^eE]*)$", r"\1e-2")
    values = numbers.parse(digits, mark or max(fit, key=lambda mark: column.share(fit[mark])))
    values[infinite] = np.where(matches(column.values, "-.*"), -np.inf, np.inf)[infinite]
    unread = (np.isnan(values) | ~(readable | infinite)) & ~doubtful
    endless = np.isinf(values) & ~np.isin(values, numbers.sentinels(spec.missing))
    column.refuse({_EITHER_MARK: doubtful, _NO_NUMBER: unread, _INFINITE: endless})
    return TypedColumn(replace(spec, decimal=mark, unit=unit), values[column.places])


def _dates(column: Distinct, request: ColumnRequest) -> TypedColumn | None:
    spec = request.spec
    days = dates.readings(column.values)
    if not request.forced and max(column.share(~np.isnan(read)) for read in days.values()) < MOSTLY:
        return None
    shown = dates.DateEvidence.by(column, days)
    if request.whole and shown.orders:
        shown = request.whole.order
    orders = shown.possible_orders(spec.date_order, spec.date_mark)
    values = days[orders[0] if orders else "dmy"]
    doubtful = np.any([np.abs(values - days[other]) > 0 for other in orders], axis=0)
    if request.forced:
        values = np.where(np.isnan(values), dates.from_numbers(numbers.parse(column.values, ".")), values)
    column.refuse({_EITHER_ORDER: doubtful, _NO_DATE: np.isnan(values)})
    if len(orders) == 1:
        spec = replace(spec, date_order=orders[0], date_mark=shown.mark)
    return TypedColumn(replace(spec, kind="date"), values[column.places])


def store(values: Cells, spec: ColumnSpec, out: Array) -> None:
    """Copy a column of numbers into its place, with sentinels as NaN."""
    if isinstance(values, pa.ChunkedArray) and values.num_chunks > 1:
        np.concatenate([part.to_numpy(zero_copy_only=False) for part in values.chunks], out=out)
    else:
        out[:] = values if isinstance(values, np.ndarray) else values.to_numpy(zero_copy_only=False)
    if spec.missing and spec.kind == "number":
        out[np.isin(out, numbers.sentinels(spec.missing))] = np.nan
    if np.count_nonzero(infinite := np.isinf(out)):
        raise CellError({_INFINITE: infinite})
