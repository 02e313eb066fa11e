"""Time the table reader, from a path to typed columns, beside pandas on the same files.

python scripts/benchmarks/tables.py [csv] [parquet] [frame] [--rows N] [--repeats N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from fa_torch.data.tables import read_table


def ours(source):
    table = read_table(source)
    return table.columns(table.names).numbers


def race(title, source, truth, readers, repeats):
    """Print each reader's best time, and how many cells it got exactly right."""
    print(title)
    for name, reader in {"fa_torch": ours, **readers}.items():
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = reader(source)
            seconds.append(time.perf_counter() - start)
        exact = np.mean(np.asarray(result) == truth)
        del result
        print(f"  {name:<36}{min(seconds):8.3f} s   {exact:.2%} of cells exact", flush=True)


def frame_of(n_rows, n_columns):
    values = np.random.default_rng(0).normal(size=(n_columns, n_rows)).T
    return pd.DataFrame(values, columns=[f"x{at}" for at in range(n_columns)], copy=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["csv", "parquet", "frame"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the CSV file")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table"
        if "csv" in args.formats:
            frame = frame_of(args.rows, 50).round(6)
            csv.write_csv(pa.Table.from_pandas(frame), path, csv.WriteOptions(quoting_style="none"))
            readers = {
                "pandas.read_csv": pd.read_csv,
                "pandas.read_csv(engine='pyarrow')": lambda path: pd.read_csv(path, engine="pyarrow"),
            }
            title = f"CSV, {args.rows:,} x 50, {path.stat().st_size / 1e6:.0f} MB"
            race(title, path, frame.to_numpy(), readers, args.repeats)
        if "parquet" in args.formats:
            for shape in (200_000, 100), (500, 20_000), (2_000_000, 10):
                frame = frame_of(*shape)
                frame.to_parquet(path)
                title = "Parquet, {:,} x {:,}".format(*shape)
                race(title, path, frame.to_numpy(), {"pandas.read_parquet": pd.read_parquet}, args.repeats)
        if "frame" in args.formats:
            for shape in (1, 30), (200_000, 100), (500, 20_000):
                frame = frame_of(*shape)
                readers = {"DataFrame.to_numpy(copy=True)": lambda frame: frame.to_numpy(copy=True)}
                race("DataFrame, {:,} x {:,}".format(*shape), frame, frame.to_numpy(), readers, args.repeats)


if __name__ == "__main__":
    main()
