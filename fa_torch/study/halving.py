"""Successive halving: train every setting a little, and go on only with those that may still win."""

from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.stages import Stages
from fa_torch.study.task import Rung, Task
from fa_torch.study.trained import Wanted

_CONFIDENCE = 0.95  # One-sided, that a setting is worse than the last to go on.


class RaceResult(NamedTuple):
    task: Task[Any]
    wanted: Wanted  # How far each member came. One that never started is absent.
    stacks: list[StackResult]  # Of `task.only(sorted(wanted))`.
    stopped_at: Array  # As in `Scores`.


def rung_shares(n_settings: int, factor: int | None) -> list[float]:
    """The share of a setting's full work after which each cut comes. About `factor` settings are left by the last."""
    if factor is None or n_settings < 2:
        return []
    n_cuts = next(cuts for cuts in count(1) if factor ** (cuts + 2) > n_settings)
    return [float(factor) ** -power for power in range(n_cuts, 0, -1)]


def survivors(losses: Array, members: Array, n_best: int) -> Array:
    """Flag the n_best settings, and those that cannot be told from the last of them, which is the cut.

    losses: (S,) lower is better, and NaN is worst. members: (S, R) each one's loss on the R seeds and folds they share.

    A first rung has too few replicates for each pair's own t test. So the variance is pooled over the settings up to
    the cut, as in a two-way analysis of variance. A setting whose own differences vary more than that must also
    be behind by more than its own standard error.
    """
    from scipy.special import stdtrit

    order = np.argsort(losses, kind="stable")
    cut, n_replicates = order[min(n_best, int(np.isfinite(losses).sum())) - 1], members.shape[1]
    if not np.isfinite(losses[cut]):
        return np.ones(len(losses), dtype=bool)
    margin: Array | float = 0.0
    if n_replicates > 1:
        with np.errstate(all="ignore"):
            best = members[[index for index in order[: max(2, n_best)] if np.isfinite(losses[index])]]
            residuals = best - best.mean(axis=0) - best.mean(axis=1, keepdims=True) + best.mean()
            freedom = (len(best) - 1) * (n_replicates - 1)
            pooled = 2 * np.square(residuals).sum() / freedom * stdtrit(freedom, _CONFIDENCE) ** 2
            margin = np.sqrt(np.maximum(pooled, (members - members[cut]).var(axis=1, ddof=1)) / n_replicates)
    kept: Array = np.isfinite(losses) & ~(losses - losses[cut] > margin)
    return kept


def _losers(part: Task[Any], scores: Scores, settings: list[int], factor: int) -> list[int]:
    """Of these settings, which have done the same work. part: the task with the members that have been trained."""
    select, members = part.study.select, part.members_by_setting()
    sign = 1 if part.config.metrics()[select] == "min" else -1
    own = np.array([members[setting] for setting in settings])
    losses = np.array([sign * scores.settings[setting][select].value for setting in settings])
    losses[scores.diverged[own].any(axis=1)] = np.nan
    kept = survivors(losses, sign * scores.members[select][own], -(-len(settings) // factor))
    return [setting for setting, flag in zip(settings, kept, strict=True) if not flag]


def _wanted(members: list[Array], rungs: dict[int, Rung]) -> Wanted:
    return {
        index: rung.stop for setting, rung in rungs.items() for index in members[setting][: rung.n_members].tolist()
    }


def first_stage(task: Task[Any]) -> Wanted:
    """What `race` trains first."""
    if not (shares := rung_shares(len(task.settings), task.config.search.halving)):
        return dict.fromkeys(range(len(task.members)))
    members = task.members_by_setting()
    return _wanted(members, {setting: task.rung(setting, len(own), shares[0]) for setting, own in enumerate(members)})


def race(task: Task[Any], stages: Stages) -> RaceResult:
    """Train the study, with halving if it asks for that. Every rank comes to the same decisions."""
    members, factor, wanted = task.members_by_setting(), task.config.search.halving, Wanted()
    stopped_at, reached = np.full(len(members), np.nan), np.zeros(len(members))
    for number, share in enumerate(rung_shares(len(members), factor), 1):
        racing = np.flatnonzero(np.isnan(stopped_at)).tolist()
        rungs = {setting: task.rung(setting, len(members[setting]), share) for setting in racing}
        wanted |= _wanted(members, rungs)
        stages.train(task, wanted, f"rung {number}")
        # Only like is compared with like: an exact fit would beat any network that has barely begun.
        groups = defaultdict(list)
        for setting, rung in rungs.items():
            if reached[setting] < rung.share < 1:
                groups[rung.n_members, rung.stop is None].append(setting)
            reached[setting] = rung.share
        if groups and factor:
            scores = (part := task.only(sorted(wanted))).score(stages.results(task, wanted))
            losers = [setting for group in groups.values() for setting in _losers(part, scores, group, factor)]
            stopped_at[losers] = reached[losers]
    for setting in np.flatnonzero(np.isnan(stopped_at)).tolist():
        wanted |= dict.fromkeys(members[setting].tolist())
    stages.train(task, wanted, "training")
    return RaceResult(task, wanted, stages.results(task, wanted), stopped_at)


def describe(result: RaceResult) -> list[str]:
    """For the headline."""
    if result.task.config.search.halving is None or len(result.stopped_at) < 2:
        return []
    if not (stopped := np.isfinite(result.stopped_at)).any():
        task, members = result.task, result.task.members_by_setting()
        if all(task.rung(setting, len(own), 0).share == 1 for setting, own in enumerate(members)):
            return ["Halving stopped no setting: they race by seeds, folds or epochs, and have too few of those."]
        return ["Halving stopped no setting, because none could be told from the best."]
    work, share = np.where(stopped, result.stopped_at, 1).mean(), f"{stopped.sum():,} of {len(stopped):,} settings"
    return [f"Halving stopped {share} early, and did {work:.0%} of the full work."]
