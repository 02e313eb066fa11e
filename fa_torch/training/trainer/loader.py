"""Feeds the `module` engine from a user's DataLoader, in one process or across ranks, and resumes within an epoch."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.errors import UserError
from fa_torch.storage.objects import from_bytes, to_bytes
from fa_torch.training import batches
from fa_torch.training.engines.base import Engine, StateDict
from fa_torch.training.engines.data_parallel import for_first_rank, from_all_ranks
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.inputs import Batch, fingerprint, tensors_in
from fa_torch.training.schedules import Schedules

_STEPS_ACROSS_RANKS = 50  # In a slice. Ranks must pause together, which their clocks cannot ensure.


class Loader:
    def __init__(self, source: Iterable[Any], as_batch: Callable[[Any], Batch], is_ours: bool) -> None:
        """is_ours: the Trainer made it, from a Dataset with a length."""
        self.source, self._as_batch, self.is_ours = source, as_batch, is_ours
        self.is_once_only = isinstance(source, Iterator)
        self._sampler = getattr(getattr(source, "batch_sampler", None), "sampler", getattr(source, "sampler", None))
        owned = (getattr(holder, "generator", None) for holder in (source, self._sampler))
        self._generators = [torch.default_generator, *(own for own in owned if isinstance(own, torch.Generator))]

    def __iter__(self) -> Iterator[Batch]:
        return map(self._as_batch, self.source)

    def length(self) -> int | None:
        try:
            return len(self.source) if isinstance(self.source, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            return None

    def random_state(self) -> list[Any]:
        """Of all that a sampler or a Dataset is likely to draw from."""
        name, keys, *rest = np.random.get_state()
        return [
            [own.get_state() for own in self._generators],
            random.getstate(),
            (name, np.asarray(keys).tolist(), *rest),
        ]

    def set_random_state(self, state: list[Any]) -> None:
        for generator, own in zip(self._generators, state[0], strict=False):
            generator.set_state(own)
        random.setstate(state[1])
        np.random.set_state(state[2])

    def peek(self) -> Batch | None:
        """The first batch, with no effect on what follows."""
        state, items = self.random_state(), iter(self.source)
        first = list(islice(items, 1))
        self.source = chain(first, items) if self.is_once_only else self.source
        self.set_random_state(state)
        return self._as_batch(first[0]) if first else None

    def start_workers(self) -> None:
        """Persistent workers draw a seed as they start, which a resumed run must not do again in a later epoch."""
        if getattr(self.source, "persistent_workers", False):
            self.peek()

    def _is_sharded(self, first: list[Batch]) -> bool:
        """Whether each rank reads other rows."""
        seen = from_all_ranks(first and fingerprint((first[0].inputs, first[0].targets)))
        return isinstance(self._sampler, DistributedSampler) or any(own != seen[0] for own in seen)

    def _may_be_time_first(self, batch: Batch) -> bool:
        """A user's collate_fn may put the rows along axis 1, as pad_sequence does by default."""
        source = self.source
        if not isinstance(source, DataLoader) or source.collate_fn is default_collate or not source.batch_size:
            return False
        inputs = [own for own in tensors_in(batch.inputs) if own.ndim > 1]
        return batch.n_rows != source.batch_size or any(own.shape[1] == source.batch_size for own in inputs)

    def for_training(self, epoch: int, device: torch.device | None) -> Iterator[Batch]:
        """device: where ranks exchange tensors, if several train together. Each then gets as many batches."""
        for sampler in (self._sampler, getattr(self.source, "batch_sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        if device is None:
            yield from self
            return
        self.set_random_state(from_all_ranks(self.random_state())[0])
        rest = iter(self)
        if not self._is_sharded(first := list(islice(rest, 1))):
            yield from (for_first_rank(own) if self._may_be_time_first(own) else own for own in chain(first, rest))
            return
        if not all(from_all_ranks(bool(first))):
            raise UserError("One rank's DataLoader gave no batches. Use fewer ranks.")
        for batch in chain(first, rest, iter(lambda: first[0]._replace(n_rows=0), None)):
            distributed.all_reduce(n_rows := torch.tensor(batch.n_rows, device=device))
            if not n_rows:
                return
            yield batch._replace(is_share=True)

    def share_for_validation(self) -> Iterator[Batch]:
        """This rank's batches, such that each row goes to one rank."""
        rank, n_ranks, source = distributed.get_rank(), distributed.get_world_size(), self.source
        if isinstance(self._sampler, DistributedSampler) and isinstance(source, DataLoader):
            # That sampler repeats rows, or drops them, to even out the ranks.
            rows = range(rank, len(source.dataset), n_ranks)  # type: ignore[arg-type]
            size = getattr(source.batch_sampler, "batch_size", None)
            own = DataLoader(
                source.dataset, size, sampler=rows, collate_fn=source.collate_fn, num_workers=source.num_workers
            )
            return map(self._as_batch, own)
        self.set_random_state(from_all_ranks(self.random_state())[0])
        rest = iter(self)
        every = chain(first := list(islice(rest, 1)), rest)
        return every if self._is_sharded(first) else islice(every, rank, None, n_ranks)


class LoaderBatches:
    def __init__(self, loader: Loader, fit: FitConfig, fewest_rows: int, past_epochs: int = 0) -> None:
        """fewest_rows: a smaller batch is left out. past_epochs: those of earlier calls, for a sampler's set_epoch."""
        self._past_epochs = past_epochs
        self._loader, self._fit, self._fewest_rows, length = loader, fit, fewest_rows, loader.length()
        if length is None and fit.schedule == "cosine":
            raise UserError("schedule: cosine needs a DataLoader with a length. Choose another schedule.")
        self._steps_per_epoch = None if length is None else -(-length // fit.accumulate)
        self._schedule = Schedules([fit], np.array([(self._steps_per_epoch or 1) * fit.epochs]))
        self._epoch = self._step = 0  # Epochs that are complete, and steps into the next.
        self._steps: Iterator[list[Batch]] | None = None
        self._state_at_epoch_start: list[Any] = []
        self._state_to_resume: list[Any] = []

    @property
    def epochs_done(self) -> float:
        return self._epoch + min(0.999, self._step / (self._steps_per_epoch or np.inf))

    def _begin_epoch(self, engine: Engine) -> Iterator[list[Batch]]:
        loader, resumed = self._loader, self._state_to_resume
        if resumed:
            loader.set_random_state(self._state_at_epoch_start if self._step else resumed)
        self._state_at_epoch_start, self._state_to_resume = loader.random_state(), []
        every = loader.for_training(
            self._past_epochs + self._epoch, engine.device if engine.work.data_parallel else None
        )
        usable = (batch for batch in every if batch.n_rows >= self._fewest_rows or batch.is_share)
        count = self._fit.accumulate
        steps = ([batch] for batch in usable) if count == 1 else iter(lambda: list(islice(usable, count)), [])
        if resumed and self._step:
            for _ in islice(steps, self._step):  # They were trained on before the checkpoint.
                pass
            loader.set_random_state(resumed)
        return steps

    def _slice(self, steps: Iterator[list[Batch]], engine: ModuleEngine) -> Iterator[tuple[list[Batch], float]]:
        deadline, learner, fit = time.monotonic() + batches.SLICE_SECONDS, engine.learners[0], self._fit
        is_constant, across_ranks = fit.schedule == "constant", engine.work.data_parallel
        for step in steps:
            yield step, fit.lr if is_constant else self._schedule.at(np.array([[learner.steps]])).item()
            self._step += 1
            if self._step % _STEPS_ACROSS_RANKS == 0 if across_ranks else time.monotonic() > deadline:
                return
        self._steps = None

    def train(self, engine: Engine, running: Array, until_epoch: int) -> bool:
        assert isinstance(engine, ModuleEngine)
        self._steps = self._steps or self._begin_epoch(engine)
        engine.train_member(0, self._slice(self._steps, engine))
        if self._steps is not None:
            return False
        if self._step == 0:
            raise UserError(f"The DataLoader gave no batches in epoch {self._epoch + 1}.")
        self._epoch, self._step = self._epoch + 1, 0
        return self._epoch == until_epoch

    def state_dict(self) -> StateDict:
        states = [self._state_at_epoch_start, self._state_to_resume or self._loader.random_state()]
        return {"position": torch.tensor([self._epoch, self._step]), "random_states": to_bytes(states)}

    def load_state_dict(self, state: StateDict) -> None:
        self._epoch, self._step = state["position"].tolist()
        self._state_at_epoch_start, self._state_to_resume = from_bytes(state["random_states"])
