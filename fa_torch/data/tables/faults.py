"""Cells that cannot be read, and the one refusal that lists them."""

from collections.abc import Sequence

from fa_torch.arrays import Array
from fa_torch.data.tables.cells import Cells, as_text
from fa_torch.errors import UserError

_MOST_CELLS = 10  # Shown for each problem of a column.
_MOST_LINES = 30


class FaultyCells(UserError):
    """Every faulty cell of the columns that were read together."""


def describe(name: str, cells: Cells, rows: Array, places: Array, problem: str) -> str:
    """One line on the cells of a column that share a problem. Each distinct text is shown before any repeat."""
    texts = [str(text)[:60] for text in as_text(cells.take(places[:1000])).to_pylist()]
    firsts = sorted(map(texts.index, set(texts)))
    first, *others = sorted(list(dict.fromkeys([*firsts, *range(len(texts))]))[:_MOST_CELLS])
    line = f"row {rows[places[first]]}, column {name}: {texts[first]!r} {problem}."
    listed = [f"row {rows[places[at]]} ({texts[at]!r})" for at in others]
    listed += [f"and {len(places) - _MOST_CELLS:,} more"] if len(places) > _MOST_CELLS else []
    return f"{line} The same goes for {', '.join(listed)}." if listed else line


def refusal(source: str, lines: Sequence[str]) -> FaultyCells:
    if len(lines) == 1:
        return FaultyCells(f"{source}, {lines[0]}")
    more = [f"and {len(lines) - _MOST_LINES:,} more such lines."] if len(lines) > _MOST_LINES else []
    return FaultyCells("\n  ".join([f"{source} has cells that cannot be read:", *lines[:_MOST_LINES], *more]))
