"""Kernels that a service calls for one decision, where getting in and out costs more than the arithmetic."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fa_torch.compiled.jit import F, kernel

ONLY_MEMBER: Any = np.int64(0)  # Of a live agent. A literal 0 would make Numba compile each callee a second time.


def brief(function: F) -> F:
    """A kernel that counts no references to its arrays and keeps the GIL, which a busy thread is slow to return."""
    return kernel(function, nogil=False, _nrt=False)


def specialise(function: Callable[..., Any], *example: object) -> Callable[..., Any]:
    """A kernel's compiled code for the example's types. It skips Numba's slow dispatch, and so checks no types."""
    return function.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined, no-any-return]
