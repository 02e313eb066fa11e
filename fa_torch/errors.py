"""Mistakes that a user can put right, as opposed to faults in the program."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """The command line prints the message alone and exits with status 2."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the study, after its work was saved."""

    def __init__(self, number: int, folder: object) -> None:
        super().__init__(f"Stopped, with the work saved in {folder}. The same command carries on.")
        self.number = number


class RankLost(RuntimeError):
    """Another process of the same study has stopped."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to a mistyped word, or else lists the first few."""
    names = list(choices)
    if close := get_close_matches(word, names, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"Choose from {', '.join(names[:24])}{', ...' if len(names) > 24 else '.'}"


class OutOfTime(Exception):
    """The time budget has run out in the middle of a stage."""
