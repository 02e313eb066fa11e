"""The `module` engine: a plain PyTorch loop, one member at a time. It trains the modules that it is given in place."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fa_torch.compiled.threads import one_core
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import default_generator, evaluating, seeded, step_seed, training
from fa_torch.training.engines.base import Engine, StateDict, Support, Tables, Workload
from fa_torch.training.engines.data_parallel import DataParallelLearner
from fa_torch.training.engines.learner import Batch, Learner

_EVALUATED_ROWS = 8192


def _batch(tables: Tables, source: int, rows: Tensor) -> Batch:
    return Batch(tables.x[source].index_select(0, rows), tables.y[source].index_select(0, rows))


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
        return len(self) * (2e-4 + batch_size * (6 * self.work.layout.size / 5e10 + 1e-7))

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        generator, counts, step_sizes = default_generator(self.device), (rows >= 0).sum(dim=2).tolist(), lr.tolist()
        small = self.step_seconds(rows.shape[2]) < 5e-4 * len(self)
        for m, (learner, source) in enumerate(zip(self.learners, tables.source.tolist(), strict=True)):
            with one_core(small), seeded(0, self.device), training(learner.module):
                for batch, count, step_size in zip(rows[m], counts[m], step_sizes[m], strict=True):
                    if count:
                        generator.manual_seed(step_seed(self.work.seed(m), learner.steps))
                        learner.step(_batch(tables, source, batch[:count]), step_size)
        self._collect_counts()

    def _collect_counts(self) -> None:
        for m, learner in enumerate(self.learners):
            loss_sum, row_count = learner.take_losses()
            self.loss_sum[m] += loss_sum
            self.row_count[m] += row_count
            self.steps[m] = learner.steps

    def _evaluated(self, tables: Tables, rows: Tensor) -> Iterator[tuple[int, int, Batch]]:
        """Pieces of the rows: their member, the place of their first row, and the rows themselves."""
        for m, (learner, source) in enumerate(zip(self.learners, tables.source.tolist(), strict=True)):
            own = rows[m][rows[m] >= 0]
            with torch.no_grad(), seeded(self.work.seed(m), self.device), evaluating(learner.module):
                for start in range(0, len(own), _EVALUATED_ROWS):
                    yield m, start, _batch(tables, source, own[start : start + _EVALUATED_ROWS])

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        outputs = torch.zeros(*rows.shape, 0, dtype=self.dtype, device=self.device)
        for m, start, batch in self._evaluated(tables, rows):
            piece = self.learners[m].outputs(batch).reshape(batch.n_rows, -1)
            outputs = outputs if outputs.numel() else outputs.new_zeros(*rows.shape, piece.shape[1])
            outputs[m, start : start + len(piece)] = piece
        return outputs

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total = torch.zeros_like(self.loss_sum)
        for m, _, batch in self._evaluated(tables, rows):
            total[m] += self.learners[m].loss(batch).double() * batch.n_rows
        return total / (rows >= 0).sum(dim=1)

    @torch.enable_grad()
    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        before, gradients = self.get_weights(), []
        for m, (learner, source) in enumerate(zip(self.learners, tables.source.tolist(), strict=True)):
            learner.module.zero_grad()
            with seeded(step_seed(self.work.seed(m), learner.steps), self.device), training(learner.module):
                learner.loss(_batch(tables, source, rows[m][rows[m] >= 0])).backward()
            gradients.append(self._pack([tensor.grad for tensor in module_tensors(learner.module)]))
        self.set_weights(before)  # Only a training step may move running statistics.
        return torch.stack(gradients)

    def _pack(self, tensors: list[Tensor | None]) -> Tensor:
        return self.work.layout.pack(tensors, self.dtype, self.device)

    def get_weights(self) -> Tensor:
        if self._network_weights is not None:
            return self._network_weights
        return torch.stack([self._pack([*module_tensors(learner.module)]) for learner in self.learners])

    def set_weights(self, weights: Tensor) -> None:
        for learner, own in zip(self.learners, weights, strict=True):
            self.work.layout.unpack(own, module_tensors(learner.module))

    def state_dict(self) -> StateDict:
        states = [learner.optimizer_state() for learner in self.learners]
        return super().state_dict() | {name: torch.stack([own[name] for own in states]) for name in states[0]}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        for m, learner in enumerate(self.learners):
            learner.load_optimizer_state({name: values[m] for name, values in state.items()})
