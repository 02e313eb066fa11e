"""A user's torch Dataset of (input, target), read into memory. Each input becomes one row of flattened values."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from fa_torch.arrays import Array
from fa_torch.config.supervised import DataConfig
from fa_torch.data.columns import Columns, ColumnSpec
from fa_torch.data.dataset import Dataset, TensorSource, from_arrays, order_classes
from fa_torch.devices import require_memory
from fa_torch.errors import UserError
from fa_torch.factories import call_factory
from fa_torch.seeds import generator

_N_EXAMPLES = 8
_REREAD_ITEMS = 256
_CHUNK_VALUES = 2**22


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, as a DataLoader does in a worker, and restore them."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), float(torch.rand((), dtype=torch.float64))


def _as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):  # NumPy has no bfloat16.
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _as_input(values: Any, where: str) -> Array:
    several = isinstance(values, tuple | list) and any(isinstance(part, torch.Tensor | np.ndarray) for part in values)
    if several or isinstance(values, Mapping) or (array := _as_array(values)).dtype.kind not in "biuf":
        raise UserError(f"{where} is a {type(values).__name__}, and should be one tensor or array of real numbers.")
    if not np.isfinite(array).all():
        raise UserError(f"{where} holds NaN or infinity. Replace those values.")
    return np.atleast_1d(array)


def _as_pair(item: Any, index: int) -> tuple[Array, Array]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        found = f"has {len(item)} parts" if isinstance(item, tuple | list) else f"is a {type(item).__name__}"
        raise UserError(f"data.factory: item {index} {found}, and should be a pair of (input, target).")
    return _as_input(item[0], f"data.factory: the input of item {index}"), _as_array(item[1]).flatten()


def _items(source: Any) -> Iterator[Any]:
    """A map-style Dataset need not raise IndexError at its end, so it cannot simply be iterated."""
    return iter(source) if isinstance(source, IterableDataset) else (source[index] for index in range(len(source)))


def _read_all(source: Any) -> tuple[Array, Array]:
    """(N, ...) inputs and (N, K) targets."""
    x, targets = np.empty(0), list[Array]()
    for index, (values, target) in enumerate(_as_pair(item, index) for index, item in enumerate(_items(source))):
        if index and (values.shape, values.dtype, target.shape) != (x.shape[1:], x.dtype, targets[0].shape):
            raise UserError(
                f"data.factory: item {index} has a {values.dtype} input of shape {values.shape} and {target.size} "
                f"targets, but item 0 has {x.dtype}, {x.shape[1:]} and {targets[0].size}. Resize or pad them alike."
            )
        if index == len(x):  # The room for an iterable one doubles as it fills.
            count = max(64, 2 * index) if isinstance(source, IterableDataset) else len(source)
            require_memory(
                count * values.nbytes, f"data.factory: holding {count:,} items", "Use fewer or smaller ones."
            )
            x, earlier = np.empty((count, *values.shape), values.dtype), x
            x.reshape(-1)[: earlier.size] = earlier.reshape(-1)
        x[index] = values
        targets.append(target)
    if not targets or not x.size:
        raise UserError("data.factory returned a Dataset without any inputs.")
    return x[: len(targets)], np.array(targets)


def _read_inputs(source: Any, y: Array, shape: tuple[int, ...], rows: Iterable[int], seed: int) -> Array:
    """(rows, D) inputs, read anew. Only an input's values may differ from the first reading."""
    inputs = []
    with _seeded(seed):
        for row in rows:
            values, target = _as_pair(source[row], row)
            if values.shape != shape or not np.array_equal(target, y[row]):
                raise UserError(
                    f"data.factory: the target or the shape of item {row} changes each time that it is read. Folds and "
                    "scores need them fixed: draw them in the factory, or train with fa_torch.Trainer."
                )
            inputs.append(values.flatten())
    return np.array(inputs)


def _find_augmentation(source: Any, x: Array, y: Array, has_drawn: bool, seed: int) -> TensorSource:
    """Read items again under another seed: all of them if the first reading drew random numbers, and else a sample."""
    flat = x.reshape(len(x), -1)
    picked = generator(0, "examples").integers(len(x), size=(_N_EXAMPLES, flat.shape[1]))
    fixed = TensorSource(np.take_along_axis(flat, picked, axis=0).reshape(-1, *x.shape[1:]))
    if isinstance(source, IterableDataset):
        with _seeded(seed + 1):
            if not all(map(np.array_equal, _read_all(source), (x, y))):
                raise UserError(
                    "data.factory: the IterableDataset gives other items each time that it is read, and folds need "
                    "fixed ones. Return a Dataset with __getitem__, or train with fa_torch.Trainer."
                )
        return fixed
    read = partial(_read_inputs, source, y, x.shape[1:])
    sample = np.linspace(0, len(x) - 1, min(len(x), _REREAD_ITEMS)).astype(int).tolist()
    rows = range(len(x)) if has_drawn else sample
    pieces = (rows[start : start + 32] for start in range(0, len(rows), 32))
    if all(np.array_equal(read(piece, seed + 1 + piece[0]), flat[piece]) for piece in pieces):
        return fixed
    follows_seed = all(np.array_equal(read([row], row), read([row], row)) for row in sample)
    return replace(fixed, read_anew=read, follows_seed=follows_seed)


def _labelled(y: Array, positive: str | None) -> Dataset:
    """Classes keep their natural order, so that a loss's `weight` and the logits line up as in a plain loop."""
    if y.shape[1] != 1 or y.dtype.kind not in "biufU" or (y.dtype.kind == "f" and (y % 1 != 0).any()):
        raise UserError(
            f"data.factory: a class should be one whole number or word, and the first targets are {y[:3].tolist()}. "
            "For quantities, set task: regression."
        )
    distinct, codes = np.unique(y[:, 0].astype(int) if y.dtype.kind == "f" else y[:, 0], return_inverse=True)
    labels = {str(label): label for label in distinct.tolist()}
    positive = positive or (str(distinct[-1]) if len(labels) == 2 else None)
    classes = order_classes(list(labels), codes, distinct.dtype.kind in "iu", positive, "data.factory: the target")
    indices = np.array([classes.index(name) for name in labels])[codes]
    data = from_arrays(np.empty((len(y), 0)), indices, [], "y", classes)
    return replace(data, labels=tuple(labels[name] for name in classes))


def input_specs(shape: Sequence[int]) -> tuple[ColumnSpec, ...]:
    return tuple(ColumnSpec("x" + "_".join(map(str, position)), "number") for position in np.ndindex(*shape))


def read_dataset(config: DataConfig, classify: bool, seed: int) -> Dataset:
    with _seeded(seed):
        source = call_factory("data", config, "")
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, tuple | Mapping) or not (is_indexed or isinstance(source, IterableDataset)):
        raise UserError(
            f"data.factory returned a {type(source).__name__}, and should return one torch Dataset of (input, target) "
            "with a length, such as TensorDataset(x, y). The study makes the splits and the batches."
        )
    with _seeded(seed + 1):  # Not the factory's seed, whose draws would be repeated as noise.
        undisturbed = _next_draws()
    with _seeded(seed + 1):
        x, y = _read_all(source)
        has_drawn = _next_draws() != undisturbed
    if not classify:
        _as_input(y, "data.factory: a regression's target")
    data = _labelled(y, config.positive) if classify else from_arrays(np.empty((len(y), 0)), y, [], "y")
    inputs = replace(data.inputs, specs=input_specs(x.shape[1:]), numbers=x.reshape(len(x), -1))
    tensors = _find_augmentation(source, x, y, has_drawn, seed + 1)
    notes = [f"Inputs: {x.dtype} of shape {x.shape[1:]}, used as they are."]
    if tensors.read_anew:
        notes.append("Items differ each time, so training batches are read anew. Scores use one fixed draw of each.")
    return replace(data, inputs=inputs, rows=np.arange(len(x)), tensors=tensors, notes=notes)


def _like(examples: Array, values: Any) -> Array:
    """(n, D) new inputs, in the dtype of training."""
    x, shape = _as_input(values, "An input to predict"), examples.shape[1:]
    if (x := x[:, None] if x.ndim == 1 and shape == (1,) else x).shape[1:] != shape:
        raise UserError(f"The model takes inputs of shape (N, {str(shape).strip('(,)')}), and these are {x.shape}.")
    cast = x.astype(examples.dtype, copy=False)
    if x.dtype == np.uint8 if cast.dtype.kind == "f" else not np.array_equal(cast, x):  # uint8 is an unscaled image.
        raise UserError(f"The model was trained on {cast.dtype} inputs, and these are {x.dtype}. Prepare them alike.")
    return cast.reshape(len(x), examples[0].size)


def read_new_inputs(rows: Any, examples: Array, specs: tuple[ColumnSpec, ...]) -> Iterator[Columns]:
    """A chunk at a time, from a tensor, an array, or a Dataset of inputs or of (input, target)."""
    size = max(1, _CHUNK_VALUES // len(specs))
    if isinstance(rows, torch.Tensor | np.ndarray):
        chunks: Iterable[Array] = [_like(examples, rows)]
    elif hasattr(rows, "columns") or isinstance(rows, str | Mapping) or not hasattr(rows, "__getitem__"):
        raise UserError(
            f"This run learned from a Dataset of inputs of shape {examples.shape[1:]}, and cannot read a table. "
            "In Python, pass a tensor, an array or a Dataset to fa_torch.load(RUN).predict."
        )
    else:
        inputs = (item[0] if _starts_with_input(item, examples) else item for item in _items(rows))
        each = (_like(examples, _as_input(values, "An input to predict")[None]) for values in inputs)
        groups = iter(lambda: list(islice(each, size)), [])
        chunks = chain(map(np.concatenate, groups), [examples[:0].reshape(0, len(specs))])
    return (Columns(specs, chunk, np.empty((len(chunk), 0), np.int32), ()) for chunk in chunks)


def _starts_with_input(item: Any, examples: Array) -> bool:
    """Whether the item is (input, target) or (input,), and not itself an input written as a list."""
    return isinstance(item, tuple) or (isinstance(item, list) and np.ndim(item[0]) == examples.ndim - 1)
