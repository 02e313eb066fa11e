"""Labelled rows: inputs, targets, and what the splits must respect."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.data.columns import Columns, ColumnSpec
from fa_torch.data.tables import Table
from fa_torch.data.tables.cells import as_text
from fa_torch.data.tables.faults import FaultyCells, describe, refusal
from fa_torch.data.tables.kinds import Kind
from fa_torch.errors import UserError, suggest

Label = str | int | float | bool


@dataclass(frozen=True)
class TensorSource:
    """Of inputs that came from a torch Dataset. Their `numbers` are flattened, and keep their dtype."""

    examples: Array  # (n, ...) made-up inputs, each of whose values is that of some item at that position.
    read_anew: Callable[[Sequence[int], int], Array] | None = None  # (rows, seed) -> (rows, D), if items are random.
    follows_seed: bool = True  # False if the Dataset draws from a generator of its own.


def n_outputs(classes: Sequence[str], targets: Sequence[ColumnSpec]) -> int:
    """Of a model. One logit stands for two classes."""
    return len(classes) if len(classes) > 2 else len(targets)


@dataclass(frozen=True)
class Dataset:
    inputs: Columns
    y: Array  # (N, K) float64. For classification, K is 1 and the values are places in `classes`.
    targets: tuple[ColumnSpec, ...]
    rows: Array  # Each row's number in its source.
    classes: tuple[str, ...] = ()  # Of two, the positive one is last.
    groups: Array | None = None
    times: Array | None = None
    notes: list[str] = field(default_factory=list)
    spellings: tuple[str, ...] = ()  # Each class as the table has it, such as TRUE or +1.
    labels: tuple[Label, ...] = ()  # Each class as Python would hold the table's cell.
    group_names: tuple[str, ...] = ()
    tensors: TensorSource | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_out(self) -> int:
        return n_outputs(self.classes, self.targets)

    @property
    def has_columns(self) -> bool:
        """Whether each input value means something alone, as a pixel or a token does not."""
        return self.tensors is None or (self.tensors.examples.ndim == 2 and self.tensors.examples.dtype.kind == "f")

    def take(self, rows: Array) -> "Dataset":
        groups, times = (None if values is None else values[rows] for values in (self.groups, self.times))
        inputs = self.inputs.take(rows)
        return replace(self, inputs=inputs, y=self.y[rows], rows=self.rows[rows], groups=groups, times=times)

    def fingerprint(self) -> str:
        """A hash of all that training reads."""
        inputs = self.inputs
        digest = xxhash.xxh3_128(
            repr((inputs.number_names, inputs.category_names, inputs.levels, self.classes)).encode()
        )
        numbers = inputs.numbers.T if self.tensors is None else inputs.numbers if self.tensors.follows_seed else None
        for values in (numbers, inputs.codes.T, self.y, self.groups, self.times):
            if values is not None and values.size:
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


def order_classes(
    levels: Sequence[str], codes: Array, numeric: bool, positive: str | None, key: str
) -> tuple[str, ...]:
    """The classes that occur, in their natural order, but with the positive one of two last."""
    counts = dict(zip(levels, np.bincount(codes, minlength=len(levels)).tolist(), strict=True))
    classes = sorted((level for level in levels if counts[level]), key=float if numeric else str)
    if len(classes) < 2:
        raise UserError(f"{key}: every row has the class {classes[0]!r}, so there is nothing to tell apart.")
    if len(classes) > limits.CLASSES or len(classes) > max(20, len(codes) / 2):
        raise UserError(
            f"{key} has {len(classes):,} different values in {len(codes):,} rows. Classes need two rows each on "
            f"average, and number at most {limits.CLASSES:,}. "
            "If it is a quantity, set task: regression."
        )
    if positive is not None and len(classes) > 2:
        raise UserError(f"data.positive: {positive!r} needs two classes, and there are {len(classes)}. Remove it.")
    if positive is not None and positive not in classes:
        spellings = [name for name in classes if name.lower() == positive.lower().removesuffix(".0")]
        if len(spellings) != 1:
            raise UserError(f"data.positive: {positive!r} is not a class. {suggest(positive, classes)}")
        positive = spellings[0]
    if len(classes) == 2 and (positive == classes[0] or (positive is None and counts[classes[0]] < counts[classes[1]])):
        classes.reverse()
    return tuple(classes)


def _class_places(found: Columns, classes: Sequence[str]) -> Array:
    """(N, 1): NaN where the class is missing, and -1 where it is none of these."""
    places = [classes.index(level) if level in classes else -1 for level in found.levels[0]]
    return np.array([*places, np.nan])[found.codes]


def _groups(table: Table, name: str) -> tuple[Array, tuple[str, ...]]:
    """Each row's group, and the groups' names."""
    table.require([name], "validation.group")
    found = table.columns([name], {name: "category"})
    values = found.numbers[:, 0] if found.number_names else np.where(found.codes[:, 0] < 0, np.nan, found.codes[:, 0])
    # A row without a group is a group of its own.
    groups = np.where(np.isnan(values), np.nanmin(values, initial=0) - 1 - np.arange(len(values)), values)
    return groups, found.levels[0] if found.levels else ()


def _without_unlabelled(data: Dataset, source: str) -> Dataset:
    present = ~np.isnan(data.y).any(axis=1)
    if not present.any():
        raise UserError(f"{source}: no row has a value for {', '.join(spec.name for spec in data.targets)}.")
    if present.all():
        return data
    data.notes.append(f"Left out {(~present).sum():,} rows of {source} that have no target.")
    return data.take(np.flatnonzero(present))


def from_table(
    table: Table, targets: Sequence[str], classify: bool, *, positive: str | None = None, group: str | None = None
) -> Dataset:
    """Every column but the targets, the group and those dropped is an input."""
    key = f"{table.section}.target"
    table.require(targets, key)
    names = table.inputs([*targets, *([group] if group else [])])
    kinds: dict[str, Kind] = dict.fromkeys(targets if classify else (), "category")
    try:
        found, inputs = table.columns(targets, kinds), table.columns(names)
    except FaultyCells:
        table.columns([*targets, *names], kinds)  # Raises with the faults of both.
        raise
    if classify and not found.category_names:
        raise UserError(f"{table.section}.types makes the target {targets[0]} a number, but classes are categories.")
    if not classify and (words := [spec for spec in found.specs if spec.kind != "number"]):
        raise UserError(f"{key}: {words[0].name} does not hold numbers. For labels, set task: classification.")
    classes: tuple[str, ...] = ()
    y = np.ascontiguousarray(found.numbers)
    if classify:
        if (labelled := found.codes[found.codes >= 0]).size:
            classes = order_classes(found.levels[0], labelled, found.specs[0].numeric, positive, f"{key}: {targets[0]}")
        y = _class_places(found, classes)
    groups, group_names = _groups(table, group) if group else (None, ())
    if not names:
        raise UserError(f"{table.source} has no input columns besides the target and those dropped.")
    notes = [*table.notes, *([f"Dropped: {', '.join(table.options.drop)}."] if table.options.drop else [])]
    data = Dataset(inputs, y, found.specs, table.rows, classes, groups, notes=notes, group_names=group_names)
    return _without_unlabelled(_with_labels(data, table) if classes else data, table.source)


def _with_labels(data: Dataset, table: Table) -> Dataset:
    spec, classes = data.targets[0], data.classes
    cells, flags = table.cells[table.names.index(spec.name)], set(map(str.lower, classes)) <= {"true", "false"}
    if not (flags or spec.numeric):
        return data
    firsts = (int((data.y[:, 0] == place).argmax()) for place in range(len(classes)))
    spellings = tuple(str(as_text(cells[row : row + 1])[0].as_py()).strip() for row in firsts)
    labels: tuple[Label, ...] = spellings
    stored_as_text = not isinstance(cells, np.ndarray) and table.separator is None and isinstance(cells[0].as_py(), str)
    if not stored_as_text and not any(re.match(r"0\d", name) for name in classes):
        whole = all(re.fullmatch(r"-?\d+", name) for name in classes)
        typed = tuple(name.lower() == "true" if flags else int(name) if whole else float(name) for name in classes)
        kept = len(set(typed)) == len(typed) and (flags or tuple(map(str, typed)) == classes)
        labels = typed if kept or not spec.verbatim else labels  # A declared 3.10 is not 3.1.
    return replace(data, spellings=spellings, labels=labels)


def like(data: Dataset, table: Table) -> Dataset:
    """Further labelled rows, read as the data set's own were."""
    table.require([spec.name for spec in data.targets], "validation.test")
    try:
        found, inputs = table.read_as(data.targets), table.read_as(data.inputs.specs)
    except FaultyCells:
        table.read_as([*data.targets, *data.inputs.specs])  # Raises with the faults of both.
        raise
    y = _class_places(found, data.classes) if data.classes else np.ascontiguousarray(found.numbers)
    if data.classes and (unknown := y[:, 0] == -1).any():
        name, places = data.targets[0].name, np.flatnonzero(unknown)
        cells = table.cells[table.names.index(name)]
        raise refusal(table.source, [describe(name, cells, table.rows, places, "is not a class in the training data")])
    more = Dataset(inputs, y, data.targets, table.rows, data.classes)
    return _without_unlabelled(more, table.source)


def number_columns(values: Array, names: Sequence[str]) -> Columns:
    """(N, D) float64 values as training columns."""
    specs = tuple(ColumnSpec(name, "number") for name in names)
    return Columns(specs, values, np.empty((len(values), 0), np.int32), ()).measured()[0]


def from_arrays(x: Array, y: Array, names: Sequence[str], target: str, classes: tuple[str, ...] = ()) -> Dataset:
    y = np.asarray(y, dtype=np.float64).reshape(len(x), -1)
    targets = number_columns(y, [target] if y.shape[1] == 1 else [f"{target}{i}" for i in range(y.shape[1])])
    specs = (ColumnSpec(target, "category"),) if classes else targets.specs
    return Dataset(number_columns(x, names), targets.numbers, specs, np.arange(1, len(x) + 1), classes)
