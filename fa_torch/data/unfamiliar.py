"""Count new cells that are unlike any in training, so that the predictions for their rows are not taken on trust."""

import sys
from collections import Counter, defaultdict

import numpy as np

from fa_torch.data.columns import Columns, ColumnSpec

_MOST_COLUMNS = 30
_EXAMPLES = 3


def _usual_range(spec: ColumnSpec) -> tuple[float, float]:
    """The training range, with half its width added on each side. A constant is allowed float32's rounding."""
    if not spec.span:
        return -np.inf, np.inf
    low, high = spec.span
    margin = (high - low) / 2 or 1e-6 * abs(high)
    return low - margin, high + margin


def _shown(value: float, spec: ColumnSpec) -> str:
    return str(np.datetime64(int(np.floor(value)), "D")) if spec.kind == "date" else f"{value:.12g}"


def _rows_have(count: int) -> str:
    return "1 row has" if count == 1 else f"{count:,} rows have"


class UnfamiliarCells:
    """Adds up over the chunks of one table."""

    def __init__(self) -> None:
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self._far: Counter[ColumnSpec] = Counter()

    def add(self, columns: Columns) -> None:
        """columns: read with the specs of training."""
        numeric = [spec for spec in columns.specs if spec.kind != "category"]
        low, high = np.array(list(map(_usual_range, numeric))).reshape(-1, 2).T
        if (far := (columns.numbers < low) | (columns.numbers > high)).any():
            self._far += Counter(dict(zip(numeric, far.sum(axis=0).tolist(), strict=True)))
        categories = (spec for spec in columns.specs if spec.kind == "category")
        for spec, codes, levels in zip(categories, columns.codes.T, columns.levels, strict=True):
            if spec.levels and (unseen := set(levels).difference(spec.levels)):
                counts = zip(levels, np.bincount(codes + 1, minlength=len(levels) + 1)[1:].tolist(), strict=True)
                self._unseen[spec.name].update({level: count for level, count in counts if level in unseen})

    def report(self) -> None:
        """Print a line for each column on standard error, and nothing if all is well."""
        lines = []
        for name, counts in self._unseen.items():
            examples = ", ".join(repr(level[:40]) for level, _ in counts.most_common(_EXAMPLES))
            more = ", ..." if len(counts) > _EXAMPLES else ""
            lines.append(f"{name}: {_rows_have(counts.total())} a level unseen in training ({examples}{more}).")
        for spec, count in self._far.items():
            span = " to ".join(_shown(end, spec) for end in spec.span)
            lines.append(f"{spec.name}: {_rows_have(count)} a value far outside the training range ({span}).")
        if len(lines) > _MOST_COLUMNS:
            lines[_MOST_COLUMNS:] = [f"{len(lines) - _MOST_COLUMNS:,} more columns have such cells."]
        for line in lines:
            print(line, file=sys.stderr)
