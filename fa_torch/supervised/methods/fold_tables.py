"""Each fold's rows as the tables that gradient descent reads, scaled on that fold's training rows alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.data.columns import Columns
from fa_torch.data.dataset import Dataset
from fa_torch.data.encoding import batches, standardiser
from fa_torch.jit.threads import parallel_map
from fa_torch.supervised.methods.user_training import with_scaling
from fa_torch.supervised.prepared import Features, FitSpec


class FoldRows(NamedTuple):
    """In the order in which a fold's table holds them."""

    train: Array
    held_out: Array  # For early stopping.
    valid: Array


@dataclass(frozen=True)
class FoldTable:
    """x = (features - centre) gain, and y = (target - y_centre) / y_scale."""

    features: Features
    rows: FoldRows
    centre: Array
    gain: Array
    y_centre: Array
    y_scale: Array

    def inputs(self, columns: Columns, rows: Array) -> Array:
        values = self.features.of(columns, rows)
        return values if self.features.terms is None else (values - self.centre) * self.gain


def _term_scaling(spec: FitSpec, features: Features, train: Array) -> tuple[Array, Array]:
    centre, gain = np.zeros(features.width), np.ones(features.width)
    if features.terms is not None and spec.config.data.scales_inputs:
        step = max(8, 2**24 // len(train))  # A block of terms at a time, never the whole matrix.
        for start in range(0, features.width, step):
            block = Features(features.encoder, features.terms[start : start + step])
            values = np.concatenate(
                [block.of(spec.data.inputs, rows) for rows in batches(train, features.encoder.width)]
            )
            centre[start : start + step], gain[start : start + step] = standardiser(values, spec.config.model.intercept)
        centre[features.one_hot], gain[features.one_hot] = 0, 1
    return centre, gain


def _target_scaling(spec: FitSpec, train: Array) -> tuple[Array, Array]:
    config, data = spec.config, spec.data
    # Plain SGD on a linear model is the same in any units of the target, so it is left as the textbook has it.
    if data.classes or not config.data.standardize or (config.model.is_linear and config.fit.method == "sgd"):
        return np.zeros(data.n_out), np.ones(data.n_out)
    centre, gain = standardiser(data.y[train], config.model.intercept)
    scale = np.divide(1, gain, out=np.ones_like(gain), where=gain > 0)
    # One scale for all targets keeps a linear model's objective the exact solvers' own.
    return centre, np.full_like(scale, scale.max()) if config.model.is_linear else scale


def fold_table(spec: FitSpec) -> FoldTable:
    prepared, fit = spec.prepared, spec.config.fit
    train = prepared.splits.train(spec.fold)
    fitted, held_out = train, train[:0]
    if fit.patience is not None:
        fitted, held_out = prepared.strata.divide(
            train, fit.patience_fraction, prepared.seed, "patience", "fit.patience_fraction"
        )
    features = prepared.features(spec.config, spec.fold)
    rows = FoldRows(fitted, held_out, prepared.splits.valid(spec.fold))
    return FoldTable(features, rows, *_term_scaling(spec, features, train), *_target_scaling(spec, train))


def stack_tables(spec: FitSpec, tables: Sequence[FoldTable], real: type, width: int) -> tuple[Array, Array]:
    """Inputs (G, N, ...) and targets (G, N, K). A fold with fewer than `width` features is padded with zeros."""
    data, example = spec.data, spec.features.encoder.examples[0]
    shape = len(tables), max(sum(map(len, table.rows)) for table in tables)
    row_shape = example.shape if example.ndim > 1 else (width,)
    x: Array = np.zeros((*shape, *row_shape), real if example.dtype.kind == "f" else example.dtype)
    in_data_units = bool(spec.config.fit.loss.factory) and not data.classes
    y: Array = np.zeros((*shape, data.y.shape[1] * (3 if in_data_units else 1)), real)
    orders = [np.concatenate(table.rows) for table in tables]

    @np.errstate(over="ignore")
    def fill(piece: tuple[int, Array]) -> None:
        index, span = piece
        table, rows = tables[index], orders[index][span]
        values = table.inputs(data.inputs, rows)
        x[index, span[0] : span[-1] + 1, : values.shape[1]] = values
        if in_data_units:
            y[index, span] = with_scaling(data.y[rows], table.y_scale, table.y_centre)
        else:
            y[index, span] = data.y[rows] if data.classes else (data.y[rows] - table.y_centre) / table.y_scale

    pieces = [(i, span) for i, order in enumerate(orders) for span in batches(np.arange(len(order)), width)]
    parallel_map(fill, pieces, x.size * 3e-9)
    return x, y


def read_anew(data: Dataset, tables: Sequence[FoldTable], x: Tensor) -> Callable[[int, Tensor], Tensor] | None:
    """For a Dataset with random augmentation, what reads a training batch in place of these rows of x."""
    if data.tensors is None or (read := data.tensors.read_anew) is None:
        return None

    def read_inputs(source: int, rows: Tensor) -> Tensor:
        seed = int(torch.randint(2**31, (), device=x.device))  # The engine seeds this draw by the member and step.
        numbers = read(tables[source].rows.train[rows.cpu().numpy()].tolist(), seed)
        fresh = replace(data.inputs, numbers=numbers)
        return torch.from_numpy(tables[source].inputs(fresh, np.arange(len(numbers)))).to(x)

    return read_inputs
