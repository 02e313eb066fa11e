"""The built-in networks on a CPU: explicit gradients, from the compiled kernel."""

import threading

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.compiled.threads import n_threads, spread
from fa_torch.training import kernel
from fa_torch.training.layout import Network
from fa_torch.training.learner import Learner, Rule, Tables, mean_losses

_SHARE_SECONDS = 2e-4  # The least part of a step that is worth a thread of its own.


def layer_table(network: Network) -> Array:
    """The network as the kernel reads it."""
    starts = [block.start for block in network.layout.blocks]
    weights, biases = (starts[::2], starts[1::2]) if network.bias else (starts, [-1] * len(starts))
    sizes = network.sizes
    return np.column_stack([sizes[:-1], sizes[1:], weights, biases, np.cumsum([0, *sizes[:-2]])])


class ExplicitLearner(Learner):
    def __init__(self, network: Network, weights: Tensor, rule: Rule) -> None:
        super().__init__(network.layout, weights, rule)
        self._sizes = network.sizes
        self.row_seconds = network.row_seconds()
        self.step_seconds = len(self) * (1e-7 + 2e-10 * self.layout.size)
        self._fixed = (
            *(layer_table(network), rule.loss, rule.chosen, rule.adam, rule.hyper),
            *(self._penalised, self.store.numpy(), self.steps.numpy()),
        )
        self._totals = self.totals.numpy()
        self._no_lr, self._no_result = np.empty((0, 0)), np.empty((0, 0), self.real)
        self._scratch: dict[int, Array] = {}

    def _run(
        self, start: int, stop: int, mode: int, tables: Tables, rows: Array, lr: Array, totals: Array, result: Array
    ) -> None:
        scratch = self._scratch.get(thread := threading.get_ident())
        if scratch is None:
            size = 2 * self.layout.size + kernel.CHUNK * (2 * max(self._sizes[1:]) + sum(self._sizes) + 1)
            scratch = self._scratch[thread] = torch.zeros(size, dtype=self.store.dtype).numpy()  # Aligned.
            scratch[-kernel.CHUNK :] = 1
        kernel.run(start, stop, mode, *self._fixed, *tables, rows, lr, totals, result, scratch)

    def _spread(self, mode: int, tables: Tables, rows: Array, lr: Array, totals: Array, result: Array) -> None:
        seconds = rows.size * self.row_seconds
        seconds = seconds + rows.shape[1] * self.step_seconds if mode >= kernel.GRADIENT else seconds / 3
        rows = np.ascontiguousarray(rows)
        spread(lambda a, b: self._run(a, b, mode, tables, rows, lr, totals, result), len(self), seconds)

    def tables(self, x: Array, y: Array, source: Array) -> Tables:
        x, y = (np.require(array, self.real, ["C", "W"]) for array in (x, y))
        return Tables(x, y, source)

    def _shares(self, n_rows: int) -> int:
        """Among how many threads each member's rows are split. Only a few large members need that."""
        return min(n_threads() // len(self), int(n_rows * self.row_seconds / _SHARE_SECONDS))

    def _by_rows(self, mode: int, tables: Tables, rows: Array, shares: int, width: int) -> tuple[Array, Array]:
        """Give each thread a run of the rows (M, n). Returns (shares, M, 2) totals and (shares, M, width)."""
        totals, results = np.zeros((shares, len(self), 2)), np.zeros((shares, len(self), width), self.real)
        length = -(-rows.shape[1] // shares)
        parts = [np.ascontiguousarray(rows[:, None, i * length : (i + 1) * length]) for i in range(shares)]

        def work(start: int, stop: int) -> None:
            for share, m in (divmod(piece, len(self)) for piece in range(start, stop)):
                self._run(m, m + 1, mode, tables, parts[share], self._no_lr, totals[share], results[share])

        spread(work, shares * len(self))
        return totals, results

    def train(self, tables: Tables, rows: Array, lr: Array) -> None:
        if self._shares(rows.shape[2]) < 2:
            return self._spread(kernel.TRAIN, tables, rows, np.ascontiguousarray(lr), self._totals, self._no_result)
        for step in range(rows.shape[1]):
            gradients, totals = self._gradient(tables, rows[:, step])
            self._totals += totals
            self.apply(torch.from_numpy(gradients), np.where(totals[:, 1] > 0, lr[:, step], -1.0))

    def _gradient(self, tables: Tables, rows: Array) -> tuple[Array, Array]:
        if (shares := self._shares(rows.shape[1])) > 1:
            totals, parts = self._by_rows(kernel.GRADIENT, tables, rows, shares, self.layout.size)
            total = totals.sum(axis=0)
            weights = (totals[..., 1] / np.maximum(total[:, 1], 1)).astype(self.real)
            return np.einsum("sm,smp->mp", weights, parts), total
        total, gradients = np.zeros((len(self), 2)), np.zeros((len(self), self.layout.size), self.real)
        self._spread(kernel.GRADIENT, tables, rows[:, None], self._no_lr, total, gradients)
        return gradients, total

    def gradient(self, tables: Tables, rows: Array) -> tuple[Tensor, Tensor]:
        gradients, totals = self._gradient(tables, rows)
        return torch.from_numpy(gradients), torch.from_numpy(totals)

    def predict(self, tables: Tables, rows: Array) -> Array:
        n_rows, n_out = rows.shape[1], self._sizes[-1]
        if (shares := self._shares(n_rows // 3)) > 1:
            _, parts = self._by_rows(kernel.PREDICT, tables, rows, shares, -(-n_rows // shares) * n_out)
            return np.concatenate(parts, axis=1).reshape(len(self), -1, n_out)[:, :n_rows]
        result = np.zeros((len(self), n_rows * n_out), self.real)
        self._spread(kernel.PREDICT, tables, rows[:, None], self._no_lr, self._totals, result)
        return result.reshape(len(self), n_rows, n_out)

    def score(self, tables: Tables, rows: Array) -> Array:
        if (shares := self._shares(rows.shape[1] // 3)) > 1:
            return mean_losses(self._by_rows(kernel.SCORE, tables, rows, shares, 0)[0].sum(axis=0))
        totals = np.zeros((len(self), 2))
        self._spread(kernel.SCORE, tables, rows[:, None], self._no_lr, totals, self._no_result)
        return mean_losses(totals)
