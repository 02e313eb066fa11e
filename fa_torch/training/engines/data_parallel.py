"""One model across torchrun's ranks: each takes a share of every batch, and DistributedDataParallel adds them up."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fa_torch.training.engines.base import Workload
from fa_torch.training.engines.layers import TrainingLayers
from fa_torch.training.engines.learner import Learner
from fa_torch.training.inputs import Batch, has_rows_on_axis_0, map_tensors, tensors_in
from fa_torch.training.losses import UserLoss


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


_sum_over_ranks: Callable[[Tensor], Tensor] = _SumOverRanks.apply


def _own_rows(n_rows: int) -> slice:
    rank, n_ranks = distributed.get_rank(), distributed.get_world_size()
    return slice(-(-n_rows * rank // n_ranks), -(-n_rows * (rank + 1) // n_ranks))


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def for_first_rank(batch: Batch) -> Batch:
    """A batch that cannot be cut into rows counts in the first rank alone."""
    return batch._replace(is_share=True, n_rows=batch.n_rows if distributed.get_rank() == 0 else 0)


def _can_be_shared(batch: Batch) -> bool:
    return batch.is_share or all(has_rows_on_axis_0(own, batch.n_rows) for own in (batch.inputs, batch.targets))


def _outputs_of_all_ranks(outputs: Any, whole: Batch, share: Batch) -> Any:
    """Of the whole batch, with their gradients. None, in every rank, if they cannot be joined along axis 0."""
    shapes = [values.shape[1:] for values in tensors_in(outputs)]
    found = from_all_ranks(has_rows_on_axis_0(outputs, max(1, share.n_rows)) and shapes)
    if not all(own and own == found[0] for own in found):
        return None
    rows = _own_rows(whole.n_rows)

    def joined(own: Tensor) -> Tensor:
        before, after = (own.new_zeros(count, *own.shape[1:]) for count in (rows.start, whole.n_rows - rows.stop))
        return _sum_over_ranks(torch.cat([before, own[: share.n_rows], after]))

    return map_tensors(joined, outputs)


def _share(batch: Batch) -> Batch:
    if batch.is_share:
        return batch
    own = batch.take(_own_rows(batch.n_rows))
    return own if own.n_rows else batch.take(slice(1))._replace(n_rows=0)


class _WholeBatchLayers(TrainingLayers):
    """Masks and statistics are those of all ranks' rows together. nn.SyncBatchNorm does that only on GPUs."""

    def __init__(self, whole: Batch, own: Batch, device: torch.device) -> None:
        super().__init__()
        self._whole, self._own, self._device = whole, own, device

    def mask(self, shape: torch.Size, keep: float, dtype: torch.dtype) -> Tensor:
        has_rows = not self._whole.is_share and shape[0] == max(1, self._own.n_rows)  # Rows may be on another axis.
        masks = torch.empty((self._whole.n_rows, *shape[1:]) if has_rows else shape, dtype=dtype, device=self._device)
        masks.bernoulli_(keep).div_(keep)
        if not has_rows:
            return masks
        return masks[_own_rows(self._whole.n_rows) if self._own.n_rows else slice(1)]

    def mean(self, rows: Tensor) -> tuple[Tensor, Tensor | int]:
        rows = rows[: None if self._own.n_rows else 0]
        sums = _sum_over_ranks(torch.cat([rows.sum(dim=0), rows.new_full((1,), len(rows))]))
        return sums[:-1] / sums[-1].detach(), sums[-1].detach()


class _ModelWithLoss(nn.Module):
    """The loss may use the model's parameters, or have its own, so it is computed within the wrapper."""

    def __init__(self, module: nn.Module, work: Workload) -> None:
        super().__init__()
        self.module, self._work = module, work
        loss = work.loss.function
        # torch's own losses are known to be sums over rows. Another may mask some, or compare them.
        self._may_mix_rows = isinstance(work.loss, UserLoss) and type(loss).__module__ != nn.MSELoss.__module__
        self.loss_parameters = nn.ParameterList(loss.parameters() if isinstance(loss, nn.Module) else [])
        # Any step may leave parameters out. DistributedDataParallel warns if it is told so and then finds none.
        self.spare = nn.Parameter(torch.zeros(1, device=work.device))

    def forward(self, whole: Batch, share: Batch, part: float) -> tuple[Tensor, float]:
        """A loss and its weight in the batch's. part: the weight of `share`."""
        outputs = self._work.outputs(self.module, share)
        needs_all = self._may_mix_rows and not whole.is_share and whole.weights is None
        if needs_all and (joined := _outputs_of_all_ranks(outputs, whole, share)) is not None:
            return self._work.batch_loss(joined, whole), 1 / distributed.get_world_size()
        return self._work.batch_loss(outputs, share), part


class DataParallelLearner(Learner):
    """Every rank makes the same calls, and ends with the weights that one process would have."""

    def __init__(self, module: nn.Module, work: Workload, member: int) -> None:
        self._wrap(module, work)
        super().__init__(module, work, member)

    def _wrap(self, module: nn.Module, work: Workload) -> None:
        """The wrapper serves only the parameters that are trainable when it is made."""
        self._parallel = DistributedDataParallel(_ModelWithLoss(module, work), find_unused_parameters=True)
        self._trainable = [(p, p.requires_grad) for p in self._parallel.parameters()]

    def backward(self, batches: Sequence[Batch]) -> tuple[Tensor, int]:
        if any(p.requires_grad != was_trainable for p, was_trainable in self._trainable):
            self._wrap(self.module, self.work)
        batches = [batch if _can_be_shared(batch) else for_first_rank(batch) for batch in batches]
        shares = [_share(batch) for batch in batches]
        sizes = [self.work.loss.denominator(share.targets, share.n_rows) for share in shares]
        own = [[share.n_rows, (size or 0) * (share.n_rows > 0)] for share, size in zip(shares, sizes, strict=True)]
        distributed.all_reduce(totals := torch.tensor(own, dtype=torch.float64, device=self.work.device))
        n_rows, total_loss = int(totals[:, 0].sum()), torch.zeros((), dtype=torch.float64, device=self.work.device)
        for place, (batch, share, size) in enumerate(zip(batches, shares, sizes, strict=True)):
            rows, denominator = totals[place].tolist()
            part = 0.0 if not share.n_rows else 1.0 if size is None else size / max(denominator, 1e-300)
            with nullcontext() if place == len(shares) - 1 else self._parallel.no_sync():
                with _WholeBatchLayers(batch, share, self.work.device):
                    loss, part = self._parallel(batch, share, part)
                loss = loss * (part * rows / n_rows)
                self._add_gradient(loss * distributed.get_world_size())  # The ranks' gradients are averaged.
            total_loss += loss.detach() if part else 0.0
        distributed.all_reduce(total_loss)
        return total_loss, n_rows

    def take_losses(self) -> tuple[float, int]:
        for buffer in self.module.buffers():  # DDP broadcasts buffers only as a forward pass begins.
            distributed.broadcast(buffer, 0)
        return super().take_losses()
