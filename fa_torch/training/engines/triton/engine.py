"""Hands a stack's tensors to the Triton kernel. Triton itself is imported at the first launch."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_torch.training.engines.base import Support, Tables, Workload
from fa_torch.training.engines.stacked import StackedNetworks
from fa_torch.training.engines.triton.plan import LOSSES, ROWS, Plan
from fa_torch.training.losses import RowLoss

MOST_PARAMETERS = 2**20  # A member runs on one GPU multiprocessor, too slow for a larger network.
_MULTIPROCESSORS = 100


class TritonEngine(StackedNetworks):
    """`predict` and `gradient` are autograd's: one pass over all members takes it few launches."""

    name = "triton"

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._plan = Plan.of(work)
        self._hyperparameters = torch.tensor(work.optimizer.hyperparameters, dtype=torch.float64, device=self.device)
        self._activations = self.weights.new_zeros(len(work), self._plan.activations)

    @classmethod
    def supports(cls, work: Workload) -> Support:
        if not (support := super().supports(work)):
            return support
        if not isinstance(work.loss, RowLoss) or work.loss.function not in LOSSES:
            return Support("it does not know this loss")
        if work.layout.size > MOST_PARAMETERS:
            return Support(f"the network has over {MOST_PARAMETERS:,} parameters")
        if work.precision == "bfloat16":
            return Support("it computes in float32, tf32 or float64")
        if work.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return Support("it needs device: cuda, or TRITON_INTERPRET=1 to be interpreted on a CPU")
        return Support()

    def step_seconds(self, batch_size: int) -> float:
        tiles = -(-batch_size // ROWS)
        if self.device.type == "cpu":
            return len(self) * tiles * 0.1
        return (1 + len(self) / _MULTIPROCESSORS) * tiles * (5e-6 + self._plan.size * 1e-9)

    def _launch(self, tables: Tables, rows: Tensor, lr: Tensor, loss_sum: Tensor, row_count: Tensor, learn: int) -> Any:
        from fa_torch.training.engines.triton import kernel

        x, y = (values.to(self.dtype).contiguous() for values in (tables.x, tables.y))
        # Triton launches on the current GPU. Its interpreter computes in NumPy, which would warn of each overflow.
        with torch.cuda.device_of(self.weights), np.errstate(all="ignore"):
            return kernel.run[(len(self),)](
                *(self.weights, self.optimizer.first_moment, self.optimizer.second_moment, self._gradient),
                *(self.penalised, self._hyperparameters, self._activations, self.steps, loss_sum, row_count),
                *(x, y, tables.source.long().contiguous(), x.shape[1], y.shape[2]),
                *(rows.contiguous(), lr.contiguous(), rows.shape[1], rows.shape[2], learn),
                PLAN=self._plan,
                **kernel.OPTIONS,
            )

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        self._launch(tables, rows, lr, self.loss_sum, self.row_count, learn=1)

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        loss_sum, row_count = torch.zeros_like(self.loss_sum), torch.zeros_like(self.row_count)
        self._launch(tables, rows[:, None], torch.empty_like(loss_sum), loss_sum, row_count, learn=0)
        return loss_sum / row_count
