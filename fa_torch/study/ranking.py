"""Rank the settings, and lay out results.csv and members.csv."""

from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config import text
from fa_torch.data.tables import write_csv
from fa_torch.report.elements import TextTable, number
from fa_torch.study.intervals import Estimate, with_interval
from fa_torch.study.results import Scores
from fa_torch.study.task import Task

_NONE = Estimate(np.nan)


def diverged_counts(task: Task[Any], scores: Scores) -> Array:
    return np.array([scores.diverged[indices].sum() for indices in task.members_by_setting()])


def rank(task: Task[Any], scores: Scores) -> list[int]:
    """Settings from best to worst. Ties go to the earlier, and those with diverged members come last."""
    select = task.study.select
    sign = 1 if task.config.metrics()[select] == "min" else -1
    values = np.array([sign * found.get(select, _NONE).value for found in scores.settings])
    return list(np.lexsort((values, diverged_counts(task, scores) > 0, np.isnan(values))).tolist())


def swept_keys(task: Task[Any]) -> list[str]:
    return list(dict.fromkeys(name for setting in task.settings for name in setting.swept))


def _swept_columns(task: Task[Any]) -> dict[str, Array]:
    def cell(value: Any) -> str:
        return value if isinstance(value, str) else text.inline(value)

    return {name: np.array([cell(s.swept.get(name, "")) for s in task.settings], object) for name in swept_keys(task)}


def write_tables(task: Task[Any], scores: Scores, order: list[int], further: dict[str, float], folder: Path) -> None:
    """further: metrics that only the best setting has."""
    swept = _swept_columns(task)
    results: dict[str, Array] = {}
    for name in dict.fromkeys(name for found in scores.settings for name in found):
        results |= with_interval(name, np.array([found.get(name, _NONE) for found in scores.settings]).T)
    for name, value in further.items():
        results[name] = np.where(np.arange(len(order)) == order[0], value, np.nan)
    results |= {"diverged": diverged_counts(task, scores), "rank": np.argsort(order) + 1}
    write_csv(folder / "results.csv", [(None, swept | results)])

    settings, seeds, folds = zip(*task.members, strict=True)
    members = {name: cells[list(settings)] for name, cells in swept.items()}
    members |= {"seed": np.array(seeds), "fold": np.array(["" if fold is None else str(fold) for fold in folds])}
    members |= scores.members | {"diverged": scores.diverged.astype(int), "setting": np.array(settings)}
    write_csv(folder / "members.csv", [(None, members)])


def ranked_table(task: Task[Any], scores: Scores, order: list[int], shown: list[str]) -> TextTable:
    """The ranked table, as people read it."""
    select, swept, diverged = task.study.select, swept_keys(task), diverged_counts(task, scores)
    others = [name for name in shown if name != select and any(name in found for found in scores.settings)]
    rows = []
    for position, index in enumerate(order[:200], 1):
        found, setting = scores.settings[index], task.settings[index]
        value, low, high = found.get(select, _NONE)
        row = [str(position), *(setting.shown(name) for name in swept), number(value)]
        row.append(f"{number(low)} to {number(high)}" if low == low else "–")
        row += [number(found.get(name, _NONE).value) for name in others]
        rows.append([*row, str(diverged[index])] if diverged.any() else row)
    header = ["rank", *swept, select, "95% interval", *others, *(["diverged"] if diverged.any() else [])]
    caption = f"results.csv has all {len(order):,} settings." if len(order) > len(rows) else ""
    return TextTable(name="ranking", title="Ranked settings", header=header, rows=rows, caption=caption)
