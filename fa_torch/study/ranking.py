"""Rank the settings, and lay out results.csv and members.csv."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config import text
from fa_torch.data.tables import write_csv
from fa_torch.report.elements import TextTable, number
from fa_torch.study import differences
from fa_torch.study.intervals import Bounds, Estimate, PairedScores, with_interval
from fa_torch.study.results import Scores
from fa_torch.study.task import Task

_NONE = Estimate(np.nan)


def diverged_counts(task: Task[Any], scores: Scores) -> Array:
    return np.array([scores.diverged[indices].sum() for indices in task.members_by_setting()])


def selecting_values(task: Task[Any], scores: Scores) -> Array:
    return np.array([found.get(task.study.select, _NONE).value for found in scores.settings])


def rank(task: Task[Any], scores: Scores) -> list[int]:
    """Settings from best to worst. Ties go to the earlier.

    Those with diverged members come after the others, and those that halving stopped last, the earliest at the end.
    """
    values = selecting_values(task, scores) * (1 if task.config.metrics()[task.study.select] == "min" else -1)
    work = np.nan_to_num(scores.stopped_at, nan=np.inf)
    return list(np.lexsort((values, diverged_counts(task, scores) > 0, np.isnan(values), -work)).tolist())


class Comparison(NamedTuple):
    differences: list[Estimate]  # For each setting, from the winner. NaN if it was stopped, or a member diverged.
    tied: list[int]  # The other settings that cannot be told from the winner, from the best down.
    headline: list[str]


def compare_with_winner(task: Task[Any], scores: Scores, order: list[int], paired: PairedScores) -> Comparison:
    whole = np.isnan(scores.stopped_at) & (diverged_counts(task, scores) == 0)
    values, select = np.where(whole, selecting_values(task, scores), np.nan), task.study.select
    own = [task.bounds(setting).get(select, Bounds()) for setting in order]
    bounds = Bounds(min(low for low, _ in own), max(high for _, high in own))
    found = differences.from_winner(values, paired, order[0], bounds)
    others = [index for index in order[1:] if not np.isnan(found[index].value)]
    labels = [task.settings[index].label for index in others]
    headline = [differences.in_words(labels, [found[i] for i in others], paired.over, "setting")] if others else []
    return Comparison(found, [index for index in others if differences.covers_zero(found[index])], headline)


def swept_keys(task: Task[Any]) -> list[str]:
    return list(dict.fromkeys(name for setting in task.settings for name in setting.swept))


def _swept_columns(task: Task[Any]) -> dict[str, Array]:
    def cell(value: Any) -> str:
        return value if isinstance(value, str) else text.inline(value)

    return {name: np.array([cell(s.swept.get(name, "")) for s in task.settings], object) for name in swept_keys(task)}


def write_tables(
    task: Task[Any], scores: Scores, order: list[int], comparison: Comparison, further: dict[str, float], folder: Path
) -> None:
    """further: metrics that only the best setting has."""
    swept = _swept_columns(task)
    results: dict[str, Array] = {}
    for name in dict.fromkeys(name for found in scores.settings for name in found):
        results |= with_interval(name, np.array([found.get(name, _NONE) for found in scores.settings]).T)
    for name, value in further.items():
        results[name] = np.where(np.arange(len(order)) == order[0], value, np.nan)
    results |= with_interval("difference", np.array(comparison.differences).T) | {"stopped_at": scores.stopped_at}
    results |= {"diverged": diverged_counts(task, scores), "rank": np.argsort(order) + 1}
    write_csv(folder / "results.csv", [(None, swept | results)])

    settings, seeds, folds = zip(*task.members, strict=True)
    members = {name: cells[list(settings)] for name, cells in swept.items()}
    members |= {"seed": np.array(seeds), "fold": np.array(["" if fold is None else str(fold) for fold in folds])}
    members |= scores.members | {"diverged": scores.diverged.astype(int), "setting": np.array(settings)}
    write_csv(folder / "members.csv", [(None, members)])


def ranked_table(
    task: Task[Any], scores: Scores, order: list[int], comparison: Comparison, shown: list[str]
) -> TextTable:
    """The ranked table, as people read it."""
    select, swept, diverged = task.study.select, swept_keys(task), diverged_counts(task, scores)
    others = [name for name in shown if name != select and any(name in found for found in scores.settings)]
    rows = []
    for position, index in enumerate(order[:200], 1):
        found, setting = scores.settings[index], task.settings[index]
        value, low, high = found.get(select, _NONE)
        row = [str(position), *(setting.shown(name) for name in swept), number(value)]
        row.append(f"{number(low)} to {number(high)}" if low == low else "–")
        if not np.isnan(share := scores.stopped_at[index]):
            row.append(f"stopped at {100 * share:.3g}%")
        elif len(order) > 1:
            row.append("best" if position == 1 else differences.cell(comparison.differences[index]))
        row += [number(found.get(name, _NONE).value) for name in others]
        rows.append([*row, str(diverged[index])] if diverged.any() else row)
    header = ["rank", *swept, select, "95% interval", *["difference"] * (len(order) > 1), *others]
    header += ["diverged"] if diverged.any() else []
    notes = {
        f"A difference is the setting's {select} less the best's, with its paired 95% interval.": len(order) > 1,
        f"{differences.TIED_MARK} marks those that cannot be told from the best.": bool(comparison.tied),
        "A stopped setting has the scores of that share of its work.": not np.isnan(scores.stopped_at).all(),
        f"results.csv has all {len(order):,} settings.": len(order) > len(rows),
    }
    caption = " ".join(note for note, applies in notes.items() if applies)
    return TextTable(name="ranking", title="Ranked settings", header=header, rows=rows, caption=caption)
