"""Kernels that a service calls for one decision, where getting in and out costs more than the arithmetic."""

from typing import Any

import numba

from fa_torch.compiled.jit import F, kernel


def brief(function: F) -> F:
    """A kernel that counts no references to its arrays and keeps the GIL, which a busy thread is slow to return."""
    return kernel(function, nogil=False, _nrt=False)


def bound(function: Any, *example: Any) -> Any:
    """A kernel's compiled code for arguments of exactly the example's types, which saves telling them on each call."""
    return function.compile(tuple(map(numba.typeof, example)))
