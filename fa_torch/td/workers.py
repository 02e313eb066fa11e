"""Objects that live in worker processes, so that Python environments use every core.

Workers are fresh interpreters. Forking is unsafe beside threads and CUDA, and multiprocessing's spawn would
run the user's script again. Pickles pass only over the pipes between a process and its own workers.
The pipes are read directly: an executor such as loky's passes each call through two more threads, which makes it
over ten times slower, and a network on a GPU makes a call at every step.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from fa_torch.errors import UserError

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_WATCH_SECONDS = 0.2

Request = tuple[int, str, tuple[Any, ...]]  # An object's number, a method, and its arguments.


def pickler() -> Any:
    """cloudpickle comes with Gymnasium, and can send a class that a script defines."""
    return import_module("cloudpickle")


def _run_requests(objects: dict[int, Any], requests: Sequence[Request]) -> list[Any]:
    results = []
    for number, method, args in requests:
        if method == "__init__":
            objects[number] = args[0]()
        owner = objects.pop(number) if method == "close" else objects[number]
        results.append(None if method == "__init__" else getattr(owner, method)(*args))
    return results


def _exit_with(pid: int) -> None:
    """The trainer need not be this process's parent: a virtual environment on Windows puts a launcher between."""
    with suppress(psutil.NoSuchProcess):
        trainer = psutil.Process(pid)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(1)


def serve() -> None:
    """A worker's main loop. It ends when its pipe closes, or, if it is busy, when the trainer has gone."""
    requests, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must stay out of the pipe.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):  # The parent handles these, and needs its workers to save.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=_exit_with, args=(pickle.load(requests),), daemon=True).start()
    objects: dict[int, Any] = {}
    with suppress(EOFError, BrokenPipeError):
        while True:
            message = pickle.load(requests)
            result: Any
            try:
                result = _run_requests(objects, pickle.loads(message))
            except UserError as error:
                result = UserError(str(error))
            except Exception:
                result = RuntimeError(f"a worker process failed:\n{traceback.format_exc()}")
            pickle.dump(result, results, pickle.HIGHEST_PROTOCOL)
            results.flush()
    os._exit(0)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # Closes the pipes, and waits.
        pass


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C reaches the parent alone.
        )
        self.stop = weakref.finalize(self, _stop, self._process)
        self.send(sys.path)
        self.send(os.getpid())

    def send(self, message: Any) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports it.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> list[Any]:
        assert self._process.stdout is not None
        try:
            result: list[Any] | Exception = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeError(f"a worker process died, with status {self._process.wait()}.") from None
        if isinstance(result, Exception):
            raise result
        return result


class WorkerPool:
    """This process, which is number 0, and workers that start when they are first needed."""

    def __init__(self, size: int) -> None:
        self.size, self.numbers = size, itertools.count()
        self._workers: dict[int, _Worker] = {}
        self._own: dict[int, Any] = {}

    def run(self, requests: dict[int, list[Request]]) -> dict[int, list[Any]]:
        """Have each process run its requests, all at once."""
        others = [process for process in requests if process]
        try:
            for process in others:
                if process not in self._workers:
                    self._workers[process] = _Worker()
                self._workers[process].send(pickler().dumps(requests[process]))
            results = {0: _run_requests(self._own, requests.get(0, []))}
            return results | {process: self._workers[process].receive() for process in others}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()


class RemoteObjects:
    """Some objects in a pool's processes, whose methods are called together."""

    def __init__(self, pool: WorkerPool, makers: Sequence[Callable[[], Any]], processes: Sequence[int]) -> None:
        self._pool, self.processes = pool, [process % pool.size for process in processes]
        self._numbers = [next(pool.numbers) for _ in makers]
        self.call("__init__", [(make,) for make in makers])

    def call(self, method: str, args: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """Each object's result. args: each object's own arguments."""
        requests: dict[int, list[Request]] = {}
        for process, number, own in zip(self.processes, self._numbers, args or [()] * len(self.processes), strict=True):
            requests.setdefault(process, []).append((number, method, own))
        results = {process: iter(found) for process, found in self._pool.run(requests).items()}
        return [next(results[process]) for process in self.processes]
