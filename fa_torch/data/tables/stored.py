"""Sources whose cells have types of their own: DataFrames, Parquet files and workbooks."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fa_torch.data.tables.body import assemble
from fa_torch.data.tables.cells import Cells, cell_text, from_objects
from fa_torch.data.tables.layout import HEAD_ROWS, ReadOptions, Record, clean_name, find_layout
from fa_torch.data.tables.table import Table


def _names(labels: list[str], reading: ReadOptions) -> list[str]:
    names = [clean_name(label) or f"column_{at + 1}" for at, label in enumerate(labels)]
    if reading.wanted is None and (given := reading.options.columns):
        if len(given) != len(names):
            raise reading.error(f"it has {len(names)} columns, but {reading.section}.columns has {len(given)}.")
        names = list(given)
    elif reading.wanted is not None and not reading.named(names):
        names = next((given for given in reading.headerless() if len(given) == len(names)), names)
    return names


def _table(names: list[str], cells: list[Cells], n_rows: int, reading: ReadOptions, index: list[str]) -> Table:
    saved = frozenset([*map(clean_name, index), "Unnamed: 0"])
    rows = np.arange(1, n_rows + 1)
    return Table(reading.source, names, cells, rows, reading.options, reading.section, index=saved)


def from_series(series: Any, keep_text: bool = False) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        values = series.to_numpy()
        return values if dtype.itemsize in (4, 8) and dtype.isnative else values.astype(np.float64)
    if dtype != np.dtype(object):
        try:
            cells = pa.array(series, from_pandas=True)
            if not isinstance(getattr(cells.type, "value_type", cells.type), pa.BaseExtensionType):
                return cells
        except (pa.ArrowException, TypeError):  # Sparse columns, or categories of several types.
            pass
    objects = series.to_numpy(dtype=object, copy=True)
    objects[np.asarray(series.isna())] = None
    column = from_objects(objects.tolist(), keep_text=keep_text or dtype.name == "category")
    return column.dictionary_encode() if dtype.name == "category" else column


def read_frame(frame: Any, reading: ReadOptions) -> Table:
    reading.check_width(frame.shape[1])
    labels = [" ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in frame.columns]
    names, dtypes = _names(labels, reading), set(frame.dtypes)
    if dtypes in ({np.dtype(np.float64)}, {np.dtype(np.float32)}):
        cells = list(frame.to_numpy().T)  # Views, made far faster than a Series for each column.
    else:
        text = reading.text_places(names)
        cells = [from_series(series, at in text) for at, (_, series) in enumerate(frame.items())]
    return _table(names, cells, len(frame), reading, [])


def read_parquet(path: Path, reading: ReadOptions) -> Table:
    from pyarrow import parquet

    try:
        with pa.memory_map(str(path)) as handle:
            file = parquet.ParquetFile(handle, pre_buffer=False)
            reading.check_width(file.metadata.num_columns)
            table = file.read(use_threads=file.metadata.num_rows > 5000)  # Short columns are not worth it.
    except (pa.ArrowException, OSError) as error:
        raise reading.error(f"this Parquet file cannot be read ({error}).") from None
    # The rest of pandas' record describes every column, and takes long to decode.
    saved = re.search(rb'"index_columns": *\[("[^]]*")\]', (table.schema.metadata or {}).get(b"pandas", b""))
    index = json.loads(b"[%b]" % saved[1]) if saved else []
    if unnamed := [name for name in index if name.startswith("__index_level_") and name in table.column_names]:
        table = table.drop_columns(unnamed)
    return _table(_names(table.column_names, reading), table.columns, table.num_rows, reading, index)


def _head(grid: list[list[Any]], reading: ReadOptions) -> list[Record]:
    rows = grid[: HEAD_ROWS + (reading.options.header_row or 0)]
    return [(at + 1, [cell_text(cell) for cell in cells]) for at, cells in enumerate(rows)]


def _choose_sheet(grids: dict[str, list[list[Any]]], reading: ReadOptions) -> str:
    """The one sheet that holds a table. A sheet of notes has a single column or a few rows."""
    given, key = reading.options.sheet, f"{reading.section}.sheet"
    if given is not None and reading.wanted is None:
        if given not in grids:
            raise reading.error(f"{key} is {given}, but its sheets are {', '.join(grids)}.")
        return given
    heads = {name: _head(grid, reading) for name, grid in grids.items()}
    if reading.wanted:
        score = {name: max((reading.named(row) for _, row in head), default=0) for name, head in heads.items()}
        if not any(score.values()):
            score = {name: bool(head) for name, head in heads.items()}
    else:
        score = {
            name: min(10, sum(sum(map(bool, row)) > 1 for _, row in head)) + bool(head) for name, head in heads.items()
        }
    best = [name for name in grids if score[name] == max(score.values())]
    if len(best) > 1 and any(score.values()) and given not in best:
        fix = f"Choose one with {key}" if reading.wanted is None else "Save the right one in a file of its own"
        raise reading.error(f"several sheets hold tables: {', '.join(best)}. {fix}.")
    return given if given in best else best[0]


def read_workbook(path: Path, reading: ReadOptions) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as handle, CalamineWorkbook.from_filelike(handle) as book:
            grids = {
                sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == reading.options.sheet)
            }
    except CalamineError as error:
        raise reading.error(f"this is no workbook that can be read ({error}). Save it as xlsx or CSV.") from None
    if not grids:
        raise reading.error("the workbook has no visible sheet.")
    grid = grids[_choose_sheet(grids, reading)]
    layout = find_layout(_head(grid, reading), reading)
    skipped = set(reading.skipped)
    rows = [row for row in range(layout.first_row, len(grid) + 1) if row not in skipped]
    text = reading.text_places(layout.names)
    columns = [from_objects([grid[row - 1][at] for row in rows], keep_text=at in text) for at in range(len(grid[0]))]
    return assemble(layout, columns, np.array(rows, dtype=np.int64), reading)
