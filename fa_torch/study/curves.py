"""Regroup the stacks' curves by setting."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.storage.files import replacing
from fa_torch.study.member import Member
from fa_torch.study.results import Curve, StackResult
from fa_torch.study.task import Task

Curves = dict[str, Curve]


def split(members: Sequence[Member], indices: Sequence[int], curves: Curves) -> dict[int, Curves]:
    """One stack's curves, for each setting in it."""
    rows = defaultdict(list)
    for row, index in enumerate(indices):
        rows[members[index].setting].append(row)
    return {
        setting: {tag: Curve(curve.steps, curve.values[own]) for tag, curve in curves.items()}
        for setting, own in rows.items()
    }


def join(pieces: Sequence[Curves]) -> Curves:
    """Parts of one setting, as far as all of them have come."""
    joined = {}
    for tag, first in pieces[0].items():
        parts = [piece[tag] for piece in pieces if tag in piece]
        length = min(len(part.steps) for part in parts)
        joined[tag] = Curve(first.steps[:length], np.concatenate([part.values[:, :length] for part in parts]))
    return joined


def by_setting(task: Task[Any], finished: Iterable[StackResult]) -> Mapping[int, Curves]:
    pieces = defaultdict(list)
    for stack in finished:
        for setting, curves in split(task.members, stack.members, stack.curves).items():
            pieces[setting].append(curves)
    return {setting: join(parts) for setting, parts in pieces.items()}


def write_parquet(task: Task[Any], finished: Iterable[StackResult], path: Path) -> None:
    """Every member's curves, as rows of setting (its row in results.csv), seed, tag, step and value."""
    import pyarrow as pa
    from pyarrow import parquet

    names = {"setting": pa.int32(), "seed": pa.int64(), "tag": pa.dictionary(pa.int32(), pa.string())}
    schema = pa.schema(names | {"step": pa.int64(), "value": pa.float64()})
    with replacing(path) as draft, parquet.ParquetWriter(draft, schema, use_dictionary=[*names, "step"]) as writer:
        for stack in finished:
            owners = np.array([task.members[index][:2] for index in stack.members])
            for tag, (steps, values) in stack.curves.items():
                tags = pa.DictionaryArray.from_arrays(np.zeros(values.size, np.int32), [tag])
                columns = [*np.repeat(owners, len(steps), axis=0).T, tags, np.tile(steps, len(values)), values.ravel()]
                writer.write_table(pa.table(columns, schema=schema))


def read_parquet(path: Path) -> dict[tuple[int, int, str], Array]:
    """The values that `write_parquet` wrote, by setting, seed and tag."""
    import pandas as pd

    table = pd.read_parquet(path)
    values = table["value"].to_numpy()
    groups: dict[Any, Array] = table.groupby(["setting", "seed", "tag"], observed=True).indices
    return {key: values[rows] for key, rows in groups.items()}
