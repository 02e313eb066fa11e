"""The `stacked` engine: autograd, with all members batched in each tensor operation. No step waits for the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fa_torch.training.engines.base import FlatEngine, Support, Tables, Workload, autocast, matmul_precision
from fa_torch.training.engines.cuda_graph import checked_replay
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import adam_step, add_penalty_gradient, clip_gradient, sgd_step

CHUNK_VALUES = 2**25  # Activations held at once.


class StackedEngine(FlatEngine):
    name = "stacked"

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._hyper = work.optimizer.as_tensors(self.device)
        self._is_penalised = any(own.is_penalised for own in work.optimizer.hyperparameters)
        self._is_clipped = any(own.clip_norm for own in work.optimizer.hyperparameters)
        self._gradient = torch.zeros_like(self.weights)
        self._gradient_blocks = work.layout.views(self._gradient)
        self._blocks = work.layout.views(self.weights)

    def _update(self, lr: Tensor, moving: Tensor) -> None:
        """Step along self._gradient. lr and moving: (M,)."""
        self.steps += moving
        lr, moving = (lr * moving)[:, None], moving[:, None]
        if self._is_penalised:
            penalised = self.weights * self.penalised
            if self.work.network is None:  # A module's buffer may hold a mask of -inf.
                penalised.masked_fill_(self.penalised == 0, 0)
            add_penalty_gradient(self._gradient, penalised, self._hyper.l1, self._hyper.l2)
            self.weights.addcmul_(penalised, (-lr * self._hyper.weight_decay).to(self.dtype))
        if self._is_clipped:
            clip_gradient(self._gradient, self._hyper.clip_norm)
        step = adam_step if self.work.optimizer.method == "adam" else sgd_step
        step(self.weights, self._gradient, self.optimizer, self._hyper, lr, moving)


class CapturedStep(NamedTuple):
    tables: Tables
    rows: Tensor  # (M, B) and
    lr: Tensor  # (M,), the buffers that `replay` reads.
    replay: Callable[[], None]


class StackedNetworks(StackedEngine):
    """Built-in networks. On a GPU each step replays one CUDA graph."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        assert work.network is not None and isinstance(work.loss, RowLoss)
        self._network, self._loss = work.network, work.loss
        self._captured: CapturedStep | None = None

    @classmethod
    def supports(cls, work: Workload) -> Support:
        if work.network is None:
            return Support("the model is not a plain network of linear layers and ReLUs")
        return Support(work.needs_module_engine if isinstance(work.loss, RowLoss) else "it does not know this loss")

    def step_seconds(self, batch_size: int) -> float:
        row_seconds = self._network.row_seconds() / (1 if self.device.type == "cpu" else 30)
        return 2e-4 + len(self) * (batch_size * row_seconds + self._network.layout.size * 2e-11)

    def _chunks(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, max(1, CHUNK_VALUES // (len(self) * sum(self._network.sizes))), dim=1)

    def _outputs(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor) -> Tensor:
        with autocast(self.work.precision, self.device):
            return self._network.forward(blocks, tables.x[tables.source[:, None], rows.clamp(min=0)]).to(self.dtype)

    def _summed_loss(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor) -> Tensor:
        targets = tables.y[tables.source[:, None], rows.clamp(min=0)]
        losses = self._loss.of_rows(self._outputs(blocks, tables, rows), targets)
        return torch.where(rows >= 0, losses, 0.0).sum(dim=1)

    @torch.enable_grad()
    def _backward(self, tables: Tables, rows: Tensor, counts: Tensor) -> Tensor:
        """Fill self._gradient, and return the (M,) summed losses."""
        blocks = [block.detach().requires_grad_() for block in self._blocks]
        total = torch.zeros_like(self.loss_sum)
        self._gradient.zero_()
        for chunk in self._chunks(rows):
            losses = self._summed_loss(blocks, tables, chunk)
            # Losses average over rows and add over members, so no gradient depends on the stack.
            gradients = torch.autograd.grad((losses / counts.clamp(min=1)).sum(), blocks)
            torch._foreach_add_(self._gradient_blocks, gradients)
            total += losses.detach()
        return total

    def step(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        counts = (rows >= 0).sum(dim=1)
        with matmul_precision(self.work.precision):
            self.loss_sum += self._backward(tables, rows, counts)
        self.row_count += counts
        self._update(lr, counts > 0)

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        captured = self._captured
        if captured is None or captured.tables is not tables or captured.rows.shape != rows[:, 0].shape:
            batch, step_size = rows[:, 0].clone(), lr[:, 0].clone()
            replay = checked_replay(lambda: self.step(tables, batch, step_size), list(self.state_dict().values()))
            captured = self._captured = CapturedStep(tables, batch, step_size, replay)
        for step in range(rows.shape[1]):
            captured.rows.copy_(rows[:, step])
            captured.lr.copy_(lr[:, step])
            captured.replay()

    @torch.no_grad()
    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        return torch.cat([self._outputs(self._blocks, tables, chunk) for chunk in self._chunks(rows)], dim=1)

    @torch.no_grad()
    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        sums = [self._summed_loss(self._blocks, tables, chunk) for chunk in self._chunks(rows)]
        return torch.stack(sums).double().sum(dim=0) / (rows >= 0).sum(dim=1)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        self._backward(tables, rows, (rows >= 0).sum(dim=1))
        return self._gradient.clone()
