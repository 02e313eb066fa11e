"""Compare finished runs' best settings in pairs, from what their folders hold."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fa_torch.config import keys, text
from fa_torch.config.study import read_study
from fa_torch.storage.files import interpreting
from fa_torch.study import differences
from fa_torch.study.folder import Run, read_record
from fa_torch.study.intervals import Bounds, PairedScores, block_means

# A root or a ratio is not a mean over folds, and these rank models as the squared error does.
_PAIRED_AS = {"valid_rmse": "valid_mse", "valid_r2": "valid_mse"}
_SAME_SPLITS = " On one table, give both the same seed, validation.folds and validation.test_fraction."
_SHARES = ("accuracy", "auc", "precision", "recall")  # The ends of the names of metrics that lie in [0, 1].


class _Unpaired(Exception):
    """Why a run has no scores to pair, as the rest of a sentence about it."""


class _Scored(NamedTuple):
    scores: pd.Series  # By fold, seed or block of rows.
    unit: str
    conditions: dict[str, Any]  # What paired runs must share, by the words for it.
    cross_validated: bool = False


class RunDifferences(NamedTuple):
    sentences: list[str]
    row: list[str]  # A title, and a cell for each run. Empty if no runs could be paired.


def _best_members(run: Run) -> pd.DataFrame:
    members = run.members[run.members["setting"] == run.summary["best"]["index"]]
    if members["diverged"].any():
        raise _Unpaired("has members that diverged")
    return members


def _over_folds(run: Run, metric: str) -> _Scored:
    if not metric.startswith("valid_") or not (run.path / "out_of_fold.csv").is_file():
        raise _Unpaired("was not selected by cross-validation")
    members, table = _best_members(run), pd.read_csv(run.path / "out_of_fold.csv", keep_default_na=False)
    actual = table.filter(regex="^actual")
    conditions = {"rows": table["row"].tolist(), "targets": actual.to_numpy().tolist(), "folds": table["fold"].tolist()}
    if members["fold"].isna().all():  # Leave-one-out in closed form has one member.
        scores = np.square(actual.to_numpy() - table.filter(regex="^prediction").to_numpy()).mean(axis=1)
    else:
        scores = members.groupby("fold")[metric].mean().to_numpy()
    unit = f"{len(scores):,} {'rows' if len(scores) == len(table) else 'folds'}"
    return _Scored(pd.Series(block_means(scores)), unit, conditions, cross_validated=True)


def _over_rows(run: Run, metric: str) -> _Scored:
    blocks = pd.read_csv(path) if (path := run.path / "blocks.csv").is_file() else pd.DataFrame()
    if metric not in blocks:
        raise _Unpaired(f"keeps no {metric} for each row, which a run of an earlier version never does")
    logged = run.summary["logged"]
    return _Scored(
        blocks[metric], f"{logged['rows']:,} logged rounds", {"log": [logged["rows"], logged["reward"]["value"]]}
    )


def _over_seeds(run: Run, metric: str) -> _Scored:
    if len(members := _best_members(run)) < 2:
        raise _Unpaired("has one seed")
    values = read_study(run.path / "config.yaml").settings[run.summary["best"]["index"]].values()
    conditions = {name: text.inline(v) for name, v in values.items() if keys.within(name, "env") or name == "rounds"}
    return _Scored(members.set_index("seed")[metric], "", conditions | {"data": read_record(run.path)[0]["data"]})


def _read(run: Run, metric: str) -> _Scored:
    if metric not in run.summary["best"]["metrics"]:
        raise _Unpaired(f"has no {metric}")
    with interpreting(run.path):
        read = {"offpolicy": _over_rows, "bandit": _over_seeds, "td": _over_seeds}.get(run.summary["task"], _over_folds)
        return read(run, metric)


def _pairable(runs: Sequence[Run], metric: str) -> tuple[dict[int, _Scored], list[str]]:
    """The scores of the most runs that were scored alike, by their places, and why each other run is left out."""
    scored, reasons = dict[int, _Scored](), list[str]()
    for place, run in enumerate(runs):
        try:
            scored[place] = _read(run, metric)
        except _Unpaired as why:
            reasons.append(f"{run.path} cannot be compared in pairs: it {why}.")
    alike = {a: next(b for b in scored if scored[b].conditions == scored[a].conditions) for a in scored}
    for first, _ in Counter(alike.values()).most_common(1):
        wanted = scored[first].conditions
        for place in (place for place in alike if alike[place] != first):
            own = scored.pop(place).conditions
            what = next(name for name in wanted | own if own.get(name) != wanted.get(name))
            pair = f"{runs[place].path} cannot be compared in pairs with {runs[first].path}"
            reasons.append(f"{pair}: they differ in their {what}.{_SAME_SPLITS if what in ('rows', 'folds') else ''}")
    return scored, reasons


def compare_in_pairs(runs: Sequence[Run]) -> RunDifferences:
    """By the metric that the first run selects by."""
    metric = _PAIRED_AS.get(runs[0].summary["select"], runs[0].summary["select"])
    scored, reasons = _pairable(runs, metric)
    if len(scored) < 2:
        return RunDifferences(reasons, [])
    table = pd.concat({place: own.scores for place, own in scored.items()}, axis=1, join="inner")
    if len(table) < 2:
        return RunDifferences([*reasons, "The runs cannot be compared in pairs: they share fewer than two seeds."], [])
    first = next(iter(scored.values()))
    paired = PairedScores(table.to_numpy(float).T, first.unit or f"{len(table):,} seeds", first.cross_validated)
    stated = [runs[place].summary["best"]["metrics"][metric] for place in scored]
    values = np.array(stated if first.unit else table.mean())  # Runs may share only some of their seeds.
    lowest_wins = read_study(runs[0].path / "config.yaml").config.metrics()[metric] == "min"
    winner, *others = np.argsort(values if lowest_wins else -values, kind="stable").tolist()
    found = differences.from_winner(values, paired, winner, Bounds(0, 1) if metric.endswith(_SHARES) else Bounds())
    names = [str(runs[place].path) for place in scored]
    verdict = differences.in_words([names[at] for at in others], [found[at] for at in others], paired.over, "run")
    cells = {place: "best" if at == winner else differences.cell(found[at]) for at, place in enumerate(scored)}
    row = [f"{metric} less the best's", *(cells.get(place, "–") for place in range(len(runs)))]
    return RunDifferences([f"By {metric}, the best run is {names[winner]}. {verdict}", *reasons], row)
