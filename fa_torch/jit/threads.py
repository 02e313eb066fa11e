"""Spread the members of a stack over the cores. Kernels release the GIL, so threads are enough."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_WAKE_SECONDS = 1.5e-4  # Less work than this is over before a second thread could help.


def n_threads() -> int:
    """As many as torch uses, so that OMP_NUM_THREADS and torch.set_num_threads govern both."""
    return torch.get_num_threads()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fa_torch")


def _after_fork() -> None:
    """A child inherits the pools but not their threads. OpenMP's cannot be renewed, and would wait for ever."""
    _pool.cache_clear()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _run_pieces(work: Callable[[int, int], object], pieces: Iterator[tuple[int, int]]) -> None:
    # The moments of a dead unit decay into denormal numbers, which are many times slower.
    flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        for start, stop in pieces:
            work(start, stop)
    finally:
        torch.set_flush_denormal(flushing)


def parallel_for(work: Callable[[int, int], object], count: int, seconds: float = 1.0) -> None:
    """Call work(start, stop) on pieces of range(count) at once. `seconds` guesses the time of it all."""
    threads = max(1, min(count, n_threads(), int(seconds / _WAKE_SECONDS)))
    if threads == 1:
        return _run_pieces(work, iter([(0, count)]))
    # Long work is cut finer, so that a thread whose members finish early takes more.
    n_pieces = min(count, threads * max(1, min(8, int(seconds / threads / (4 * _WAKE_SECONDS)))))
    pieces = iter([(count * i // n_pieces, count * (i + 1) // n_pieces) for i in range(n_pieces)])
    others = [_pool().submit(_run_pieces, work, pieces) for _ in range(1, threads)]
    try:
        _run_pieces(work, pieces)
    finally:
        for other in others:
            other.result()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_core(wanted: bool = True) -> Iterator[None]:
    """Limit torch and BLAS to one thread, since starting more takes longer than small work."""
    if not wanted or (threads := n_threads()) == 1:
        yield
        return
    try:
        torch.set_num_threads(1)
        with _blas().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(threads)


def parallel_map(work: Callable[[T], R], items: Iterable[T], seconds: float = 1.0) -> list[R]:
    """[work(item) for item in items] on all cores, with torch and BLAS using one core for each item.

    `work` must release the GIL to gain. `seconds` guesses the time of it all.
    """
    todo, threads = list(items), n_threads()
    if len(todo) < 2 or threads == 1 or seconds < 10 * _WAKE_SECONDS:
        return [work(item) for item in todo]
    # A new thread takes torch's present count of threads when it first asks for it.
    with one_core(), ThreadPoolExecutor(threads, initializer=n_threads) as pool:
        return list(pool.map(work, todo))
