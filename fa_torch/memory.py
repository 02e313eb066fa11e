"""How much of the host's memory this process may still take."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

_PROC = Path("/proc/self")
# By file system: the files of a cgroup's limit and usage, and how memory.stat marks counts that include its children.
_CGROUP_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}
_job: ContextVar[tuple[int | None, bool]] = ContextVar("job", default=(None, True))


@contextmanager
def job_memory(n_bytes: int | None, runs_here: bool) -> Iterator[None]:
    """Plan for a cluster job of this size. Unless it runs here, this machine's own memory does not count."""
    token = _job.set((n_bytes, runs_here))
    try:
        yield
    finally:
        _job.reset(token)


def _cgroups() -> Iterator[tuple[str, Path]]:
    """The file system and folder of this process's memory cgroup and of those above it, as in cgroups(7)."""
    own = {}
    for line in (_PROC / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (_PROC / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, kind, _, _ = line.split(" ")
        if kind in own and own[kind].is_relative_to(root):  # A container sees only its own branch.
            inner = own[kind].relative_to(root)
            yield from ((kind, mount / level) for level in (inner, *inner.parents))


def _cgroup_room() -> Iterator[int]:
    with suppress(OSError):  # Only Linux has cgroups.
        for kind, folder in _cgroups():
            *names, prefix = _CGROUP_FILES[kind]
            with suppress(OSError, ValueError):  # A level without a limit has no such file, or holds `max`.
                limit, usage = (int((folder / name).read_text()) for name in names)
                # Usage counts cached files, which the kernel drops when the memory is needed.
                cached, lines = 0, (f"{prefix}active_file ", f"{prefix}inactive_file ")
                with suppress(OSError), (folder / "memory.stat").open() as counts:
                    cached = sum(int(line.split()[1]) for line in counts if line.startswith(lines))
                yield limit - usage + cached


def _rlimit_room(process: psutil.Process) -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) > 0:
                yield limit - taken


def free_host_bytes() -> int:
    """The least that the machine, the cgroups, the process's limits and a cluster job's request leave."""
    process, (requested, runs_here) = psutil.Process(), _job.get()
    room = [] if requested is None else [requested - process.memory_info().rss]
    if runs_here or not room:
        room += [psutil.virtual_memory().available, *_cgroup_room(), *_rlimit_room(process)]
    return max(0, int(min(room)))


def limit_name() -> str:
    """Words to follow an amount of free memory, if a config key decides it."""
    return "" if _job.get()[0] is None else " within cluster.memory"
