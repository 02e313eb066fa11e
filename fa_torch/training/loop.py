"""The one training loop, for a stack of one model or of thousands."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch

from fa_torch.arrays import Array
from fa_torch.training.batches import Split, TableBatches
from fa_torch.training.engines.base import Engine, StateDict


class Batches(Protocol):
    """Where the loop's steps come from: rows in memory, or a user's DataLoader."""

    @property
    def epochs_done(self) -> float: ...

    def train(self, engine: Engine, running: Array, until_epoch: int) -> bool:
        """Train the running members for a slice of time. Returns whether that epoch is now complete."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Callback:
    # Attributes that hold an array or a tensor with the members along axis 0. Checkpoints have them by these names.
    per_member: ClassVar[tuple[str, ...]] = ()

    def next_epoch(self, epoch: int) -> int:
        """The first epoch after this one at whose end it must be called. It may be called at others too."""
        return epoch + 1

    def on_epoch_end(self, loop: "TrainingLoop") -> None: ...

    def on_train_end(self, loop: "TrainingLoop") -> None: ...


class TrainingLoop:
    """Trains a slice at a time. Where the slices end has no effect on the result."""

    per_member = ("running", "diverged", "epochs_trained")

    def __init__(self, engine: Engine, batches: Batches, epochs: int, callbacks: Sequence[Callback] = ()) -> None:
        self.engine, self.batches, self.epochs, self.callbacks = engine, batches, epochs, callbacks
        self.running = np.ones(len(engine), dtype=bool)  # A callback stops a member by clearing its flag.
        self.diverged = np.zeros(len(engine), dtype=bool)
        self.epochs_trained = np.zeros(len(engine), dtype=np.int64)
        self.finished = False

    def advance(self) -> None:
        if self.epoch < self.epochs and self.running.any():
            # The engine runs on through the epochs that no callback needs to see.
            until = min([self.epochs, *(callback.next_epoch(self.epoch) for callback in self.callbacks)])
            if self.batches.train(self.engine, self.running, until):
                self.epochs_trained[self.running] = self.epoch
                for callback in self.callbacks:
                    callback.on_epoch_end(self)
        else:
            for callback in self.callbacks:
                callback.on_train_end(self)
            self.finished = True

    def run(self) -> None:
        while not self.finished:
            self.advance()

    @property
    def epoch(self) -> int:
        """How many are complete."""
        return int(self.batches.epochs_done)

    @property
    def progress(self) -> float:
        return 1.0 if self.finished else min(0.999, self.batches.epochs_done / self.epochs)

    @property
    def table_batches(self) -> TableBatches:
        assert isinstance(self.batches, TableBatches), "this callback needs rows that are in memory"
        return self.batches

    def mean_loss(self, split: Split, members: Array | bool = True, most_rows: int | None = None) -> Array:
        """(M,), NaN for members that are not flagged."""
        batches = self.table_batches
        return self.engine.evaluate(batches.tables, batches.rows(split, members, most_rows)).cpu().numpy()

    def mark_diverged(self, members: Array) -> None:
        self.diverged |= members
        self.running &= ~members

    def _holders(self) -> "list[TrainingLoop | Callback]":
        return [self, *self.callbacks]

    def member_state(self) -> StateDict:
        own = {name: torch.as_tensor(getattr(holder, name)) for holder in self._holders() for name in holder.per_member}
        return self.engine.state_dict() | own

    def load_member_state(self, state: StateDict) -> None:
        """A state with fewer members was saved after the best restarts were chosen, so the stack shrinks."""
        if (n_starts := len(self.engine) // len(state["running"])) > 1:
            firsts = list(range(0, len(self.engine), n_starts))
            state = {name: values[firsts] for name, values in self.member_state().items()} | state
            self.engine = type(self.engine)(self.engine.work.subset(firsts))
            self.batches = self.table_batches.subset(firsts)
        self.engine.load_state_dict(state)
        for holder in self._holders():
            for name in state.keys() & holder.per_member:
                on_device, values = isinstance(getattr(holder, name), torch.Tensor), state[name].clone()
                setattr(holder, name, values.to(self.engine.device) if on_device else values.cpu().numpy())

    def state_dict(self) -> StateDict:
        return self.member_state() | self.batches.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        position = self.batches.state_dict().keys()
        self.load_member_state({name: values for name, values in state.items() if name not in position})
        self.batches.load_state_dict(state)
