"""The `module` engine: a plain PyTorch loop, one member at a time. It trains the modules that it is given in place."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fa_torch.errors import UserError
from fa_torch.jit.threads import one_core
from fa_torch.models.modes import default_generator, evaluating, seeded, step_seed, training
from fa_torch.training.engines.base import (
    EVALUATED_ROWS,
    Engine,
    StateDict,
    Support,
    Tables,
    Workload,
    matmul_precision,
)
from fa_torch.training.engines.data_parallel import DataParallelLearner
from fa_torch.training.engines.learner import Learner
from fa_torch.training.inputs import Batch, map_tensors

_GATHERED_VALUES = 2**16
_SMALL_STEP_SECONDS = 5e-4  # A second thread only slows a step as short as this.


def _table(tables: Tables, source: int) -> Batch:
    inputs, targets, weights = map_tensors(lambda values: values[source], (tables.x, tables.y, tables.row_weights))
    return Batch(inputs, targets, 0, weights)


def _select(table: Batch, rows: Tensor) -> Batch:
    def select(values: Tensor) -> Tensor:
        return values.index_select(0, rows.to(values.device))

    weights = None if table.weights is None else select(table.weights)
    return Batch(map_tensors(select, table.inputs), map_tensors(select, table.targets), rows.shape[0], weights)


def _gathered(table: Batch, rows: Tensor, counts: list[int]) -> Iterator[Batch]:
    """The batches that are not empty. Small ones are gathered many at a time."""
    x, y = table.inputs, table.targets
    is_plain = isinstance(x, Tensor) and isinstance(y, Tensor) and table.weights is None
    if not is_plain or (n_steps := _GATHERED_VALUES // (rows.shape[1] * (x[0].numel() + y[0].numel()))) < 2:
        yield from (_select(table, own[:count]) for own, count in zip(rows, counts, strict=True) if count)
        return
    for start in range(0, len(counts), n_steps):
        if any(counts[start : start + n_steps]):
            selected = _select(table, rows[start : start + n_steps].clamp(min=0).flatten())
            # Unlike `split`, this gives tensors that a model may change in place.
            pieces = (values.unsafe_split(rows.shape[1]) for values in (selected.inputs, selected.targets))
            for inputs, targets, count in zip(*pieces, counts[start : start + n_steps], strict=True):
                if count == rows.shape[1]:
                    yield Batch(inputs, targets, count)
                elif count:
                    yield Batch(inputs[:count], targets[:count], count)


class ModuleEngine(Engine):
    name = "module"

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        modules, self._network_weights = work.modules, None
        if work.network and not modules:
            self._network_weights = work.weights()
            modules = [work.network.module(weights) for weights in self._network_weights]
        kind = DataParallelLearner if work.data_parallel else Learner
        self.learners = [kind(module.to(self.device), work, member) for member, module in enumerate(modules)]

    @classmethod
    def supports(cls, work: Workload) -> Support:
        return Support()

    def step_seconds(self, batch_size: int) -> float:
        return len(self) * (2e-4 + batch_size * self.work.module_row_seconds)

    def _seeded(self, member: int, step: int) -> AbstractContextManager[None]:
        return seeded(step_seed(self.work.seeds[member], step), self.device) if self.work.seeds else nullcontext()

    def train_member(self, member: int, steps: Iterable[tuple[Sequence[Batch], float]]) -> None:
        """steps: for each, the batches to accumulate and the step size."""
        learner, generator = self.learners[member], default_generator(self.device)
        precision = matmul_precision(self.work.precision)
        with self._seeded(member, learner.steps), training(learner.module), torch.enable_grad(), precision:
            for batches, lr in steps:
                learner.step(batches, lr)
                if self.work.seeds:
                    generator.manual_seed(step_seed(self.work.seeds[member], learner.steps))
        loss_sum, row_count = learner.take_losses()
        self.loss_sum[member] += loss_sum
        self.row_count[member] += row_count
        self.steps[member] = learner.steps

    def _steps(self, tables: Tables, source: int, rows: Tensor, lr: Tensor) -> Iterator[tuple[list[Batch], float]]:
        size, counts = self.work.accumulated_rows, (rows >= 0).sum(dim=1).tolist()
        taken = [(step, step_size) for step, step_size in enumerate(lr.tolist()) if counts[step]]
        for batch, (step, step_size) in zip(_gathered(_table(tables, source), rows, counts), taken, strict=True):
            if tables.read_inputs:
                batch = batch._replace(inputs=tables.read_inputs(source, rows[step, : batch.n_rows]))
            parts = batch.split(size) if size else [batch]
            if not (parts := [part for part in parts if part.n_rows >= self.work.fewest_rows]):
                raise UserError("Batch normalisation needs 2 rows or more in a batch, and this one has 1.")
            yield parts, step_size

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        with one_core(self.step_seconds(rows.shape[2]) < _SMALL_STEP_SECONDS * len(self)):
            for member, source in enumerate(tables.source.tolist()):
                self.train_member(member, self._steps(tables, source, rows[member], lr[member]))

    def _evaluated(self, tables: Tables, rows: Tensor) -> Iterator[tuple[int, int, Batch]]:
        """Pieces of the rows: their member, the place of their first row, and the rows themselves."""
        for m, (learner, source) in enumerate(zip(self.learners, tables.source.tolist(), strict=True)):
            table, own = _table(tables, source), rows[m][rows[m] >= 0]
            with torch.no_grad(), evaluating(learner.module):
                for start in range(0, len(own), EVALUATED_ROWS):
                    with self._seeded(m, start):
                        yield m, start, _select(table, own[start : start + EVALUATED_ROWS])

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        outputs = torch.zeros(*rows.shape, 0, dtype=self.dtype, device=self.device)
        for m, start, batch in self._evaluated(tables, rows):
            piece = self.work.outputs(self.learners[m].module, batch).reshape(batch.n_rows, -1)
            outputs = outputs if outputs.numel() else outputs.new_zeros(*rows.shape, piece.shape[1])
            outputs[m, start : start + len(piece)] = piece
        return outputs

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total = torch.zeros_like(self.loss_sum)
        for m, _, batch in self._evaluated(tables, rows):
            total[m] += self.work.loss_on(self.learners[m].module, batch).double() * batch.n_rows
        return total / (rows >= 0).sum(dim=1).to(self.device)

    @torch.enable_grad()
    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        before, gradients = self.get_weights(), []
        for m, (learner, source) in enumerate(zip(self.learners, tables.source.tolist(), strict=True)):
            batch = _select(_table(tables, source), rows[m][rows[m] >= 0])
            learner.module.zero_grad()
            with self._seeded(m, learner.steps), training(learner.module):
                self.work.loss_on(learner.module, batch).backward()
            gradients.append(self._pack([own if own is None else own.grad for own in learner.tensors()]))
        self.set_weights(before)  # Only a training step updates running statistics.
        return torch.stack(gradients)

    def _pack(self, tensors: Sequence[Tensor | None]) -> Tensor:
        return self.work.layout.pack(tensors, self.dtype, self.device)

    def get_weights(self) -> Tensor:
        if self._network_weights is not None:
            return self._network_weights
        unknown = torch.tensor(torch.nan, device="cpu")  # Marks a buffer that `set_weights` must leave alone.
        members = ([unknown if own is None else own for own in learner.tensors()] for learner in self.learners)
        return torch.stack([self._pack(tensors) for tensors in members])

    def set_weights(self, weights: Tensor) -> None:
        for learner, own in zip(self.learners, weights, strict=True):
            tensors, views = learner.tensors(), self.work.layout.views(own)
            for at in range(len(list(learner.module.parameters())), len(tensors)):
                tensors[at] = None if views[at].isnan().all() else tensors[at]
            self.work.layout.unpack(own, tensors)

    def state_dict(self) -> StateDict:
        states = [learner.optimizer_state() for learner in self.learners]
        stacked = {
            name: pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)
            for name in states[0]
            for values in [[own[name] for own in states]]
        }
        return super().state_dict() | stacked

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        for m, learner in enumerate(self.learners):
            learner.load_optimizer_state({name: values[m] for name, values in state.items()})
