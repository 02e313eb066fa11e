"""A Trainer's progress bar, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_SECONDS = 1.0  # Shorter work gets no bar unless one is asked for.


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[float, Callable[[], str]], None]]:
    """Yields update(share, describe). With None, a bar appears on a terminal or in a notebook."""
    watched = wanted or (wanted is None and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())))
    appears_at = time.monotonic() + (0 if wanted else _QUIET_SECONDS) if watched else float("inf")
    with ExitStack() as stack:
        bars: list[Callable[[float, str], None]] = []

        def update(share: float, describe: Callable[[], str]) -> None:
            if not bars and time.monotonic() >= appears_at:
                from rich.console import Console
                from rich.markup import escape
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), redirect_stdout=False))
                task = bar.add_task("", total=1)
                bars.append(lambda share, text: bar.update(task, completed=share, description=escape(text)))
            if bars:
                bars[0](share, describe())

        yield update
