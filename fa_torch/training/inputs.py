"""A model's inputs are one tensor, or a tuple or dict of them, each with its rows along axis 0."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

Inputs: TypeAlias = Any  # A DataLoader may put anything else beside its tensors, which is passed on as it is.


def map_tensors(function: Callable[[Tensor], Any], values: Inputs) -> Inputs:
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, Mapping):
        return {name: map_tensors(function, value) for name, value in values.items()}
    if isinstance(values, tuple | list) and not isinstance(values, nn.utils.rnn.PackedSequence):
        mapped = [map_tensors(function, value) for value in values]
        return type(values)(*mapped) if hasattr(values, "_fields") else type(values)(mapped)
    return values


def tensors_in(values: Inputs) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, Mapping | tuple | list):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from tensors_in(value)


def to_device(values: Inputs, device: torch.device) -> Inputs:
    if isinstance(values, Tensor | nn.utils.rnn.PackedSequence):
        moved: Inputs = values
        return moved.to(device)
    return map_tensors(lambda tensor: tensor.to(device), values)


def concatenate(parts: list[Inputs]) -> Inputs:
    """The outputs, or the targets, of successive batches."""
    first = parts[0]
    if isinstance(first, Tensor):  # squeeze() also removes the axis of a batch of one row.
        axes = max(1, *(part.ndim for part in parts))
        return torch.cat([part if part.ndim == axes else part[None] for part in parts])
    if isinstance(first, Mapping):
        return {name: concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, tuple | list):
        joined = tuple(map(concatenate, map(list, zip(*parts, strict=True))))
        return type(first)(*joined) if hasattr(first, "_fields") else joined
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = (field.name for field in dataclasses.fields(first) if field.init)
        return type(first)(**{name: concatenate([getattr(part, name) for part in parts]) for name in names})
    return None if first is None else parts


def call(module: nn.Module, inputs: Inputs) -> Any:
    """module(*tuple) or module(**dict), unless its `forward` takes them as one argument."""
    if isinstance(inputs, Tensor) or not isinstance(inputs, Mapping | tuple | list):
        return module(inputs)
    if isinstance(inputs, list) and len(inputs) == 1:  # A list of rows, in a batch that has only one.
        return module(inputs)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return module(inputs)
    return module(*args, **kwargs)


def has_rows_on_axis_0(values: Inputs, n_rows: int) -> bool:
    """A list of rows, a PackedSequence and an EmbeddingBag's flat indices do not, so they cannot be sliced."""
    if isinstance(values, Tensor):
        return values.shape[:1] == (n_rows,)
    if isinstance(values, nn.utils.rnn.PackedSequence) or (isinstance(values, list) and len(values) == n_rows):
        return False
    parts = values.values() if isinstance(values, Mapping) else values
    return isinstance(values, Mapping | tuple | list) and all(has_rows_on_axis_0(part, n_rows) for part in parts)


class Batch(NamedTuple):
    inputs: Inputs
    targets: Inputs
    n_rows: int  # 0 for a row that a rank without rows of its own passes through the model, to keep in step.
    weights: Tensor | None = None  # Of the rows. Over all of the data their mean is 1.
    is_share: bool = False  # Other ranks hold other rows of this step.

    def take(self, rows: slice | Tensor) -> "Batch":
        inputs, targets, weights = map_tensors(lambda values: values[rows], (self.inputs, self.targets, self.weights))
        n_rows = len(range(self.n_rows)[rows] if isinstance(rows, slice) else rows)
        return Batch(inputs, targets, n_rows, weights, self.is_share)

    def split(self, size: int) -> list["Batch"]:
        if self.n_rows <= size:
            return [self]
        return [self.take(slice(start, start + size)) for start in range(0, self.n_rows, size)]


def fingerprint(values: Inputs) -> str:
    digest = xxh3_128()
    for tensor in tensors_in(values):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
