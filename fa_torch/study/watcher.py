"""How a study tells of its progress. This one keeps quiet; the command line has one that prints."""

from pathlib import Path


class Watcher:
    def opened(self, folder: Path) -> None:
        """The study's curves can be watched in this folder."""

    def note(self, text: str) -> None:
        """A line for the user."""

    def begin(self, stage: str, total: float) -> None:
        """A stage with this much work starts."""

    def advance(self, part: str, done: float) -> None:
        """One part of the stage has done this much in all."""
