"""Callbacks for a study's progress. The base class does nothing; the command line's subclass prints."""

from pathlib import Path


class ProgressListener:
    def opened(self, folder: Path) -> None:
        """The study's curves can be watched in this folder."""

    def note(self, text: str) -> None:
        """A line for the user."""

    def begin(self, stage: str, total: float) -> None:
        """A stage with this much work starts."""

    def advance(self, part: str, done: float) -> None:
        """One part of the stage has done this much in all."""
