"""One model across torchrun's ranks: each takes a share of every batch, and DistributedDataParallel adds them up."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fa_torch.training.engines.base import Workload, autocast
from fa_torch.training.engines.learner import Batch, Learner


class DataParallelLearner(Learner):
    """Every rank makes the same calls, and ends with the weights that one process would have."""

    def __init__(self, module: nn.Module, work: Workload, member: int) -> None:
        super().__init__(module, work, member)
        self._parallel = DistributedDataParallel(module, find_unused_parameters=work.network is None)

    def backward(self, batch: Batch) -> tuple[Tensor, int]:
        rank, n_ranks = distributed.get_rank(), distributed.get_world_size()
        n_rows = len(range(rank, batch.n_rows, n_ranks))
        rows = slice(rank, None, n_ranks) if n_rows else slice(1)  # A rank without rows still joins the sum.
        with autocast(self.work.precision, self.work.device):
            loss = self.work.loss.mean(self._parallel(batch.inputs[rows]), batch.targets[rows])
        (loss * (n_ranks * n_rows / batch.n_rows)).backward()  # The ranks' gradients are averaged evenly.
        return loss.detach(), n_rows

    def take_losses(self) -> tuple[float, int]:
        totals = torch.tensor(super().take_losses(), dtype=torch.float64)
        distributed.all_reduce(totals)
        return float(totals[0]), int(totals[1])
