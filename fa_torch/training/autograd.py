"""Stacks whose gradients come from autograd, with all members batched in each tensor operation."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.training import rules
from fa_torch.training.graphs import checked_replay
from fa_torch.training.layout import Layout, Network
from fa_torch.training.learner import Learner, Rule, Tables, mean_losses

_CHUNK_VALUES = 2**25  # Activations held at once, beyond which rows go through in chunks.


class AutogradLearner(Learner):
    width = 256  # Activations per row, to size chunks by.

    def __init__(self, layout: Layout, weights: Tensor, rule: Rule, precision: str) -> None:
        super().__init__(layout, weights, rule)
        self._precision = precision
        self._hyper = torch.as_tensor(rule.hyper, device=self.device)
        self._mask = self._send(self._penalised) if rule.hyper[:, :3].any() else None
        self._gradients = torch.zeros_like(self.weights)
        self._gradient_views = layout.views(self._gradients)
        self._views = layout.views(self.weights)
        self._learned = list(range(len(layout.blocks)))  # The blocks that have gradients.

    @abstractmethod
    def forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        """(M, B, D) -> (M, B, K)."""

    def _send(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        return tensor.to(self.device, non_blocking=True)  # CUDA stages pageable memory before it returns.

    def tables(self, x: Array, y: Array, source: Array) -> Tables:
        return Tables(self._send(np.asarray(x, self.real)), self._send(np.asarray(y, self.real)), self._send(source))

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._precision == "bfloat16":
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False))
            elif self._precision == "tf32":
                matmul: Any = torch.backends.cuda.matmul
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32"
            yield

    def _chunks(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, max(1, _CHUNK_VALUES // (len(self) * self.width)), dim=1)

    def _outputs(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor) -> Tensor:
        return self.forward(blocks, tables.x[tables.source[:, None], rows.clamp(min=0)]).to(self.store.dtype)

    def _summed_loss(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor) -> Tensor:
        y = tables.y[tables.source[:, None], rows.clamp(min=0)]
        losses = rules.row_losses(self.rule.loss, self.rule.chosen, self._outputs(blocks, tables, rows), y)
        return torch.where(rows >= 0, losses, 0.0).sum(dim=1)

    @torch.enable_grad()
    def _find_gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        """Fill self._gradients, and return the (M, 2) totals."""
        blocks = [view.detach() for view in self._views]
        leaves = [blocks[place].requires_grad_() for place in self._learned]
        counts = (rows >= 0).sum(dim=1)
        total = torch.zeros_like(counts, dtype=torch.float64)
        self._gradients.zero_()
        with self._arithmetic():
            for chunk in self._chunks(rows):
                losses = self._summed_loss(blocks, tables, chunk)
                # Losses average over rows and add over members, so no gradient depends on the stack.
                found = torch.autograd.grad((losses / counts.clamp(min=1)).sum(), leaves, materialize_grads=True)
                torch._foreach_add_([self._gradient_views[place] for place in self._learned], found)
                total += losses.detach()
        return torch.stack([total, counts.double()], dim=1)

    def gradient(self, tables: Tables, rows: Array) -> tuple[Tensor, Tensor]:
        return self._gradients, self._find_gradient(tables, self._send(rows))

    def _update(self, gradients: Tensor, lr: Tensor) -> None:
        rules.update(self.rule.adam, self._hyper, lr, self.steps, self._mask, self.store, gradients)

    def apply(self, gradients: Tensor, lr: Array) -> None:
        if self.device.type == "cpu":
            super().apply(gradients, lr)
        else:
            self._update(gradients, self._send(lr))

    def train(self, tables: Tables, rows: Array, lr: Array) -> None:
        lr = np.where(rows[:, :, 0] >= 0, lr, -1.0).T.copy()
        for batch, size in zip(self._send(rows).unbind(dim=1), lr, strict=True):
            self.totals += self._find_gradient(tables, batch)
            self.apply(self._gradients, size)

    @torch.no_grad()
    def predict(self, tables: Tables, rows: Array) -> Array:
        with self._arithmetic():
            parts = [self._outputs(self._views, tables, chunk) for chunk in self._chunks(self._send(rows))]
        return torch.cat(parts, dim=1).cpu().numpy()

    @torch.no_grad()
    def score(self, tables: Tables, rows: Array) -> Array:
        with self._arithmetic():
            sums = [self._summed_loss(self._views, tables, chunk) for chunk in self._chunks(self._send(rows))]
        total = torch.stack(sums).double().sum(dim=0).cpu().numpy()
        return mean_losses(np.column_stack([total, (rows >= 0).sum(axis=1)]))


class GraphLearner(AutogradLearner):
    """The built-in networks on a GPU. Data stays there, and each step replays one CUDA graph."""

    def __init__(self, network: Network, weights: Tensor, rule: Rule, precision: str) -> None:
        super().__init__(network.layout, weights, rule, precision)
        self._bias, self.width = network.bias, sum(network.sizes)
        self.row_seconds = network.row_seconds() / (1 if self.device.type == "cpu" else 30)
        self.step_seconds = 2e-4 + len(self) * self.layout.size * 2e-11
        self._graph: tuple[Tables, Tensor, Tensor, Callable[[], None]] | None = None
        self._batch: Tables | None = None

    def forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        for layer, weight in enumerate(blocks[:: 1 + self._bias]):
            x = x.relu() if layer else x
            x = torch.baddbmm(blocks[2 * layer + 1][:, None], x, weight.mT) if self._bias else x @ weight.mT
        return x

    def _batch_tables(self, x: Array, y: Array) -> Tables:
        """An agent's batches pass through the same buffers, which the graph reads."""
        if self._batch is None or self._batch.x.shape != x.shape:
            self._batch = self.tables(x.copy(), y.copy(), self._own)
        for buffer, values in zip(self._batch, (x, y), strict=False):
            buffer.copy_(torch.from_numpy(np.require(values, self.real, ["C", "W"])), non_blocking=True)
        return self._batch

    def _step(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        self.totals += self._find_gradient(tables, rows)
        self._update(self._gradients, lr)

    def train(self, tables: Tables, rows: Array, lr: Array) -> None:
        batches, sizes = self._send(rows), self._send(np.where(rows[:, :, 0] >= 0, lr, -1.0))
        if self._graph is None or self._graph[0] is not tables or self._graph[1].shape != batches[:, 0].shape:
            batch, size = batches[:, 0].clone(), sizes[:, 0].clone()
            replay = checked_replay(lambda: self._step(tables, batch, size), [self.store, self.steps, self.totals])
            self._graph = tables, batch, size, replay
        _, batch, size, replay = self._graph
        for step in range(rows.shape[1]):
            batch.copy_(batches[:, step])
            size.copy_(sizes[:, step])
            replay()
