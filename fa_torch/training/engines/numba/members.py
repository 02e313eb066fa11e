"""The kernel for one member at a time, which an agent calls from inside its own compiled loop."""

from typing import NamedTuple, Self

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_internal
from fa_torch.training.engines.numba.engine import NumbaEngine
from fa_torch.training.engines.numba.kernel import (
    PREDICT,
    TRAIN,
    KernelBatches,
    KernelNetwork,
    KernelOptimizer,
    KernelResults,
    Scratch,
    run,
)


class CompiledNetworks(NamedTuple):
    """An engine's arrays, for the thread that made this."""

    network: KernelNetwork
    optimizer: KernelOptimizer
    weights: Array  # (M, P)
    source: Array  # (M,): each member reads its own table.
    totals: KernelResults
    no_lr: Array
    scratch: Scratch

    @classmethod
    def of(cls, engine: NumbaEngine) -> Self:
        weights = engine.weights.numpy()
        totals = KernelResults(engine.loss_sum.numpy(), engine.row_count.numpy(), weights[:0])
        source, no_lr = np.arange(len(engine)), np.empty((0, 0))
        return cls(engine.kernel_network, engine.kernel_optimizer, weights, source, totals, no_lr, engine.scratch())


@jit_internal
def _run_member(
    networks: CompiledNetworks, m: int, mode: int, weights: Array, batches: KernelBatches, results: KernelResults
) -> None:
    run(m, m + 1, mode, networks.network, networks.optimizer, weights, batches, results, networks.scratch)


@jit_internal
def predict_member(networks: CompiledNetworks, m: int, weights: Array, x: Array, rows: Array, outputs: Array) -> None:
    """weights: (M, P), the networks' own or a target network's. x: (M, N, D), rows: (M, 1, B), outputs: (M, B K)."""
    results = KernelResults(networks.totals.loss_sum, networks.totals.row_count, outputs)
    batches = KernelBatches(x, x, networks.source, rows, networks.no_lr)
    _run_member(networks, m, np.int64(PREDICT), weights, batches, results)  # type: ignore[arg-type]


@jit_internal
def train_member(networks: CompiledNetworks, m: int, x: Array, y: Array, rows: Array, lr: Array) -> None:
    """One step. x: (M, N, D), y: (M, N, K), rows: (M, 1, B) and lr: (M, 1)."""
    batches = KernelBatches(x, y, networks.source, rows, lr)
    _run_member(networks, m, np.int64(TRAIN), networks.weights, batches, networks.totals)  # type: ignore[arg-type]
