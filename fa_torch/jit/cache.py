"""Numba's cache on disk, made safe for jobs that start together on a shared file system."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba.core.caching import FunctionCache

_WAIT_SECONDS = 10


class LockedCache(FunctionCache):  # type: ignore[misc]
    """Numba numbers a kernel's data files through an index, which it reads, extends and writes with no lock.

    Two processes can thus give one number to two signatures, and a later one runs the wrong machine code.
    A cache that cannot be read or written, for whatever reason, only costs a compilation.
    """

    def _lock(self) -> FileLock:
        return FileLock(Path(self.cache_path, "numba.lock"), timeout=_WAIT_SECONDS)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()  # This is slow the first time, so it comes before the lock.
        with suppress(Exception), self._lock():
            try:
                return super().load_overload(signature, context)
            except Exception:  # Unpickling a damaged file may raise anything.
                self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception), self._lock():
            super().save_overload(signature, compiled)
