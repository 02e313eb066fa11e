"""The `stacked` engine: autograd, with all members batched in each tensor operation. No step waits for the host."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fa_torch.training.engines.base import FlatEngine, Support, Tables, Workload, autocast, matmul_precision
from fa_torch.training.engines.cuda_graph import StepGraphs
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import Hyperparameters, StepFactors, adam_step, clip_gradient, sgd_step, step_factors

CHUNK_VALUES = 2**25  # Activations held at once.


class StackedEngine(FlatEngine):
    name = "stacked"

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._hyper = work.optimizer.as_tensors(self.device)
        self._used = Hyperparameters(*map(any, zip(*work.optimizer.hyperparameters, strict=True)))  # By any member.
        self._l1, self._l2 = self._hyper.l1.to(self.dtype), self._hyper.l2.to(self.dtype)
        self._gradient = torch.zeros_like(self.weights)
        self._gradient_blocks = work.layout.views(self._gradient)
        self._blocks = work.layout.views(self.weights)
        moments = self.optimizer.first_moment, self.optimizer.second_moment
        self.graphs = StepGraphs([self.weights, self._gradient, *moments, self.loss_sum])

    def _step_factors(self, lr: Tensor, moving: Tensor) -> Tensor:
        return step_factors(self.work.optimizer.method, self._hyper, self.optimizer, lr, moving)

    def _apply_gradient(self, step_factors: Tensor) -> None:
        """Step along self._gradient, and overwrite it."""
        factors, used = StepFactors(*step_factors.unbind()), self._used
        if used.is_penalised:
            penalised = self.weights * self.penalised
            if self.work.network is None:  # A module's buffer may hold a mask of -inf.
                penalised.masked_fill_(self.penalised == 0, 0)
            if used.l2:
                self._gradient.addcmul_(penalised, self._l2, value=2)
            if used.l1:
                self._gradient.addcmul_(penalised.sign(), self._l1)
            if used.weight_decay:
                self.weights.addcmul_(penalised, factors.decay, value=-1)
        if used.clip_norm:
            clip_gradient(self._gradient, self._hyper.clip_norm)
        step = adam_step if self.work.optimizer.method == "adam" else sgd_step
        step(self.weights, self._gradient, self.optimizer, factors)


class StackedNetworks(StackedEngine):
    """Built-in networks. On a GPU each step replays one CUDA graph."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        assert work.network is not None and isinstance(work.loss, RowLoss)
        self._network, self._loss = work.network, work.loss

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

    def _outputs(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        with autocast(self.work.precision, self.device):
            return self._network.forward(blocks, x).to(self.dtype)

    def _row_weights(self, rows: Tensor) -> Tensor:
        """Each row's part in its batch's loss. Losses add over members, so no gradient depends on the stack."""
        counted = (rows >= 0).to(self.dtype)
        return counted.div_(counted.sum(dim=-1, keepdim=True).clamp_(min=1))

    def _batches(self, tables: Tables, rows: Tensor, row_weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """x, y and the row weights of each chunk. rows: (M, B), with a row of weight 0 in place of each -1."""
        for chunk, weights in zip(self._chunks(rows), self._chunks(row_weights), strict=True):
            yield tables.x[tables.source[:, None], chunk], tables.y[tables.source[:, None], chunk], weights

    @torch.enable_grad()
    def _backward(self, batches: Iterable[tuple[Tensor, Tensor, Tensor]], loss_sum: Tensor) -> None:
        """Fill self._gradient, and add each member's summed loss to loss_sum."""
        blocks = [block.detach().requires_grad_() for block in self._blocks]
        self._gradient.zero_()  # The padding too.
        for place, (x, y, row_weights) in enumerate(batches):
            losses = self._loss.of_rows(self._outputs(blocks, x), y)
            gradients = torch.autograd.grad(losses, blocks, row_weights)
            for block, gradient in zip(self._gradient_blocks, gradients, strict=True):
                block.add_(gradient) if place else block.copy_(gradient)
            loss_sum += losses.detach().masked_fill(row_weights == 0, 0).sum(dim=1)

    def _step(self, x: Tensor, y: Tensor, row_weights: Tensor, factors: Tensor) -> None:
        self._backward([(x, y, row_weights)], self.loss_sum)
        self._apply_gradient(factors)

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        counts, is_one_chunk = (rows >= 0).sum(dim=2), len(self._chunks(rows[:, 0])) == 1
        self.row_count += counts.sum(dim=1)
        factors, row_weights, rows = (
            self._step_factors(lr, counts > 0),
            self._row_weights(rows),
            rows.clamp(min=0).long(),
        )
        with matmul_precision(self.work.precision):
            for step in range(rows.shape[1]):
                batches = self._batches(tables, rows[:, step], row_weights[:, step])
                if is_one_chunk:
                    self.graphs.run(self._step, *next(batches), factors[step])
                else:  # A step this large needs no CUDA graph.
                    self._backward(batches, self.loss_sum)
                    self._apply_gradient(factors[step])

    @torch.no_grad()
    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        inputs = (tables.x[tables.source[:, None], chunk] for chunk in self._chunks(rows.clamp(min=0)))
        return torch.cat([self._outputs(self._blocks, x) for x in inputs], dim=1)

    @torch.no_grad()
    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total, padding = torch.zeros_like(self.loss_sum), rows < 0
        for x, y, is_padding in self._batches(tables, rows.clamp(min=0), padding):
            total += self._loss.of_rows(self._outputs(self._blocks, x), y).masked_fill(is_padding, 0).sum(dim=1)
        return total / (~padding).sum(dim=1)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        self._backward(self._batches(tables, rows.clamp(min=0), self._row_weights(rows)), self.loss_sum.clone())
        return self._gradient.clone()
