"""The one table reader: CSV, TSV, space-separated text, Parquet, workbooks and DataFrames."""

from fa_torch.data.tables.reading import read_for_prediction, read_table
from fa_torch.data.tables.table import Table
from fa_torch.data.tables.writing import write_csv

__all__ = ["Table", "read_for_prediction", "read_table", "write_csv"]
