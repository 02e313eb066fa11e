"""Open a table, whatever holds it."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fa_torch.config.table import TableConfig
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables.delimited import read_delimited
from fa_torch.data.tables.layout import ReadOptions
from fa_torch.data.tables.stored import read_frame, read_parquet, read_workbook
from fa_torch.data.tables.table import Table
from fa_torch.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MAPPED_BYTES = 2**24  # A larger file is parsed where it lies, without a copy.
_PACKED = (b"\x1f\x8b", b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")


def read_table(
    source: "str | Path | pd.DataFrame", options: TableConfig | None = None, *, section: str = "data"
) -> Table:
    """Find the table in a file or DataFrame. `section` is where messages say that the options are set."""
    return _open(source, options or TableConfig(), section, None)


def read_for_prediction(
    source: "str | Path | pd.DataFrame",
    specs: Sequence[ColumnSpec],
    options: TableConfig | None = None,
    *,
    section: str = "data",
) -> Table:
    """Open a new table for a model that was trained on these columns with these options."""
    table = _open(source, options or TableConfig(), section, tuple(specs))
    table.match([spec.name for spec in specs])
    return table


def _open(source: object, options: TableConfig, section: str, specs: tuple[ColumnSpec, ...] | None) -> Table:
    if isinstance(source, str | os.PathLike):
        reading = ReadOptions(str(source), options, section, specs)
        table = _open_file(Path(source).expanduser(), reading)
        if not len(table):
            raise reading.error("it has column names but no rows of data.")
        return table
    import pandas as pd

    if not isinstance(source, pd.DataFrame):
        raise UserError(f"A table is a path or a pandas DataFrame, not a {type(source).__name__}.")
    return read_frame(source, ReadOptions("the DataFrame", options, section, specs))


def _open_file(path: Path, reading: ReadOptions) -> Table:
    """A file's first bytes tell its format more surely than its name."""
    try:
        with path.open("rb", buffering=0) as handle:
            data = handle.read(4)
            if data == b"PAR1":
                return read_parquet(path, reading)
            if data in _WORKBOOKS:
                return read_workbook(path, reading)
            if data.startswith(_PACKED):
                raise reading.error("the file is compressed. Unpack it first.")
            large = os.fstat(handle.fileno()).st_size > _MAPPED_BYTES
            text = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) if large else data + handle.read()
    except OSError as error:
        hint = " Download it first: addresses are not fetched." if "://" in reading.source else ""
        raise reading.error(f"cannot be read: {error.strerror or error}.{hint}") from None
    return read_delimited(text, reading)
