"""The program's entry. It handles Ctrl-C before anything slow is imported."""

import os
import signal
import sys
from typing import Any, NoReturn


def _stop() -> NoReturn:
    show_cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""  # The progress bar hides it.
    print(f"{show_cursor}Stopped. Run the same command to carry on.", file=sys.stderr, flush=True)
    os._exit(128 + signal.SIGINT)  # A library that was interrupted halfway may not shut down cleanly.


def run() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def unraisable(event: Any) -> None:
        # Python prints and then ignores what is raised in a callback from C, and compiling makes many of those.
        if interrupted:
            _stop()
        sys.__unraisablehook__(event)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable
    try:
        from fa_torch.cli import main

        main()
    finally:  # An import or the compiler may have turned the KeyboardInterrupt into any other error.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if interrupted:
            _stop()


if __name__ == "__main__":
    run()
