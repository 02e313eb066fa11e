"""The decorators that compile kernels, with a cache that notices edits in the files that they use."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash

F = TypeVar("F", bound=Callable[..., Any])

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (fa_torch[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# Sums may be reordered, but NaN and infinity keep their meaning: they mark a diverged member.
_FAST = {"contract", "reassoc", "nsz", "arcp"}
_INTERNAL = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@cache
def _source(module: str) -> str:
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@cache
def _digest(module: str) -> str:
    """A hash of a module and of every module with kernels that it imports, however indirectly."""
    found, waiting = {module}, [module]
    while waiting:
        for parent, names in _IMPORT.findall(_source(waiting.pop())):
            for name in [parent, *(f"{parent}.{word}" for word in re.findall(r"\w+", names))]:
                if name not in found and re.search(r"numba|fa_torch\.jit", _source(name)):
                    found.add(name)
                    waiting.append(name)
    return xxhash.xxh32_hexdigest("".join(_source(name) for name in sorted(found)).encode())


@cache
def _machine() -> str:
    """A hash of the processor and of Numba's version, so that unlike nodes of a cluster share no cache file."""
    from numba.core.registry import cpu_target

    return xxhash.xxh32_hexdigest(repr((cpu_target.target_context.codegen().magic_tuple(), numba.__version__)).encode())


def jit_kernel(function: F, *, nogil: bool = True, **options: bool) -> F:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    compiled: Any = numba.njit(nogil=nogil, fastmath=_FAST, error_model="numpy", **options)(function)
    try:
        from fa_torch.jit.cache import LockedCache

        function.__qualname__ += f"_{_digest(function.__module__)}_{_machine()}"  # Numba names cache files after this.
        compiled._cache = LockedCache(function)  # Where cache=True would put Numba's own.
    except RuntimeError:  # Numba found no folder to write in, so each process compiles for itself.
        pass
    except Exception as error:  # The cache uses Numba's internals.
        warnings.warn(
            f"Kernels are compiled anew each run: Numba {numba.__version__} has changed ({error}).", stacklevel=1
        )
    return cast(F, compiled)


def jit_without_allocation(function: F) -> F:
    """A kernel that allocates nothing, and so need not count references to every slice."""
    return jit_kernel(function, _nrt=False)


def jit_holding_gil(function: F) -> F:
    """For one short call of a service. Getting the GIL back from a busy thread would take longer than the work."""
    return jit_kernel(function, nogil=False, _nrt=False)


def jit_internal(function: F) -> F:
    """Compile a function that only kernels call. It counts no references, so it cannot allocate."""
    return cast(F, numba.njit(fastmath=_FAST, error_model="numpy", **_INTERNAL)(function))


def jit_inline(function: F) -> F:
    """An internal function that is short and hot enough for passing its arrays to cost more than its work."""
    return cast(F, numba.njit(fastmath=_FAST, error_model="numpy", forceinline=True, **_INTERNAL)(function))


def specialise(function: Callable[..., Any], *example: object) -> Callable[..., Any]:
    """A kernel's compiled code for the example's types. It skips Numba's slow dispatch, and so checks no types."""
    return function.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined, no-any-return]
