"""Hands a stack's tensors to the compiled kernel, and shares the work among the cores."""

import threading

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.jit.threads import n_threads, parallel_for
from fa_torch.models.description import Network
from fa_torch.training import losses
from fa_torch.training.engines.base import FlatEngine, Support, Tables, Workload
from fa_torch.training.engines.numba import kernel
from fa_torch.training.engines.numba.kernel import (
    KernelBatches,
    KernelNetwork,
    KernelOptimizer,
    KernelResults,
    Scratch,
)
from fa_torch.training.optimizers import Hyperparameters

_SHARE_SECONDS = 2e-4  # The least part of a step that is worth a thread of its own.
_HYPERPARAMETERS = np.dtype([(name, np.float64) for name in Hyperparameters._fields])
_NO_LR = np.empty((0, 0))
_LOSS_CODES: dict[object, int] = {
    losses.squared: kernel.SQUARED,
    losses.logistic: kernel.LOGISTIC,
    losses.huber: kernel.HUBER,
    losses.cross_entropy: kernel.SOFTMAX,
}


def _layer_records(network: Network) -> Array:
    starts, sizes = [block.start for block in network.layout.blocks], network.sizes
    weights, biases = (starts[::2], starts[1::2]) if network.bias else (starts, [-1] * len(starts))
    columns = sizes[:-1], sizes[1:], weights, biases, np.cumsum([0, *sizes[:-2]])
    return np.array(list(zip(*columns, strict=True)), kernel.LAYER)


def kernel_optimizer(engine: FlatEngine) -> KernelOptimizer:
    """It shares the memory of the engine, which is on the CPU."""
    spec = engine.work.optimizer
    tensors = (tensor.numpy() for tensor in (engine.penalised, *engine.optimizer))
    return KernelOptimizer(spec.method == "adam", np.array(spec.hyperparameters, _HYPERPARAMETERS), *tensors)


def update(optimizer: KernelOptimizer, weights: Array, gradients: Array, lr: Array, moving: Array) -> None:
    """`kernel.update` on all cores."""
    arguments = optimizer, weights, gradients, np.ascontiguousarray(lr), np.ascontiguousarray(moving)
    parallel_for(lambda start, stop: kernel.update(start, stop, *arguments), len(weights), gradients.size * 5e-10)


class NumbaEngine(FlatEngine):
    name = "numba"

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        assert work.network is not None and isinstance(work.loss, losses.RowLoss)
        self._network, self._weights, self._row_seconds = work.network, self.weights.numpy(), work.network.row_seconds()
        loss = _LOSS_CODES[work.loss.function]
        loss = kernel.LOGISTIC if loss == kernel.SOFTMAX and work.network.sizes[-1] == 1 else loss
        self.kernel_network = KernelNetwork(_layer_records(work.network), loss, work.loss.chosen_output)
        self.kernel_optimizer = kernel_optimizer(self)
        self._totals = KernelResults(self.loss_sum.numpy(), self.row_count.numpy(), self._weights[:0])
        self._members = np.arange(len(work))
        self._scratch: dict[int, Scratch] = {}

    @classmethod
    def supports(cls, work: Workload) -> Support:
        if work.network is None:
            return Support("the model is not a plain network of linear layers and ReLUs")
        if not isinstance(work.loss, losses.RowLoss) or work.loss.function not in _LOSS_CODES:
            return Support("it does not know this loss")
        if work.device.type != "cpu" or work.precision == "bfloat16":
            return Support("it runs on a CPU, in float32 or float64")
        return Support(work.needs_module_engine)

    def step_seconds(self, batch_size: int) -> float:
        return len(self._weights) * (batch_size * self._row_seconds + 1e-7 + 2e-10 * self._network.layout.size)

    def scratch(self) -> Scratch:
        """The calling thread's."""
        if (thread := threading.get_ident()) not in self._scratch:
            size, sizes = self._weights.shape[1], self._network.sizes
            widest, activations = kernel.CHUNK * max(sizes[1:]), kernel.CHUNK * sum(sizes)
            lengths = [size, size, widest, widest, activations, kernel.CHUNK]
            parts = torch.zeros(sum(lengths), dtype=self.dtype).split(lengths)  # torch aligns it to a cache line.
            self._scratch[thread] = Scratch(*(part.numpy() for part in parts))
            self._scratch[thread].ones[:] = 1
        return self._scratch[thread]

    def _batches(self, tables: Tables, rows: Array, lr: Array = _NO_LR) -> KernelBatches:
        x, y = (np.ascontiguousarray(tensor.numpy(), self._weights.dtype) for tensor in (tables.x, tables.y))
        return KernelBatches(x, y, tables.source.numpy(), np.ascontiguousarray(rows), np.ascontiguousarray(lr))

    def _run(self, start: int, stop: int, mode: int, batches: KernelBatches, results: KernelResults) -> None:
        network, optimizer = self.kernel_network, self.kernel_optimizer
        kernel.run(start, stop, mode, network, optimizer, self._weights, batches, results, self.scratch())

    def _run_members(self, mode: int, batches: KernelBatches, values: Array | None = None) -> None:
        """Each thread takes whole members. values: where outputs go."""
        results = (
            self._totals if values is None else KernelResults(self._totals.loss_sum, self._totals.row_count, values)
        )
        seconds = batches.rows.shape[1] * self.step_seconds(batches.rows.shape[2]) / (1 if mode == kernel.TRAIN else 3)
        parallel_for(lambda start, stop: self._run(start, stop, mode, batches, results), len(self._weights), seconds)

    def step_on_host(self, x: Array, y: Array, rows: Array, lr: Array) -> None:
        """`train` for an agent's own batches, (M, B, ...), without the cost of making tensors."""
        self._run_members(kernel.TRAIN, KernelBatches(x, y, self._members, rows, lr))

    def predict_on_host(self, x: Array, rows: Array) -> Array:
        outputs = np.empty((len(x), x.shape[1] * self._network.sizes[-1]), x.dtype)
        self._run_members(kernel.PREDICT, KernelBatches(x, x, self._members, rows, _NO_LR), outputs)
        return outputs.reshape(*x.shape[:2], -1)

    def _threads_per_member(self, n_rows: int) -> int:
        """Only a few large members need their rows split."""
        return max(1, min(n_threads() // len(self._weights), int(n_rows * self._row_seconds / _SHARE_SECONDS)))

    def _run_once(self, mode: int, tables: Tables, rows: Array) -> list[KernelResults]:
        """One pass over rows (M, n), without a step. There is a result for each run of rows that a thread took."""
        n_members, n_rows = rows.shape
        work = n_rows if mode == kernel.GRADIENT else n_rows // 3  # A forward pass is a third of a step.
        n_parts = self._threads_per_member(work)
        length = -(-n_rows // n_parts)
        width = {kernel.PREDICT: length * self._network.sizes[-1], kernel.GRADIENT: self._weights.shape[1]}.get(mode, 0)
        batches = [self._batches(tables, rows[:, None, i * length : (i + 1) * length]) for i in range(n_parts)]
        results = [
            KernelResults(np.zeros(n_members), np.zeros(n_members), np.zeros((n_members, width), self._weights.dtype))
            for _ in batches
        ]

        def run_pieces(start: int, stop: int) -> None:
            for part in range(start // n_members, -(-stop // n_members)):
                first, last = max(0, start - part * n_members), min(n_members, stop - part * n_members)
                self._run(first, last, mode, batches[part], results[part])

        parallel_for(run_pieces, n_parts * n_members, n_members * work * self._row_seconds)
        return results

    def _gradient(self, tables: Tables, rows: Array) -> KernelResults:
        loss_sums, counts, gradients = zip(*self._run_once(kernel.GRADIENT, tables, rows), strict=True)
        count = np.sum(counts, axis=0)
        for gradient, share in zip(gradients, counts / count.clip(min=1), strict=True):
            gradient *= share[:, None].astype(gradient.dtype)
        return KernelResults(np.sum(loss_sums, axis=0), count, sum(gradients[1:], gradients[0]))

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        batches, (_, n_steps, size) = self._batches(tables, rows.numpy(), lr.numpy()), rows.shape
        if self._threads_per_member(size) == 1:
            return self._run_members(kernel.TRAIN, batches)
        for step in range(n_steps):
            found = self._gradient(tables, batches.rows[:, step])
            self._totals.loss_sum[:] += found.loss_sum
            self._totals.row_count[:] += found.row_count
            update(self.kernel_optimizer, self._weights, found.values, batches.lr[:, step], found.row_count > 0)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._gradient(tables, rows.numpy()).values)

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        parts = [found.values for found in self._run_once(kernel.PREDICT, tables, rows.numpy())]
        outputs = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return torch.from_numpy(outputs.reshape(len(outputs), -1, self._network.sizes[-1])[:, : rows.shape[1]])

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        loss_sums, counts, _ = zip(*self._run_once(kernel.EVALUATE, tables, rows.numpy()), strict=True)
        return torch.from_numpy(np.sum(loss_sums, axis=0)) / torch.from_numpy(np.sum(counts, axis=0))
