"""A Trainer's record of each epoch: the training loss, and the loss and metrics on validation rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.models.modes import evaluating
from fa_torch.training.engines.base import Workload
from fa_torch.training.engines.data_parallel import from_all_ranks
from fa_torch.training.inputs import Batch, concatenate, to_device
from fa_torch.training.loop import Callback, TrainingLoop
from fa_torch.training.trainer.loader import Loader

Metric = Callable[[Any, Any], Any]  # From all validation rows' outputs and targets to a number.


def _own_batches(valid: Batch | Loader, batch_size: int, across_ranks: bool) -> Iterable[Batch]:
    if isinstance(valid, Loader):
        return valid.share_for_validation() if across_ranks else valid
    batches = valid.split(batch_size)
    return batches[torch.distributed.get_rank() :: torch.distributed.get_world_size()] if across_ranks else batches


@torch.no_grad()
def validate(
    module: nn.Module, valid: Batch | Loader, batch_size: int, work: Workload, metrics: Mapping[str, Metric]
) -> list[float]:
    """The mean loss, and then each metric."""
    values, sizes, kept = [], [], []
    with evaluating(module):
        for batch in _own_batches(valid, batch_size, work.data_parallel):
            outputs, size = work.outputs(module, batch), work.loss.denominator(batch.targets, batch.n_rows)
            values.append(work.batch_loss(outputs, batch))
            sizes.append(batch.n_rows if size is None else size)
            kept += [to_device((outputs, batch.targets), torch.device("cpu"))] if metrics else []
    losses = list(zip(torch.stack(values).tolist() if values else [], sizes, strict=True))  # One wait for a GPU.
    if work.data_parallel:
        losses, kept = ([item for own in from_all_ranks(items) for item in own] for items in (losses, kept))
    if not (losses := [(loss, size) for loss, size in losses if size]):
        raise UserError("valid gave no rows. It must be possible to go through it after every epoch.")
    outputs, targets = concatenate(kept) if metrics else (None, None)
    mean = sum(loss * size for loss, size in losses) / sum(size for _, size in losses)
    return [mean, *(float(metric(outputs, targets)) for metric in metrics.values())]


class History(Callback):
    """A training loss that is not finite marks divergence."""

    per_member = ("records",)

    def __init__(
        self,
        n_members: int,
        valid_names: Sequence[str],
        validate: Callable[[TrainingLoop], Array] | None,
        epochs: Array | None = None,
    ) -> None:
        """validate: gives (M, names). epochs: those to record, if not all."""
        self.names, self._validate, self._epochs = ["epoch", "loss", *valid_names], validate, epochs
        self.records = np.zeros((n_members, 0, len(self.names)))

    def next_epoch(self, epoch: int) -> int:
        return epoch + 1 if self._epochs is None else int(self._epochs[self._epochs.searchsorted(epoch, "right")])

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        if loop.epoch == self.next_epoch(loop.epoch - 1):
            self._record(loop)

    def on_train_end(self, loop: TrainingLoop) -> None:
        if loop.engine.row_count.any():  # It stopped between two recorded epochs.
            self._record(loop)

    def _record(self, loop: TrainingLoop) -> None:
        trained = loop.engine.row_count.cpu().numpy() > 0
        record = np.full((len(trained), 1, len(self.names)), float(loop.epoch))
        record[:, 0, 1] = loss = loop.engine.take_training_loss().cpu().numpy()
        loop.mark_diverged(trained & ~np.isfinite(loss))
        if self._validate:
            record[:, 0, 2:] = self._validate(loop) if not loop.diverged.all() else np.nan
        self.records = np.concatenate([self.records, record], axis=1)

    def latest(self, name: str) -> Array:
        return self.records[:, -1, self.names.index(name)]

    def columns(self) -> dict[str, list[float]]:
        """Of the first member."""
        return dict(zip(self.names, self.records[0].T.tolist(), strict=True))
