"""CSV output that a spreadsheet opens safely."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.data.tables.cells import Arrow, Cells, as_text, from_objects, is_number
from fa_torch.data.tables.stored import from_series
from fa_torch.data.tables.table import Table
from fa_torch.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

Chunk = tuple[Table | None, Mapping[str, Any]]  # A table's rows, and further columns by name.
_THREADED_ROWS = 20_000
_HARMLESS = r"^\s*(-+|[-+]\p{Sc}?[.,]?\d[\d.,' \x{a0}\x{202f}]*([eE][-+]?\d+)? ?[%\p{Sc}]?|-inf)\s*$"


def write_csv(out: str | Path | BinaryIO, chunks: "Iterable[Chunk] | pd.DataFrame") -> int:
    """Write UTF-8 CSV a chunk at a time, and return the number of rows.

    A chunk is a table, whose cells are written as typed, and further columns of numbers or text. A file
    appears whole or not at all, and never in place of the table's own source.
    """
    if hasattr(chunks, "iloc"):
        frame: Any = chunks
        chunks = [(None, {str(name): from_series(series) for name, series in frame.items()})]
    if not isinstance(out, str | os.PathLike):
        return _write(out, chunks, None)
    path = Path(out).expanduser()
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            with path.open("wb") as handle:
                return _write(handle, chunks, None)
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}.part")
        try:
            with draft.open("xb") as handle:
                n_rows = _write(handle, chunks, path)
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror or error}.") from None
    return n_rows


def _write(handle: BinaryIO, chunks: Iterable[Chunk], path: Path | None) -> int:
    n_rows = 0
    for at, (table, extra) in enumerate(chunks):
        if at == 0:
            source = Path(table.source).expanduser() if table is not None else None
            if path and source and path.exists() and source.exists() and path.samefile(source):
                raise UserError(f"{path} is the table being read. Choose another file for the output.")
            own = [] if table is None else ["" if name in table.unnamed else name for name in table.names]
            names = _header(own, list(extra))
            _write_rows(handle, [pa.array([name]) for name in names])
        columns = [*([] if table is None else table.cells), *map(_as_cells, extra.values())]
        n_rows += _write_rows(handle, columns)
    return n_rows


def _header(own: list[str], extra: list[str]) -> list[str]:
    """The further columns keep their names, and a column of the table with such a name is renamed."""
    taken = {*own, *extra}
    names = []
    for name in own:
        if name in extra:
            while name in taken:
                name += "_input"
        names.append(name)
    return names + extra


def _as_cells(values: Any) -> Cells:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        return values
    return from_objects(values.tolist() if hasattr(values, "tolist") else list(values), keep_text=True)


def _field(cells: Cells) -> Arrow:
    text = as_text(cells).fill_null("")
    if is_number(cells):
        return text
    if pc.any(odd := pc.match_substring_regex(text, r"^\s*[-=+@＝＋－＠]|^[\t\r]")).as_py():
        formula = pc.and_not(odd, pc.match_substring_regex(text, _HARMLESS))
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    # Some spreadsheets split at semicolons and tabs too, where a formula could then start.
    if pc.any(special := pc.match_substring_regex(text, '[",;\t\r\n]')).as_py():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(special, quoted, text)
    return text


def _write_rows(handle: BinaryIO, columns: list[Cells]) -> int:
    if not columns:
        return 0
    if len(columns[0]) > _THREADED_ROWS:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parts = [
                [column[at : at + _THREADED_ROWS] for column in columns]
                for at in range(0, len(columns[0]), _THREADED_ROWS)
            ]
            handle.writelines(pool.map(_lines, parts))
    elif len(columns[0]):
        handle.write(_lines(columns))
    return len(columns[0])


def _lines(columns: list[Cells]) -> bytes:
    lines = pc.binary_join_element_wise(*map(_field, columns), ",")
    lines = pc.if_else(pc.equal(lines, ""), '""', lines)  # Readers skip an empty line.
    lines = lines.combine_chunks() if isinstance(lines, pa.ChunkedArray) else lines
    return bytes(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()) + b"\n"
