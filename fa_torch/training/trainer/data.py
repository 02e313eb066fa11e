"""What is passed to a Trainer, as checked batches: arrays and tensors, a Dataset, or any iterable of batches."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, TensorDataset

from fa_torch.errors import UserError
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import evaluating, seeded
from fa_torch.models.networks import Polynomial
from fa_torch.models.probing import count_outputs, require_logits
from fa_torch.training.inputs import Batch, Inputs, call, has_rows_on_axis_0, map_tensors, tensors_in, to_device
from fa_torch.training.trainer.loader import Loader

_ARRAYS = (Tensor, np.ndarray)
_NO_TENSOR = torch.empty(0)


def is_loader(values: Any) -> bool:
    """As opposed to the rows themselves."""
    is_rows = isinstance(values, tuple | Mapping) or hasattr(values, "__array__")
    if isinstance(values, list):  # Of batches, or of rows.
        is_rows = not (values and isinstance(values[0], tuple | list) and any(True for _ in tensors_in(values[0])))
    return not is_rows and isinstance(values, Dataset | Iterable)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module_tensors(model)))


def _are_several(values: Any) -> bool:
    if isinstance(values, _ARRAYS):
        return False
    parts = list(values.values()) if isinstance(values, Mapping) else values
    return (
        isinstance(values, Mapping | tuple)
        and len(parts) > 0
        and all(hasattr(part, "ndim") and part.ndim for part in parts)
    )


def _as_tensor(values: Any, name: str, real: torch.dtype) -> Tensor:
    """A tensor stays as it is. Of other arrays, whole numbers and flags keep their dtype."""
    if isinstance(values, Tensor):
        tensor = values.detach()
    else:
        try:
            array = np.asarray(values)
            array = array if array.dtype.kind in "biufc" else array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} should be an array of numbers: {error}") from None
        tensor = torch.from_numpy(array if array.flags.c_contiguous and array.flags.writeable else array.copy())
        tensor = tensor.to(real) if array.dtype.kind == "f" and tensor.dtype != real else tensor
    if tensor.ndim == 0 or tensor.shape[0] == 0:
        raise UserError(f"{name} has no rows. One row is written x[i : i + 1], y[i : i + 1].")
    return tensor


def _as_tensors(values: Any, name: str, real: torch.dtype) -> Inputs:
    if not _are_several(values):
        return _as_tensor(values, name, real)
    if isinstance(values, Mapping):
        return {key: _as_tensor(part, f"{name}[{key!r}]", real) for key, part in values.items()}
    return tuple(_as_tensor(part, f"{name}[{place}]", real) for place, part in enumerate(values))


def _require_finite(values: Tensor, name: str) -> None:
    in_numpy = values.device.type == "cpu" and values.dtype != torch.bfloat16  # NumPy is faster for a few rows.
    if not (np.isfinite(values.numpy()) if in_numpy else values.isfinite()).all():
        row, dtype = int(values.isfinite().reshape(len(values), -1).all(dim=1).int().argmin()), str(values.dtype)[6:]
        raise UserError(f"{name}[{row}] is not finite in {dtype}. Fill it in, or leave the row out.")


def _row_weights(values: Any, n_rows: int, real: torch.dtype) -> Tensor:
    weights = _as_tensor(values, "weights", torch.float64).double().flatten()
    if len(weights) != n_rows:
        raise UserError(f"There are {n_rows} rows and {len(weights)} weights.")
    if not weights.isfinite().all() or weights.min() < 0 or not weights.any():
        raise UserError("weights should be finite, none below 0 and some above.")
    return (weights / weights.mean()).to(real.to_real())


def _count_rows(inputs: Inputs, targets: Inputs) -> int:
    """Of a batch. Where no tensor has its rows along axis 0, this affects only how batches' losses are averaged."""
    for values in (targets, inputs):
        if isinstance(values, Tensor) and values.ndim:
            return max(1, values.shape[0])
    return next((len(values) for values in tensors_in((targets, inputs)) if values.ndim and len(values)), 1)


def split_batch(item: Any) -> tuple[Inputs, Inputs]:
    """Its last element is the target, and the others are inputs."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UserError(f"Each batch should be (inputs, target), not a {type(item).__name__} alone.")
    return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]


class DataReader:
    def __init__(self, model: nn.Module, trained: nn.Module, loss: str | None, is_network: bool) -> None:
        """trained: the part of the model that the batches are for. loss: its name, or None for a user's own."""
        self._model, self._loss, self._is_network = model, loss, is_network
        self._polynomial = model if isinstance(model, Polynomial) and trained is not model else None
        self._takes: dict[torch.dtype, bool] = {}
        self._n_outputs: dict[tuple[int, ...], int] = {}

    def _try_model(self, inputs: Inputs) -> Any:
        """It uses up no random numbers, except for a lazy layer's first weights."""
        device = next(self._model.parameters()).device
        with nullcontext() if is_lazy(self._model) else seeded(0, device):
            return call(self._model, to_device(inputs, device))

    @torch.no_grad()
    def initialise_model(self, inputs: Inputs) -> None:
        """Lazy layers take their shapes."""
        with evaluating(self._model):
            self._try_model(inputs)

    def _in_usable_dtype(self, x: Inputs, real: torch.dtype) -> Inputs:
        """One tensor is converted only if the model cannot take it as it is."""
        if not isinstance(x, Tensor) or x.dtype == real:
            return x
        if x.dtype not in self._takes:
            self._takes[x.dtype] = not self._is_network and (self._works_on(x) or not self._works_on(x.to(real)))
        return x if self._takes[x.dtype] else x.to(real)

    def _works_on(self, x: Tensor) -> bool:
        try:
            with torch.no_grad(), evaluating(self._model):
                self._try_model(x[:2, None] if self._loss and x.ndim == 1 and x.is_floating_point() else x[:2])
        except (RuntimeError, IndexError, ValueError):
            return False
        return True

    def inputs(self, x: Any, real: torch.dtype) -> Inputs:
        """x as the model takes it."""
        x = _as_tensors(x, "x", real)
        if isinstance(x, Tensor) and x.ndim == 1 and (self._loss or self._is_network):
            is_index = not (x.is_floating_point() or self._is_network) and self._works_on(x)
            x = x if is_index else x[:, None]
        return self._in_usable_dtype(x, real)

    def _count_outputs(self, inputs: Inputs, n_rows: int) -> int:
        first = next(tensors_in(inputs), _NO_TENSOR)
        if (shape := tuple(first.shape[1:])) not in self._n_outputs:
            if self._is_network and (first is not inputs or first.ndim != 2):
                raise UserError(f"x should have shape (rows, inputs), not {tuple(first.shape)}.")
            if isinstance(inputs, Tensor) or has_rows_on_axis_0(inputs, n_rows):
                inputs, n_rows = map_tensors(lambda values: values[:2], inputs), min(2, len(first))
            like_model = inputs.to(next(self._model.parameters()).dtype) if self._is_network else inputs
            count = count_outputs(
                self._model, torch.empty(n_rows, *shape, device="meta"), lambda: self._try_model(like_model)
            )
            if self._loss == "cross_entropy" and not self._is_network:
                require_logits(self._model, lambda: self._try_model(inputs))
            self._n_outputs[shape] = count
        return self._n_outputs[shape]

    def _batch(self, inputs: Inputs, targets: Inputs, real: torch.dtype, weights: Tensor | None) -> Batch:
        if self._loss is not None:
            if not isinstance(targets, Tensor):
                raise UserError(f"With loss {self._loss!r}, the target should be one tensor.")
            if real.is_complex:
                raise UserError(f"loss: {self._loss!r} is for real numbers. Give a complex model a loss of your own.")
            n_rows = targets.shape[0]
            n_out, targets = self._count_outputs(inputs, n_rows), targets.reshape(n_rows, -1)
            if targets.dtype != real or real.itemsize < 4:
                targets = targets.to(torch.promote_types(real, torch.float32))
            if self._loss == "cross_entropy":
                top = max(n_out - 1, 1)
                if targets.shape[1] != 1 or not torch.equal(targets, targets.round().clamp(0, top)):
                    raise UserError(
                        f"With {n_out} outputs, y should be one column of the whole numbers 0 to {top}. "
                        "For other targets, such as sequences, pass a loss of your own."
                    )
            elif targets.shape[1] != n_out:
                raise UserError(f"The model has {n_out} outputs, and y has {targets.shape[1]} columns.")
        if self._polynomial is not None:
            inputs = self._polynomial.features(inputs.to(self._polynomial.table.device))
            _require_finite(inputs, "The terms of x")
        return Batch(inputs, targets, _count_rows(inputs, targets), weights)

    def rows(self, x: Any, y: Any, weights: Any, real: torch.dtype) -> Batch:
        """All of the rows as one batch."""
        if y is None:
            raise UserError("y is missing. Pass x and y, or else a Dataset or a DataLoader alone.")
        inputs, targets = self.inputs(x, real), _as_tensors(y, "y", real.to_real())
        n_rows = next(tensors_in(targets)).shape[0]
        for name, group in (("x", inputs), ("y", targets)):
            for values in tensors_in(group):
                if values.shape[0] != n_rows:
                    raise UserError(f"{name} has {len(values)} rows and y has {n_rows}.")
                if self._loss is not None:  # A user's loss may mask what is missing.
                    _require_finite(values, name)
        return self._batch(inputs, targets, real, None if weights is None else _row_weights(weights, n_rows, real))

    def read(self, x: Any, y: Any, weights: Any, real: torch.dtype, **batching: Any) -> Batch | Loader:
        """batching: the DataLoader's keywords, for a Dataset."""
        if y is None and type(x) is TensorDataset:
            x, y = split_batch(x.tensors)
        if (y is not None and not isinstance(x, Dataset | DataLoader)) or not is_loader(x):
            return self.rows(x, y, weights, real)
        if y is not None:
            raise UserError("A Dataset or a DataLoader holds its own targets. Pass no y, and name valid= by keyword.")
        is_indexed = isinstance(x, Dataset) and not isinstance(x, IterableDataset)
        if weights is not None:
            if not is_indexed:
                raise UserError(
                    "weights need tensors or a Dataset. In a DataLoader, put them in the target of your loss."
                )
            x = StackDataset(x, TensorDataset(_row_weights(weights, len(x), real)))
        if is_dataset := isinstance(x, Dataset):
            if batching["batch_size"] == "full" and not is_indexed:
                raise UserError("batch_size: full needs a Dataset with a length.")
            size = len(x) if batching["batch_size"] == "full" else batching["batch_size"]  # type: ignore[arg-type]
            x = DataLoader(x, size, shuffle=batching["shuffle"] and is_indexed)

        needs_no_checks = weights is None and self._loss is None and self._polynomial is None

        def as_batch(item: Any) -> Batch:
            if needs_no_checks and type(item) is list and len(item) == 2:  # Fast path for the usual batch.
                inputs, targets = item
                if type(inputs) is type(targets) is Tensor and inputs.dtype == real and targets.shape[:1] > (0,):
                    return Batch(inputs, targets, targets.shape[0])
            item, [own_weights] = (item, [None]) if weights is None else item
            inputs, targets = split_batch(item)
            if isinstance(inputs, np.ndarray) and isinstance(targets, np.ndarray):
                inputs, targets = _as_tensor(inputs, "x", real), _as_tensor(targets, "y", real.to_real())
            return self._batch(self._in_usable_dtype(inputs, real), targets, real, own_weights)

        return Loader(x, as_batch, is_ours=is_dataset and is_indexed)
