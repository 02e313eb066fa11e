"""Successive halving: train every setting a little, and go on only with those that may still win."""

import math
from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.stages import Stages
from fa_torch.study.task import Rung, Task
from fa_torch.study.trained import Wanted

_CONFIDENCE = 0.9  # One-sided, that a setting is worse than the last one kept.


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


def _losers(part: Task[Any], scores: Scores, settings: list[int], n_best: int) -> list[int]:
    """Of these settings, which have done the same work. part: the task with the members that have been trained."""
    select, members = part.study.select, part.members_by_setting()
    sign = 1 if part.config.metrics()[select] == "min" else -1
    own = np.array([members[setting] for setting in settings])
    losses = np.array([sign * scores.settings[setting][select].value for setting in settings])
    losses[scores.diverged[own].any(axis=1)] = np.nan
    kept = survivors(losses, sign * scores.members[select][own], n_best)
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


class _Race:
    def __init__(self, task: Task[Any], stages: Stages) -> None:
        self._task, self._stages, self._members = task, stages, task.members_by_setting()
        self._wanted, self._stopped_at = Wanted(), np.full(len(self._members), np.nan)
        self._reached = np.zeros(len(self._members))  # The share of its work at which each was last compared.
        self._n_cuts = np.zeros(len(self._members), dtype=int)

    def cut(self, share: float, factor: int, title: str, only_ties: bool = False) -> None:
        """Train to this share, and stop the losers. only_ties: retest those that the last cut kept as ties."""
        rungs = [self._task.rung(setting, len(own), share) for setting, own in enumerate(self._members)]
        # Compare only settings with equal work: an exact fit would beat any barely trained network.
        groups = defaultdict(list)
        for setting, rung in enumerate(rungs):
            groups[rung.n_members, rung.stop is None].append(setting)
        contests = []
        for group in groups.values():
            racing = [s for s in group if np.isnan(self._stopped_at[s]) and self._reached[s] < rungs[s].share < 1]
            self._n_cuts[racing] += not only_ties
            n_best = math.ceil(len(group) / factor ** int(self._n_cuts[racing].max(initial=0)))
            contests += [(racing, n_best)] if len(racing) > n_best else []
        racing_now = _wanted(self._members, {s: rungs[s] for racing, _ in contests for s in racing})
        # The first rung is every setting's, so that a cluster's jobs can share it before anything is decided.
        self._wanted = self._wanted | racing_now if self._wanted else first_stage(self._task)
        self._stages.train(self._task, self._wanted, title)
        if not contests:
            return
        part = self._task.only(sorted(racing_now))
        scores = part.score(self._stages.results(self._task, racing_now))
        for racing, n_best in contests:
            self._reached[racing] = [rungs[setting].share for setting in racing]
            losers = _losers(part, scores, racing, n_best)
            self._stopped_at[losers] = self._reached[losers]

    def _in_full(self, settings: Array) -> Wanted:
        """Every member of these settings, trained to its end."""
        return dict.fromkeys(index for setting in settings for index in self._members[setting].tolist())

    def _all_diverged(self, settings: Array) -> bool:
        wanted = self._in_full(settings)
        part = self._task.only(sorted(wanted))
        diverged, members = part.score(self._stages.results(self._task, wanted)).diverged, part.members_by_setting()
        return all(diverged[members[setting]].any() for setting in settings)

    def finish(self) -> RaceResult:
        """Train the survivors to the end. If each of them diverges, those that were stopped last go on too."""
        while True:
            going = np.flatnonzero(np.isnan(self._stopped_at))
            self._wanted |= self._in_full(going)
            self._stages.train(self._task, self._wanted, "training")
            if len(going) == len(self._members) or not self._all_diverged(going):
                break
            self._stopped_at[self._stopped_at == np.nanmax(self._stopped_at)] = np.nan
        return RaceResult(self._task, self._wanted, self._stages.results(self._task, self._wanted), self._stopped_at)


def race(task: Task[Any], stages: Stages) -> RaceResult:
    """Train the study, with halving if it asks for that. Every rank comes to the same decisions."""
    state, factor = _Race(task, stages), task.config.search.halving
    for number, share in enumerate(rung_shares(len(task.settings), factor), 1):
        state.cut(share, factor, f"rung {number}")
        state.cut(share * math.sqrt(factor), factor, f"ties of rung {number}", only_ties=True)
    return state.finish()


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
