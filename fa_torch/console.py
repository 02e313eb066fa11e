"""What the command line prints. Users' text is never read as markup."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from fa_torch.report.elements import Page
from fa_torch.study.progress import ProgressListener

_SHOWN_ROWS = 20


def _console(stderr: bool = False) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = 200
    return console


class TerminalProgress(ProgressListener):
    """Prints notes, and draws a progress bar."""

    def __init__(self, tensorboard: str) -> None:
        self._tensorboard = tensorboard
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._bar = Progress("{task.description}", *columns, console=_console(stderr=True), refresh_per_second=4)
        self._done: dict[str, float] = {}
        self._stages: dict[str, TaskID] = {}
        self._stage = ""

    def opened(self, folder: Path) -> None:
        self.note(f"Curves:  {self._tensorboard} --logdir {shlex.quote(str(folder / 'tensorboard'))}")

    def note(self, text: str) -> None:
        print(text, flush=True)

    def begin(self, stage: str, total: float) -> None:
        self._bar.start()
        self._done, self._stage = {}, stage
        if stage not in self._stages:
            self._stages[stage] = self._bar.add_task(stage)
        self._bar.update(self._stages[stage], total=total)

    def advance(self, part: str, done: float) -> None:
        self._done[part] = done
        self._bar.update(self._stages[self._stage], completed=sum(self._done.values()))

    def close(self) -> None:
        if self._stages:
            self._bar.stop()


def _narrowed(rows: list[list[str]], room: int) -> list[list[str]]:
    """A ranking, header first, that fits: with the swept keys in one column and then fewer metrics, if need be."""

    def width(table: list[list[str]]) -> int:
        return sum(max(map(len, column)) + 2 for column in zip(*table, strict=True))

    if "95% interval" not in (header := rows[0]):
        return rows
    metric = header.index("95% interval") - 1
    kept = 3 if "difference" in header else 2  # Columns from the metric on.
    if width([row[: metric + kept] for row in rows]) > room:
        labels = [
            " ".join(f"{k}={v}" for k, v in zip(header[1:metric], row[1:], strict=False) if v) for row in rows[1:]
        ]
        rows = [[row[0], label, *row[metric:]] for row, label in zip(rows, ["setting", *labels], strict=True)]
        metric = 2
    while len(rows[0]) > metric + kept and width(rows) > room:
        rows = [row[:-1] for row in rows]
    return rows


def show(page: Page) -> None:
    """The ranked table, then the headline."""
    console, table = _console(), Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    header, *rows = _narrowed([page.ranking.header, *page.ranking.rows[:_SHOWN_ROWS]], console.width)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    if len(page.ranking.rows) > _SHOWN_ROWS or header != page.ranking.header:
        table.caption = "results.csv has the rest." if header[0] == "rank" else "The page has the rest."
    console.print(table)
    print(*page.headline, sep="\n")
