"""`search.minutes`: train a study of two settings, and grow it for as long as the time allows.

The last study that was finished in time is the result. Its config has no time budget, so it can be repeated exactly.
"""

import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fa_torch import limits
from fa_torch.config import keys
from fa_torch.config.section import TaskConfig
from fa_torch.config.study import Study, read_study
from fa_torch.config.sweep import is_sampled, read_grids
from fa_torch.errors import OutOfTime, UserError
from fa_torch.seeds import generator
from fa_torch.storage.files import interpreting, read_json, write_json
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.halving import RaceResult, race
from fa_torch.study.stages import Stages
from fa_torch.study.task import Task

_FIRST_SIZE = 2  # Even the smallest study chooses among settings, and so holds out the same test rows as the largest.
_LEAST_GROWTH, _MOST_GROWTH = 1.02, 8  # From one size to the next.
_PLANNED_SHARE = 0.8  # Of the time left, as estimates are rough.
_PROBE_SHARE = 0.02  # Of the budget, for timing the first study's stacks.
_REPORT_SECONDS, _SECONDS_PER_SETTING, _SECONDS_PER_MEMBER = 3.0, 2e-3, 2e-5  # To write the results.
_REMEDY = "Delete that file and train again: the time budget then starts anew."


@dataclass
class _Progress:
    """The decisions so far, which a resumed run repeats."""

    sizes: list[int]  # Of each study in turn. Unless `closed`, the last is not finished.
    lengths: dict[str, int]  # Keys such as fit.epochs, if they had to be lowered.
    refit_seconds: float
    spent: float = 0.0
    closed: bool = False


def _is_sampled(study: Study[Any]) -> bool:
    return any(map(is_sampled, read_grids(type(study.config), study.resolved.get("sweep"), Path())))


def _largest_size(study: Study[Any]) -> int:
    return study.config.search.samples or limits.SETTINGS if _is_sampled(study) else len(study.settings)


def sized(study: Study[Any], size: int, lengths: dict[str, int]) -> Study[Any]:
    """The study without its time budget, and with this many samples, or this many of its grid's settings."""
    schema: type[TaskConfig] = type(study.config)
    changes = {"search.minutes": "null", **lengths}
    tree = dict(study.resolved)
    if _is_sampled(study):
        changes["search.samples"] = size
    elif size < len(study.settings):
        chosen = sorted(generator(study.config.seed, "grid").permutation(len(study.settings))[:size].tolist())
        settings = [study.settings[index] for index in chosen]
        idle = set.intersection(*(set(keys.idle_keys(own.config, own.config.unused())) for own in settings))
        shared = keys.flatten(schema, {name: value for name, value in tree.items() if name != "sweep"})
        tree = keys.unflatten(schema, {k: v for k, v in shared.items() if keys.owner(schema, k) not in idle})
        tree["sweep"] = [{name: [value] for name, value in own.swept.items()} for own in settings]
        changes = {name: value for name, value in changes.items() if name not in idle}
    return replace(read_study(tree, [f"{name}={value}" for name, value in changes.items()]), name=study.name)


def _estimate_seconds(task: Task[Any], probe_seconds: float) -> tuple[float, float]:
    """To train the whole study, and then to refit its winner, judged by the first steps of each stack."""
    training = refit = 0.0
    for members in (stacks := task.plan(1)):
        stack = task.build(members)
        stack.advance()  # This may compile a kernel.
        began, before = time.monotonic(), stack.progress
        while stack.progress < 1 and time.monotonic() - began < probe_seconds / len(stacks):
            stack.advance()
        seconds = (time.monotonic() - began) / max(stack.progress - before, 1e-9) if before < 1 else 0.0
        one_member = seconds * min(1, torch.get_num_threads() / len(members))
        training, refit = training + seconds, max(refit, task.refit_members * one_member)
    return training, refit


def _begin(task: Task[Any], ends_at: float) -> _Progress:
    """If even the first study would take too long, its members train for fewer epochs, rounds or steps."""
    size = min(_FIRST_SIZE, _largest_size(task.study))
    first = task.remade(sized(task.study, size, {}))
    training, refit = _estimate_seconds(first, _PROBE_SHARE * 60 * task.config.search.minutes)
    scale = _PLANNED_SHARE * (ends_at - time.monotonic() - _REPORT_SECONDS) / max(training + refit, 1e-9)
    if scale >= 1 or training == 0:
        return _Progress([size], {}, refit)
    shared = {name: task.study.identity.get(name) for name in task.length_keys}
    lengths = {name: max(1, int(value * scale)) for name, value in shared.items() if value}
    return _Progress([size], lengths, refit * max(0, scale))


def _closing_seconds(result: RaceResult) -> float:
    """To write the results, apart from what takes the same time for a study of any size."""
    return _SECONDS_PER_SETTING * len(result.task.settings) + _SECONDS_PER_MEMBER * len(result.wanted)


class TimeBudget:
    """Rank 0 decides by its clock, and every rank follows."""

    def __init__(self, task: Task[Any], stages: Stages, folder: Path, ranks: Ranks, started: float) -> None:
        self._task, self._stages, self._ranks = task, stages, ranks
        self._path, budget = folder / "checkpoints" / "time_budget.json", 60 * task.config.search.minutes
        self._progress = ranks.from_main(lambda: self._saved() or _begin(task, started + budget))
        self._started = started - self._progress.spent
        self._ends_at = self._started + budget - _REPORT_SECONDS - self._progress.refit_seconds
        self._save()

    def _saved(self) -> _Progress | None:
        with interpreting(self._path, _REMEDY):
            return _Progress(**read_json(self._path, remedy=_REMEDY)["progress"]) if self._path.is_file() else None

    def _save(self) -> None:
        self._progress.spent = time.monotonic() - self._started
        if self._ranks.is_main:
            write_json(self._path, {"format": 1, "progress": asdict(self._progress)})

    def _sized_task(self, size: int) -> Task[Any]:
        task = self._task.remade(sized(self._task.study, size, self._progress.lengths))
        task.data_parallel = self._task.data_parallel
        return task

    def _larger_task(self, size: int, smaller: Task[Any]) -> Task[Any] | None:
        """None if the sweep has no more settings, or they would pass a limit or not fit in memory."""
        larger = None
        with suppress(UserError):
            larger = self._sized_task(size)
        failed = larger is None or len(larger.settings) == len(smaller.settings)
        return None if self._ranks.maximum(failed) else larger

    def _next_size(self, result: RaceResult, setup_seconds: float, training_seconds: float) -> int:
        """The size that the time allows, given what the latest study took."""
        before, size = [0, *self._progress.sizes][-2:]
        reused = float(np.mean([result.task.is_reusable(stack) for stack in result.stacks]))
        seconds_each = training_seconds / (size - reused * before) + _closing_seconds(result) / size
        left = self._ends_at - time.monotonic() - setup_seconds - reused * _closing_seconds(result)
        affordable = int(reused * size + _PLANNED_SHARE * left / seconds_each)
        return min(affordable, _MOST_GROWTH * size, _largest_size(self._task.study))

    def race(self) -> RaceResult:
        try:
            return self._grow()
        finally:  # After a stop too, so that the resumed run knows how much time is left.
            self._save()

    def _grow(self) -> RaceResult:
        progress, scheduler, began = self._progress, self._stages.scheduler, time.monotonic()
        task = self._sized_task(progress.sizes[0])
        ready, result = time.monotonic(), race(task, self._stages)
        for index in count(1):
            if index == len(progress.sizes) and not progress.closed:
                size = self._ranks.from_main(partial(self._next_size, result, ready - began, time.monotonic() - ready))
                progress.sizes += [size] if size > _LEAST_GROWTH * progress.sizes[-1] else []
                self._save()
            began = time.monotonic()
            if index == len(progress.sizes) or not (larger := self._larger_task(progress.sizes[index], result.task)):
                break
            if index == len(progress.sizes) - 1 and not progress.closed:
                growth = progress.sizes[index] / progress.sizes[index - 1]
                scheduler.deadline = self._ends_at - growth * _closing_seconds(result)
            self._stages.trained.forget_unusable(larger)
            try:
                ready, result = time.monotonic(), race(larger, self._stages)
            except OutOfTime:
                break
        progress.sizes, progress.closed, scheduler.deadline = progress.sizes[:index], True, math.inf
        return result

    def describe(self) -> list[str]:
        """For the headline."""
        study, size = self._task.study, self._progress.sizes[-1]
        done = [f"{size:,} samples" if _is_sampled(study) else f"{size:,} of {len(study.settings):,} settings"]
        done += [f"{name} lowered to {value:,}" for name, value in self._progress.lengths.items()]
        return [f"search.minutes allowed {', with '.join(done)}. config.yaml repeats this run without a time budget."]
