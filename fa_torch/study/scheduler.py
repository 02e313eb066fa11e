"""Advance stacks to their end, with checkpoints, live curves, and a clean stop on a signal."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from fa_torch.arrays import State
from fa_torch.devices import describe
from fa_torch.errors import Interrupted, OutOfTime, UserError
from fa_torch.study.checkpoints import Checkpoints, Plan, halves
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.curve_writer import CurveWriter
from fa_torch.study.progress import ProgressListener
from fa_torch.study.results import StackResult
from fa_torch.study.signals import Signals
from fa_torch.study.task import Stack

_CURVE_SECONDS = 2.0
Build = Callable[[list[int]], Stack]


class StackScheduler:
    def __init__(self, folder: Path, checkpoint_seconds: float, listener: ProgressListener, ranks: Ranks) -> None:
        """ranks: those that advance every stack together. Only the first writes."""
        self._folder, self._checkpoint_seconds = folder, checkpoint_seconds
        self._listener, self._ranks = listener, ranks
        self._checkpoints, self._signals = Checkpoints(folder), Signals()
        self._unsaved: dict[str, StackResult] = {}  # A study that ends within one interval never writes these.
        self._saved_at = self._logged_at = time.monotonic()
        self._curve_writer: CurveWriter | None = None
        self.devices: dict[str, str] = {}
        self.deadline = math.inf  # After this time on the monotonic clock, training ends with OutOfTime.

    def train(self, title: str, stacks: Plan, build: Build, curve_writer: CurveWriter | None) -> list[StackResult]:
        """Finish these stacks, taking from the checkpoints whatever they hold."""
        self._listener.begin(title, sum(map(len, stacks.values())))
        self._curve_writer = curve_writer if self._ranks.is_main else None
        with self._signals.caught():
            finished = [part for stack in stacks.items() for part in self._finish_or_split(*stack, build)]
            self._save_or_stop(None)
        return finished

    def train_extra(self, name: str, build: Callable[[], Stack]) -> State:
        """Finish a stack that is not in the plan, such as the winner's refit."""
        self._listener.begin(name, 1)
        self._curve_writer = None
        with self._signals.caught():
            finished = self._finish(name, [], build)
            self._save_or_stop(None)
        self.devices[name] = finished.device
        return finished.outcome

    def _finish_or_split(self, name: str, members: list[int], build: Build) -> list[StackResult]:
        if not self._checkpoints.was_split(name):
            try:
                return [self._finish(name, members, lambda: build(members))]
            except torch.OutOfMemoryError:
                if len(members) == 1 or self._ranks.size > 1:
                    advice = "Use a smaller model or batch, or device: cpu."
                    raise UserError(f"one member does not fit in the GPU's memory. {advice}") from None
            torch.cuda.empty_cache()
            if self._curve_writer:
                self._curve_writer.forget(name)
            self._checkpoints.split(name)
        return [part for half in halves(name, members) for part in self._finish_or_split(*half, build)]

    def _finish(self, name: str, members: list[int], build: Callable[[], Stack]) -> StackResult:
        finished = self._checkpoints.finished(name)
        if finished is None:
            stack = build()
            self._checkpoints.restore(name, stack)
            self._ranks.barrier()  # No rank may read a checkpoint that rank 0 writes from here on.
            while stack.progress < 1:
                self._save_or_stop((name, stack))
                if self.deadline < math.inf and self._ranks.maximum(time.monotonic() > self.deadline):
                    raise OutOfTime
                stack.advance()
                self._listener.advance(name, stack.progress * max(1, len(members)))
                if self._curve_writer and time.monotonic() - self._logged_at > _CURVE_SECONDS:
                    self._curve_writer.observe(name, members, stack.curves())
                    self._logged_at = time.monotonic()
            finished = StackResult(members, stack.outcome(), stack.curves(), describe(stack.device), stack.engine)
            self._unsaved[name] = finished
        if self._curve_writer and self._curve_writer.is_final:
            self._curve_writer.observe(name, members, finished.curves)
        self._listener.advance(name, max(1, len(members)))
        return finished

    def _save_or_stop(self, current: tuple[str, Stack] | None) -> None:
        """Between two slices: save if it is time to, and stop if asked to."""
        stop = self._ranks.maximum(self._signals.received)
        if stop or time.monotonic() - self._saved_at >= self._checkpoint_seconds:
            self.save()
            if current and self._ranks.is_main:
                self._checkpoints.save_state(current[0], current[1].state(), current[1].progress)
            self._saved_at = time.monotonic()
        if stop:
            self._ranks.barrier()  # torchrun kills rank 0 soon after any other rank has left.
            raise Interrupted(stop, self._folder)

    def save(self) -> None:
        """Write the outcomes that are only in memory."""
        for name in list(self._unsaved):
            if self._ranks.is_main:
                self._checkpoints.save_finished(name, self._unsaved[name])
            del self._unsaved[name]
