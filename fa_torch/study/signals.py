"""Turn a request to stop into a flag, so that the runner can save between two slices."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Slurm's warning is whichever user signal the job asked for.
_CAUGHT = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Signals:
    received = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        usual = signal.getsignal(signal.SIGINT)

        def note(number: int, frame: FrameType | None) -> None:
            if self.received == number == signal.SIGINT:  # A second Ctrl-C does not wait.
                (usual if callable(usual) else signal.default_int_handler)(number, frame)
            self.received = number

        before = {number: signal.signal(number, note) for number in _CAUGHT}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
