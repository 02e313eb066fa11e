"""Which rows each member reads at each step. The order follows from the seed and the epoch alone."""

import time
from collections.abc import Sequence
from copy import copy
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.jit.decorators import jit_kernel
from fa_torch.jit.streams import shuffle, stream_keys
from fa_torch.jit.threads import parallel_for
from fa_torch.training.engines.base import Engine, StateDict, Tables
from fa_torch.training.schedules import Schedules

SLICE_SECONDS = 0.25  # Of one call to an engine, so that signals and checkpoints never wait long.
_SLICE_GROWTH = 8  # Largest ratio of a slice's steps to the last slice's.
_PLANNED_ROWS = 2**22  # Row numbers written ahead at once, on a CPU and
_PLANNED_GPU_ROWS = 2**25  # on a GPU.
Split = Literal["train", "held_out", "valid"]


class RowCounts(NamedTuple):
    """(M,) each. A member's table has its rows in this order."""

    train: Array
    held_out: Array  # Taken from the training rows, for early stopping.
    valid: Array


class BatchPlan(NamedTuple):
    shuffled: bool
    steps_per_epoch: int
    fewest_rows: int  # A smaller last batch is left out.


class MemberGroups(NamedTuple):
    """Members with one seed, number of rows and schedule read their rows in one order, so the host plans it once."""

    firsts: Array  # (U,) a member of each group.
    group: Array  # (M,) each member's.
    factors: Schedules  # Each group's, for an lr of 1.
    lr: Tensor  # (M, 1), on the device.


@jit_kernel
def fill_batches(
    start: int, stop: int, counts: Array, keys: Array, plan: BatchPlan, first: int, rows: Array, own_step: Array
) -> None:
    """Write the stack's steps first ... first + S - 1 into rows, (M, S, B), padded with -1.

    counts: (M,) rows per member. A member with fewer rows than others idles at the end of each epoch,
    so own_step, (M, S), is how many steps it has taken by then.
    """
    size = rows.shape[2]
    for m in range(start, stop):
        order = np.empty(counts[m], np.int32)
        for s in range(rows.shape[1]):
            epoch, place = divmod(first + s, plan.steps_per_epoch)
            if s == 0 or place == 0:
                for i in range(len(order)):
                    order[i] = i
                if plan.shuffled and size < len(order):
                    shuffle(order, keys[m], epoch)
            left = len(order) - place * size
            for i in range(size):
                rows[m, s, i] = order[place * size + i] if i < left and left >= plan.fewest_rows else -1
            own_step[m, s] = epoch * ((len(order) + size - plan.fewest_rows) // size) + place


class TableBatches:
    """Feeds an engine minibatches of rows that are in memory, many steps at a time."""

    def __init__(
        self,
        tables: Tables,
        counts: RowCounts,
        fits: Sequence[FitConfig],
        seeds: Sequence[int],
        fewest_rows: int = 1,
    ) -> None:
        """fits and seeds: each member's."""
        self.tables, self.counts, self._fits = tables, counts, fits
        most = int(counts.train.max())
        self._size = most if fits[0].batch_size == "full" else min(most, fits[0].batch_size * fits[0].accumulate)
        self._plan = BatchPlan(fits[0].shuffle, -(-most // self._size), fewest_rows)
        self._keys, self._device = stream_keys(seeds, "order"), tables.source.device
        self._make_schedules()
        self._measured_step_seconds = 0.0
        self.step = 0

    def _make_schedules(self) -> None:
        own_steps = (self.counts.train + self._size - self._plan.fewest_rows) // self._size
        self._horizon = own_steps * self._fits[0].epochs
        self._schedules = Schedules(self._fits, self._horizon)
        # A CPU's cores plan for their own members in less time than it would take to copy a shared plan.
        self._groups = None if self._device.type == "cpu" else self._group_members()

    def _group_members(self) -> MemberGroups:
        schedules = [(fit.schedule, fit.stage_steps) for fit in self._fits]
        numbers: dict[object, int] = {}
        kinds = zip(self._keys.tolist(), self.counts.train.tolist(), schedules, strict=True)
        group = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds])
        firsts = np.unique(group, return_index=True)[1]
        factors = Schedules([self._fits[m].model_copy(update={"lr": 1.0}) for m in firsts], self._horizon[firsts])
        return MemberGroups(firsts, group, factors, self._send(np.array([[fit.lr] for fit in self._fits], float)))

    def _send(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def subset(self, members: list[int]) -> Self:
        kept = copy(self)
        kept.tables = self.tables._replace(source=self.tables.source[members])
        kept.counts = RowCounts(*(counts[members] for counts in self.counts))
        kept._fits, kept._keys = [self._fits[m] for m in members], self._keys[members]
        kept._make_schedules()
        return kept

    @property
    def epochs_done(self) -> float:
        return self.step / self._plan.steps_per_epoch

    def go_to_epoch(self, epoch: int) -> None:
        self.step = epoch * self._plan.steps_per_epoch

    def state_dict(self) -> StateDict:
        return {"step": torch.tensor([self.step])}

    def load_state_dict(self, state: StateDict) -> None:
        self.step = int(state["step"][0])

    def rows(self, split: Split, members: Array | bool = True, most: int | None = None) -> Tensor:
        """(M, n) each member's rows of one kind, padded with -1. Members that are not flagged have none."""
        train, held_out, _ = self.counts
        starts = {"train": 0 * train, "held_out": train, "valid": train + held_out}[split]
        return self.row_ranges(starts, getattr(self.counts, split).clip(max=most) * members)

    def row_ranges(self, starts: Array, counts: Array) -> Tensor:
        steps = np.arange(max(1, counts.max()), dtype=np.int32)
        starts, counts = starts[:, None].astype(np.int32), counts[:, None]
        if self._groups is None:  # NumPy wakes no threads.
            return torch.from_numpy(np.where(steps < counts, starts + steps, np.int32(-1)))
        places = self._send(steps)
        return torch.where(places < self._send(counts), self._send(starts) + places, -1)

    def _fill(self, counts: Array, keys: Array, schedules: Schedules, n_steps: int) -> tuple[Tensor, Tensor]:
        rows = np.empty((len(counts), n_steps, self._size), dtype=np.int32)
        own_step = np.empty(rows.shape[:2], dtype=np.int64)
        arguments = counts, keys, self._plan, self.step, rows, own_step
        parallel_for(lambda start, stop: fill_batches(start, stop, *arguments), len(rows), rows.size * 3e-9)
        return self._send(rows), self._send(schedules.at(own_step))

    def _next_steps(self, running: Array, n_steps: int) -> tuple[Tensor, Tensor]:
        """The rows and step sizes that `Engine.train` takes."""
        if (groups := self._groups) is None:
            return self._fill(self.counts.train * running, self._keys, self._schedules, n_steps)
        counts = self.counts.train[groups.firsts] * (np.bincount(groups.group, running) > 0)
        rows, factors = self._fill(counts, self._keys[groups.firsts], groups.factors, n_steps)
        group, stopped = self._send(groups.group), self._send(~running)
        return rows[group].masked_fill_(stopped[:, None, None], -1), groups.lr * factors[group]

    def train(self, engine: Engine, running: Array, until_epoch: int) -> bool:
        """Train the running members for a slice of time. Returns whether that epoch is now complete."""
        step_seconds, last = engine.step_seconds(self._size), until_epoch * self._plan.steps_per_epoch
        if not engine.work.data_parallel:  # Ranks must end their slices at the same step.
            step_seconds = self._measured_step_seconds or step_seconds
        planned_rows = _PLANNED_ROWS if self._device.type == "cpu" else _PLANNED_GPU_ROWS
        affordable = min(SLICE_SECONDS / step_seconds, planned_rows / (len(running) * self._size))
        n_steps, began = min(last - self.step, max(1, int(affordable))), time.perf_counter()
        engine.train(self.tables, *self._next_steps(running, n_steps))
        if engine.device.type != "cpu":  # So far the steps are only queued.
            torch.cuda.synchronize(engine.device)
        self.step += n_steps
        self._measured_step_seconds = max((time.perf_counter() - began) / n_steps, step_seconds / _SLICE_GROWTH)
        return self.step == last
