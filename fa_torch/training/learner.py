"""A stack of models with their optimiser: what the Trainer and the neural agents both update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array, State
from fa_torch.compiled.threads import spread
from fa_torch.config.fit import FitConfig
from fa_torch.training import kernel
from fa_torch.training.codes import L1, L2
from fa_torch.training.layout import Layout


@dataclass(frozen=True)
class Rule:
    """The objective and the update of each member."""

    loss: int  # One of training.codes.
    adam: bool
    hyper: Array  # (M, 6), in the columns that training.codes names.
    seeds: Array  # (M,), for modules that draw random numbers.
    chosen: bool = False  # A row of y is (target, index), and only the output at that index has a loss.

    @classmethod
    def of(cls, loss: int, fits: Sequence[FitConfig], seeds: Sequence[int], chosen: bool = False) -> Self:
        """From each member's settings, whose penalties are numbers by now."""
        adam = fits[0].method == "adam"
        hyper = [(f.l1, f.l2 or 0.0, f.weight_decay, f.beta1 if adam else f.momentum, f.beta2, f.eps) for f in fits]
        return cls(loss, adam, np.array(hyper, dtype=np.float64), np.array(seeds, dtype=np.int64), chosen)


class Tables(NamedTuple):
    """Rows to learn from, as `Learner.tables` put them where the learner computes."""

    x: Any  # (G, N, D)
    y: Any  # (G, N, K)
    source: Any  # (M,) the table that each member reads.


class Learner(ABC):
    """M models of one shape. Members never affect one another.

    Rows are named by int32 arrays on the host, with -1 after the last row of a short batch. A member
    whose batch is empty takes no step.
    """

    row_seconds: float  # A guess at one core's time to train one member on one row,
    step_seconds: float  # and at what each step of the whole stack costs besides.
    fewest_rows = 1  # A smaller batch cannot be trained on.

    def __init__(self, layout: Layout, weights: Tensor, rule: Rule) -> None:
        self.layout, self.rule, self.device = layout, rule, weights.device
        self.real = np.float64 if weights.dtype == torch.float64 else np.float32
        self.store = weights.new_zeros((3, *weights.shape))  # Weights, and the optimiser's two moments.
        self.store[0] = weights
        self.steps = torch.zeros(len(weights), dtype=torch.int64, device=self.device)
        # Each member's summed training loss and count of rows, until `take_losses`.
        self.totals = torch.zeros((len(weights), 2), dtype=torch.float64, device=self.device)
        self._penalised = layout.penalised.astype(self.real)
        self._own = np.arange(len(weights))
        self._in_order: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._own)

    @property
    def weights(self) -> Tensor:
        """(M, P). Change it in place only."""
        return self.store[0]

    @cached_property
    def first_member(self) -> list[Tensor]:
        """A view of each block of member 0's weights."""
        return self.layout.views(self.weights[0])

    @abstractmethod
    def tables(self, x: Array, y: Array, source: Array) -> Tables:
        """On the CPU this shares the arrays' memory when they have the learner's dtype."""

    @abstractmethod
    def train(self, tables: Tables, rows: Array, lr: Array) -> None:
        """Take S steps. rows: (M, S, B), and lr: (M, S) float64."""

    @abstractmethod
    def gradient(self, tables: Tables, rows: Array) -> tuple[Tensor, Tensor]:
        """For rows (M, B): the (M, P) gradient of the mean loss, and the (M, 2) summed loss and count."""

    @abstractmethod
    def predict(self, tables: Tables, rows: Array) -> Array:
        """(M, n) -> (M, n, K) outputs, which mean nothing where the row is -1."""

    @abstractmethod
    def score(self, tables: Tables, rows: Array) -> Array:
        """(M, n) -> (M,) mean loss, without penalties. NaN for a member with no rows."""

    def apply(self, gradients: Tensor, lr: Array) -> None:
        """One step along gradients, which it overwrites. lr: (M,), negative for members that stay."""
        rule, steps, store, found = self.rule, self.steps.numpy(), self.store.numpy(), gradients.numpy()
        spread(
            lambda a, b: kernel.update(a, b, rule.adam, rule.hyper, lr, steps, self._penalised, store, found),
            len(self),
            found.size * 5e-10,
        )

    def step(self, x: Array, y: Array, lr: Array) -> None:
        """One step of each member on its own batch. x: (M, B, D), y: (M, B, K), lr: (M,)."""
        self.train(self._batch_tables(x, y), self._all_rows(x.shape[1]), lr[:, None])

    def outputs(self, x: Array) -> Array:
        """Each member on its own rows. (M, n, D) -> (M, n, K)."""
        return self.predict(self.tables(x, x[:, :0], self._own), self._all_rows(x.shape[1])[:, 0])

    def _batch_tables(self, x: Array, y: Array) -> Tables:
        return self.tables(x, y, self._own)

    def _all_rows(self, count: int) -> Array:
        if count not in self._in_order:
            if len(self._in_order) > 8:
                self._in_order.clear()
            self._in_order[count] = np.tile(np.arange(count, dtype=np.int32), (len(self), 1, 1))
        return self._in_order[count]

    def take_losses(self) -> Array:
        """(M,) mean loss of the batches trained on since the last call. NaN where there were none."""
        losses = mean_losses(self.totals.cpu().numpy())
        self.totals.zero_()
        return losses

    def penalty(self) -> tuple[Tensor, Tensor]:
        """l1 Σ|w| + l2 Σw², (M,), and its gradient, (M, P)."""
        hyper = torch.as_tensor(self.rule.hyper).to(self.weights)
        w = self.weights * torch.as_tensor(self._penalised, device=self.device)
        l1, l2 = hyper[:, L1, None], hyper[:, L2, None]
        return (l1 * w.abs() + l2 * w.square()).sum(dim=1), l1 * w.sign() + 2 * l2 * w

    def state(self) -> State:
        parts = {"store": self.store, "steps": self.steps, "totals": self.totals}
        return {name: tensor.cpu().numpy() for name, tensor in parts.items()}

    def restore(self, state: State) -> None:
        for name in ("store", "steps", "totals"):
            getattr(self, name).copy_(torch.tensor(state[name]))


def mean_losses(totals: Array) -> Array:
    means: Array = totals[:, 0] / np.where(totals[:, 1] > 0, totals[:, 1], np.nan)
    return means
