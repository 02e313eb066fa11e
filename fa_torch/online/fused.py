"""Call the Trainer's CPU kernel for one member from inside an agent's own compiled loop."""

from typing import NamedTuple, Self

import numpy as np
import torch

from fa_torch.arrays import Array
from fa_torch.compiled.jit import part
from fa_torch.training.explicit import layer_table
from fa_torch.training.kernel import CHUNK, run
from fa_torch.training.layout import Network
from fa_torch.training.learner import Learner


class Nets(NamedTuple):
    """What the kernel needs, besides weights and rows. Each thread must have its own."""

    layers: Array
    loss: int
    chosen: bool
    adam: bool
    hyper: Array
    penalised: Array
    steps: Array
    own: Array  # (M,): each member reads its own table.
    totals: Array
    scratch: Array

    @classmethod
    def of(cls, learner: Learner, network: Network) -> Self:
        rule, count, sizes = learner.rule, len(learner), network.sizes
        room = 2 * network.layout.size + CHUNK * (2 * max(sizes[1:]) + sum(sizes) + 1)
        scratch = torch.empty(room, dtype=learner.store.dtype).numpy()  # Aligned.
        scratch[:-CHUNK], scratch[-CHUNK:] = 0, 1
        fixed = layer_table(network), rule.loss, rule.chosen, rule.adam, rule.hyper
        penalised = network.layout.penalised.astype(learner.real)
        return cls(*fixed, penalised, learner.steps.numpy(), np.arange(count), np.zeros((count, 2)), scratch)


@part
def run_member(
    nets: Nets, m: int, mode: int, store: Array, x: Array, y: Array, rows: Array, lr: Array, result: Array
) -> None:
    """`training.kernel.run` for member m alone."""
    run(
        m, m + 1, mode, nets.layers, nets.loss, nets.chosen, nets.adam, nets.hyper, nets.penalised, store, nets.steps,
        x, y, nets.own, rows, lr, nets.totals, result, nets.scratch,
    )  # fmt: skip
