"""Advance stacks to their end, with checkpoints, live curves, and a clean stop on a signal."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fa_torch.arrays import State
from fa_torch.devices import describe
from fa_torch.errors import Interrupted, UserError
from fa_torch.study.checkpoints import Checkpoints, halves
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.curve_writer import CurveWriter
from fa_torch.study.progress import ProgressListener
from fa_torch.study.results import StackResult
from fa_torch.study.signals import Signals
from fa_torch.study.task import Stack, Task

_CURVE_SECONDS = 2.0


class StackScheduler:
    def __init__(
        self, task: Task[Any], folder: Path, curve_writer: CurveWriter, listener: ProgressListener, ranks: Ranks
    ) -> None:
        """ranks: those that advance every stack together. Only the first writes."""
        self._task, self._folder, self._ranks = task, folder, ranks
        self._curve_writer, self._listener = curve_writer, listener
        self._checkpoints, self._signals = Checkpoints(folder), Signals()
        self._unsaved: dict[str, StackResult] = {}  # A study that ends within one interval never writes these.
        self._saved_at = self._logged_at = time.monotonic()
        self.devices: dict[str, str] = {}

    def train(self, stacks: dict[str, list[int]]) -> list[StackResult]:
        """Finish these stacks of the plan, taking from the checkpoints whatever they hold."""
        self._listener.begin("training", sum(map(len, stacks.values())))
        with self._signals.caught():
            finished = [part for name, members in stacks.items() for part in self._finish_or_split(name, members)]
            self._save_or_stop(None)
        return finished

    def train_extra(self, name: str, build: Callable[[], Stack]) -> State:
        """Finish a stack that is not in the plan, such as the winner's refit."""
        self._listener.begin(name, 1)
        with self._signals.caught():
            finished = self._finish(name, [], build)
            self._save_or_stop(None)
        self.devices[name] = finished.device
        return finished.outcome

    def _finish_or_split(self, name: str, members: list[int]) -> list[StackResult]:
        if not self._checkpoints.was_split(name):
            try:
                return [self._finish(name, members, lambda: self._task.build(members))]
            except torch.OutOfMemoryError:
                if len(members) == 1 or self._ranks.size > 1:
                    advice = "Use a smaller model or batch, or device: cpu."
                    raise UserError(f"one member does not fit in the GPU's memory. {advice}") from None
            torch.cuda.empty_cache()
            self._curve_writer.forget(name)
            self._checkpoints.split(name)
        return [part for half in halves(name, members) for part in self._finish_or_split(*half)]

    def _finish(self, name: str, members: list[int], build: Callable[[], Stack]) -> StackResult:
        finished = self._checkpoints.finished(name)
        if finished is None:
            stack = build()
            self._checkpoints.restore(name, stack)
            self._ranks.barrier()  # No rank may read a checkpoint that rank 0 writes from here on.
            while stack.progress < 1:
                self._save_or_stop((name, stack))
                stack.advance()
                self._listener.advance(name, stack.progress * max(1, len(members)))
                if members and self._ranks.is_main and time.monotonic() - self._logged_at > _CURVE_SECONDS:
                    self._curve_writer.observe(name, members, stack.curves())
                    self._logged_at = time.monotonic()
            finished = StackResult(members, stack.outcome(), stack.curves(), describe(stack.device), stack.engine)
            self._unsaved[name] = finished
        if members and self._ranks.is_main:
            self._curve_writer.observe(name, members, finished.curves)
        self._listener.advance(name, max(1, len(members)))
        return finished

    def _save_or_stop(self, current: tuple[str, Stack] | None) -> None:
        """Between two slices: save if it is time to, and stop if asked to."""
        stop = self._ranks.maximum(self._signals.received)
        if stop or time.monotonic() - self._saved_at >= self._task.config.checkpoint_seconds:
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
