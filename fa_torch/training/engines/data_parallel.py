"""One model across torchrun's ranks: each takes a share of every batch, and DistributedDataParallel adds them up."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from fa_torch.training.engines.base import Workload
from fa_torch.training.engines.dropout import Draw, DropoutMasks
from fa_torch.training.engines.learner import Learner
from fa_torch.training.inputs import Batch


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


_sum_over_ranks: Callable[[Tensor], Tensor] = _SumOverRanks.apply


class _WholeBatchNorm(TorchFunctionMode):
    """Batch normalisation by the statistics of all ranks' rows. nn.SyncBatchNorm does that only on GPUs."""

    def __init__(self, has_rows: bool) -> None:
        super().__init__()
        self._has_rows = has_rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        values, running_mean, running_variance = args
        x = values.movedim(1, -1).to(torch.promote_types(values.dtype, torch.float32))
        rows = x.flatten(0, -2)[: None if self._has_rows else 0]
        sums = _sum_over_ranks(torch.cat([rows.sum(dim=0), rows.new_tensor([len(rows)])]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = _sum_over_ranks((rows - mean).square().sum(dim=0)) / count
        if running_mean is not None:
            unbiased = variance.detach() * count / (count - 1)
            running_mean.lerp_(mean.detach().to(running_mean), kwargs["momentum"])
            running_variance.lerp_(unbiased.to(running_variance), kwargs["momentum"])
        x = (x - mean) * (variance + kwargs["eps"]).rsqrt()
        x = x if kwargs["weight"] is None else x * kwargs["weight"]
        return (x if kwargs["bias"] is None else x + kwargs["bias"]).movedim(-1, 1).to(values.dtype)


def _own_rows(n_rows: int) -> slice:
    rank, n_ranks = distributed.get_rank(), distributed.get_world_size()
    return slice(-(-n_rows * rank // n_ranks), -(-n_rows * (rank + 1) // n_ranks))


def _share(batch: Batch) -> Batch:
    if batch.is_share:
        return batch
    own = batch.take(_own_rows(batch.n_rows))
    return own if own.n_rows else batch.take(slice(1))._replace(n_rows=0)


def _rows_of_whole_mask(whole: Batch, own: Batch, values: Tensor, draw: Draw) -> Tensor:
    if whole.is_share or len(values) != max(1, own.n_rows):  # The rows are not along axis 0.
        return draw(values.shape)
    return draw((whole.n_rows, *values.shape[1:]))[_own_rows(whole.n_rows) if own.n_rows else slice(1)]


class _WithSpareParameter(nn.Module):
    """Any step may leave parameters out. DistributedDataParallel warns if it is told so and then finds none."""

    def __init__(self, module: nn.Module, work: Workload) -> None:
        super().__init__()
        self.module, self._work = module, work
        self.spare = nn.Parameter(torch.zeros(1, device=work.device))

    def forward(self, batch: Batch) -> Any:
        return self._work.outputs(self.module, batch)


class DataParallelLearner(Learner):
    """Every rank makes the same calls, and ends with the weights that one process would have."""

    def __init__(self, module: nn.Module, work: Workload, member: int) -> None:
        self._parallel = DistributedDataParallel(_WithSpareParameter(module, work), find_unused_parameters=True)
        super().__init__(module, work, member)

    def backward(self, batches: Sequence[Batch]) -> tuple[Tensor, int]:
        shares = [_share(batch) for batch in batches]
        sizes = [self.work.loss.denominator(share.targets, share.n_rows) for share in shares]
        own = [[share.n_rows, (size or 0) * (share.n_rows > 0)] for share, size in zip(shares, sizes, strict=True)]
        distributed.all_reduce(totals := torch.tensor(own, dtype=torch.float64, device=self.work.device))
        n_rows, total_loss = int(totals[:, 0].sum()), torch.zeros((), dtype=torch.float64, device=self.work.device)
        for place, (batch, share, size) in enumerate(zip(batches, shares, sizes, strict=True)):
            rows, denominator = totals[place].tolist()
            part = 0.0 if not share.n_rows else 1.0 if size is None else size / max(denominator, 1e-300)
            masks = DropoutMasks(partial(_rows_of_whole_mask, batch, share))
            with nullcontext() if place == len(shares) - 1 else self._parallel.no_sync():
                with masks, _WholeBatchNorm(share.n_rows > 0):
                    outputs = self._parallel(share)
                loss = self.work.batch_loss(outputs, share) * (part * rows / n_rows)
                self._add_gradient(loss * distributed.get_world_size())  # The ranks' gradients are averaged.
            total_loss += loss.detach() if part else 0.0
        distributed.all_reduce(total_loss)
        return total_loss, n_rows

    def take_losses(self) -> tuple[float, int]:
        for buffer in self.module.buffers():  # The wrapper shares rank 0's only as a forward pass begins.
            distributed.broadcast(buffer, 0)
        return super().take_losses()
