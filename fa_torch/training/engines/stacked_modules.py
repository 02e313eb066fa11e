"""The `stacked` engine for a user's own module, whose members `vmap` batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.compiled.threads import one_core
from fa_torch.models.description import has_hooks
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import evaluating, training
from fa_torch.training.engines.base import Support, Tables, Workload, autocast
from fa_torch.training.engines.stacked import CHUNK_VALUES, StackedEngine

_EVALUATED_ROWS = 2048


class Group(NamedTuple):
    """Members whose batches have one size. A module may mix its rows, so a short batch is never padded."""

    members: Tensor | slice
    n_rows: int


class StackedModules(StackedEngine):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._module = work.modules[0]  # Only its code runs: `functional_call` supplies the tensors.
        self._names = [name for name, _ in (*self._module.named_parameters(), *self._module.named_buffers())]
        self._learned = [place for place, tensor in enumerate(module_tensors(self._module)) if tensor.requires_grad]

    @classmethod
    def supports(cls, work: Workload) -> Support:
        if work.data_parallel:
            return Support("it does not share batches among ranks")
        if not work.modules or work.example is None:
            return Support("it has no module and rows to try")
        module = work.modules[0]
        if has_hooks(module):
            return Support("the module has hooks")
        if list(module.buffers()):
            return Support("the module has buffers")
        if len(list(module.named_modules(remove_duplicate=False))) != len(list(module.modules())):
            return Support("the module holds one layer twice")  # functional_call would not put its weights back.
        return cls(work.subset([0, 0]))._try(work.example.to(work.device).expand(2, *work.example.shape))

    @torch.enable_grad()
    def _try(self, x: Tensor) -> Support:
        blocks = self._leaves(slice(None))
        try:
            with evaluating(self._module):
                self._forward(blocks, x)
            with training(self._module):
                outputs = self._forward(blocks, x)
            gradients = torch.autograd.grad(outputs.sum(), [blocks[at] for at in self._learned], allow_unused=True)
        except RuntimeError as error:  # A random draw, a branch on the data, or an operation that vmap lacks.
            return Support(f"vmap cannot batch the module ({str(error).partition('. ')[0]})")
        return Support("a parameter gets no gradient" if any(own is None for own in gradients) else None)

    def step_seconds(self, batch_size: int) -> float:
        return 5e-4 + len(self) * batch_size * (6 * self.work.layout.size / 5e10 + 1e-7)

    def _groups(self, counts: Array, tables: Tables) -> Iterator[Group]:
        """counts: (M,) rows of each member. A large group is cut, to bound its activations."""
        values_per_row = max(256, 32 * tables.x[0, 0].numel())
        for n_rows in set(counts.tolist()) - {0}:
            members, most = np.flatnonzero(counts == n_rows), max(1, CHUNK_VALUES // (n_rows * values_per_row))
            if len(members) == len(self) <= most:
                yield Group(slice(None), n_rows)
            else:
                yield from (Group(some, n_rows) for some in torch.from_numpy(members).to(self.device).split(most))

    def _leaves(self, members: Tensor | slice) -> list[Tensor]:
        return [block[members].detach().requires_grad_(at in self._learned) for at, block in enumerate(self._blocks)]

    def _forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        """(M, B, ...) -> (M, B, K)."""

        def one_member(tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
            outputs: Tensor = torch.func.functional_call(
                self._module, dict(zip(self._names, tensors, strict=True)), rows
            )
            return outputs.reshape(len(rows), -1)

        with autocast(self.work.precision, self.device):
            stacked: Tensor = torch.vmap(one_member)(list(blocks), x)
        return stacked.to(self.dtype)

    def _mean_loss(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor, group: Group) -> Tensor:
        batch = tables.source[group.members, None], rows[group.members, : group.n_rows]
        return self.work.loss.of_rows(self._forward(blocks, tables.x[batch]), tables.y[batch]).mean(dim=1)

    @torch.enable_grad()
    def _backward(self, tables: Tables, rows: Tensor, counts: Array) -> Tensor:
        """Fill self._gradient, and return the (M,) summed losses."""
        total = torch.zeros_like(self.loss_sum)
        self._gradient.zero_()
        for group in self._groups(counts, tables):
            blocks = self._leaves(group.members)
            losses = self._mean_loss(blocks, tables, rows, group)
            gradients = torch.autograd.grad(losses.sum(), [blocks[at] for at in self._learned], materialize_grads=True)
            for at, gradient in zip(self._learned, gradients, strict=True):
                self._gradient_blocks[at][group.members] = gradient
            total[group.members] = losses.detach().double() * group.n_rows
        return total

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        counts = (rows >= 0).sum(dim=2)
        with one_core(self.step_seconds(rows.shape[2]) < 8e-4), training(self._module):
            for step, host_counts in enumerate(counts.T.cpu().numpy()):
                self.loss_sum += self._backward(tables, rows[:, step], host_counts)
                self._update(lr[:, step], counts[:, step] > 0)
        self.row_count += counts.sum(dim=1)

    def _evaluated(self, tables: Tables, rows: Tensor) -> Iterator[tuple[list[Tensor], int, Group]]:
        """Pieces of the rows: their members' tensors, the place of their first row, and their group."""
        counts = (rows >= 0).sum(dim=1).cpu().numpy()
        with torch.no_grad(), evaluating(self._module):
            for start in range(0, counts.max(), _EVALUATED_ROWS):
                for group in self._groups((counts - start).clip(0, _EVALUATED_ROWS), tables):
                    yield self._leaves(group.members), start, group

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        outputs = self.weights.new_zeros(*rows.shape, 0)
        for blocks, start, (members, n_rows) in self._evaluated(tables, rows):
            piece = self._forward(blocks, tables.x[tables.source[members, None], rows[members, start : start + n_rows]])
            outputs = outputs if outputs.numel() else outputs.new_zeros(*rows.shape, piece.shape[2])
            outputs[members, start : start + n_rows] = piece
        return outputs

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total = torch.zeros_like(self.loss_sum)
        for blocks, start, group in self._evaluated(tables, rows):
            total[group.members] += self._mean_loss(blocks, tables, rows[:, start:], group).double() * group.n_rows
        return total / (rows >= 0).sum(dim=1)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        with training(self._module):
            self._backward(tables, rows, (rows >= 0).sum(dim=1).cpu().numpy())
        return self._gradient.clone()
