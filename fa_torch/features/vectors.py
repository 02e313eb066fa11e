"""Feature vectors inside kernels, so that each update rule is written once for both kinds.

A dense φ is a float array of all D features. A sparse φ is an integer array of the indices of its ones.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.extending import overload

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_inline

F = TypeVar("F", bound=Callable[..., Any])
FeatureIndex = np.uint32  # Unsigned, so that indexing does not test for a negative index.


def or_if_sparse(sparse: Callable[..., Any]) -> Callable[[F], F]:
    """Compile a function whose first argument is a dense φ. Where φ is sparse, Numba calls `sparse` instead."""

    def register(dense: F) -> F:
        @wraps(dense)
        def pick(phi: Any, *_: Any) -> Any:
            return sparse if isinstance(phi.dtype, types.Integer) else dense

        compiled: Any = jit_inline(dense)
        options = {name: value for name, value in compiled.targetoptions.items() if name != "nopython"}
        overload(dense, jit_options=options)(pick)
        return dense

    return register


def _sparse_inner(phi: Array, w: Array) -> float:
    total, k = 0.0, 0
    while k + 4 <= len(phi):  # A plain loop becomes gather instructions, which are slower for so few indices.
        total += (w[phi[k]] + w[phi[k + 1]]) + (w[phi[k + 2]] + w[phi[k + 3]])
        k += 4
    while k < len(phi):
        total += w[phi[k]]
        k += 1
    return total


@or_if_sparse(_sparse_inner)
def inner(phi: Array, w: Array) -> float:
    """w·φ"""
    total = 0.0
    for i in range(len(phi)):
        total += w[i] * phi[i]
    return total


def _sparse_add(phi: Array, amount: float, w: Array) -> None:
    for k in range(len(phi)):
        w[phi[k]] += amount


@or_if_sparse(_sparse_add)
def add(phi: Array, amount: float, w: Array) -> None:
    """w += amount φ"""
    for i in range(len(phi)):
        w[i] += amount * phi[i]
