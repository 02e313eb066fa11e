"""Rows in chunks that fit the cache, each handled whole by one core."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fa_torch.jit.threads import n_threads, parallel_map

R = TypeVar("R")
_LARGE_PRODUCT = 2e8
_HELD_VALUES = 2**24  # Results of about this size may be held at once.


def chunk_rows(width: int, device: torch.device) -> int:
    return max(256, (2**20 if device.type == "cpu" else 2**24) // max(1, width))


def is_small(n_rows: int, width: int, n_out: int) -> bool:
    """Whether a fit is fastest on one core."""
    return n_rows * (width + 4 * n_out) <= 2**19 and n_rows * width * min(n_rows, width) <= _LARGE_PRODUCT


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. On a CPU NumPy's BLAS is the faster: it notices a'a, and MKL is slow on AMD processors.

    But its threads and torch's spin against each other, so they are used only for a large product.
    """
    if a.device.type == "cpu" and (n_threads() == 1 or a.numel() * b.shape[1] > _LARGE_PRODUCT):
        return torch.from_numpy(a.numpy() @ b.numpy())
    return a @ b


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues and their vectors, from the same library as `product`, whose threads are running already."""
    on_cpu = matrix.device.type == "cpu"
    values, vectors = map(torch.from_numpy, np.linalg.eigh(matrix.numpy())) if on_cpu else torch.linalg.eigh(matrix)
    return values, vectors


@dataclass(frozen=True)
class Chunks:
    """Makes each chunk anew when it is needed, so that the rows are never all copied."""

    pieces: Sequence[slice]  # Of the rows, in order.
    make: Callable[[slice], Tensor]
    device: torch.device
    width: int

    @classmethod
    def of(
        cls, n_rows: int, width: int, make: Callable[[slice], Tensor], device: torch.device, n_out: int = 1
    ) -> "Chunks":
        step = chunk_rows(width + 6 * (n_out - 1), device)  # Each output's temporaries share the cache.
        return cls([slice(at, min(n_rows, at + step)) for at in range(0, n_rows, step)], make, device, width)

    def __len__(self) -> int:
        return int(self.pieces[-1].stop)

    def map(self, work: Callable[[Tensor, slice], R]) -> Iterator[R]:
        """work(chunk, its rows) for every chunk, in order."""
        if self.device.type != "cpu" or len(self.pieces) == 1:
            yield from (work(self.make(rows), rows) for rows in self.pieces)
            return
        count = max(2 * n_threads(), min(256, _HELD_VALUES // self.width**2))
        for at in range(0, len(self.pieces), count):
            yield from parallel_map(lambda rows: work(self.make(rows), rows), self.pieces[at : at + count])

    def sum(self, work: Callable[[Tensor, slice], Tensor]) -> Tensor:
        return reduce(Tensor.add_, self.map(work))

    def kept(self, change: Callable[[Tensor], Tensor]) -> "Chunks":
        """The changed chunks, made once and held, for work that reads them many times."""
        held: dict[Any, Tensor] = dict(self.map(lambda chunk, rows: (rows.start, change(chunk))))
        return Chunks(self.pieces, lambda rows: held[rows.start], self.device, held[0].shape[1])
