"""Stacks of a user's own module: batched by vmap where that works, otherwise one member at a time."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.compiled.threads import one_core
from fa_torch.errors import UserError
from fa_torch.seeds import seed_sequence
from fa_torch.training import rules
from fa_torch.training.autograd import AutogradLearner
from fa_torch.training.layout import module_layout, module_tensors
from fa_torch.training.learner import Rule, Tables

_EVALUATED_ROWS = 8192


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generator, which modules draw from, and leave the caller's as it was."""
    source = _generator(device)
    before = source.get_state()
    source.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        source.set_state(before)


def starting(seed: int, start: int) -> AbstractContextManager[None]:
    """Within this, modules draw the first weights of a member's given start."""
    return seeded(int(seed_sequence(seed, f"start {start}").generate_state(1)[0]), torch.device("cpu"))


def restarted(module: nn.Module, seed: int, start: int) -> nn.Module:
    """A copy in which every layer that knows how has drawn its weights anew."""
    fresh = copy.deepcopy(module).cpu()
    resets = [reset for part in fresh.modules() if callable(reset := getattr(part, "reset_parameters", None))]
    if not resets:
        raise UserError("restarts needs a model whose layers have a reset_parameters method.")
    with starting(seed, start):
        for reset in resets:
            reset()
    return fresh


class ModuleLearner(AutogradLearner):
    def __init__(self, module: nn.Module, weights: Tensor, rule: Rule, precision: str) -> None:
        super().__init__(module_layout(module), weights, rule, precision)
        self.module = copy.deepcopy(module).to(self.device).train()
        self._tensors = module_tensors(self.module)
        self._names = [name for name, _ in (*self.module.named_parameters(), *self.module.named_buffers())]
        self._learned = [place for place, tensor in enumerate(self._tensors) if tensor.requires_grad]
        normalises = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in self.module.modules())
        self.fewest_rows = 2 if normalises else 1
        # Padding rows would enter batch statistics, and vmap cannot write to buffers.
        self._batched = len(self) > 1 and not normalises and not list(self.module.buffers())
        # functional_call does not put back the weights of a layer that is used twice.
        self._batched &= len(list(module.named_modules(remove_duplicate=False))) == len(list(module.modules()))
        self._tried = False
        self._members = [self.layout.views(weights) for weights in self.weights]
        self._leaves = [self._tensors[place] for place in self._learned]
        views = map(self.layout.views, self._gradients)
        self._member_gradients = [[own[place] for place in self._learned] for own in views]
        self._bound = -1  # The member whose weights the module holds.
        self.row_seconds = 6 * self.layout.size / 5e10 + 1e-7
        self.step_seconds = 2e-4 * len(self)

    def forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        def one(own: Sequence[Tensor], rows: Tensor) -> Tensor:
            outputs: Tensor = torch.func.functional_call(self.module, dict(zip(self._names, own, strict=True)), rows)
            return outputs.reshape(len(rows), -1)

        stacked: Tensor = torch.vmap(one)(list(blocks), x)
        return stacked

    def _can_batch(self, tables: Tables) -> bool:
        self._set_mode(True)
        if self._batched and not self._tried:
            self._tried = True
            try:
                super()._find_gradient(tables, self._send(np.zeros((len(self), 2), np.int32)))
            except RuntimeError:  # Dropout, a branch on the data, or an operation that vmap lacks.
                self._batched = False
        return self._batched

    def _call(self, member: int, x: Tensor) -> Tensor:
        """The module's outputs with one member's weights, which it reads and writes in place."""
        counters = []
        for tensor, view in zip(self._tensors, self._members[member], strict=True):
            if tensor.dtype != view.dtype:
                counters.append((tensor.copy_(view), view))
            elif member != self._bound:
                tensor.data = view
        self._bound = member
        outputs: Tensor = self.module(x)
        for tensor, view in counters:
            view.copy_(tensor)
        return (outputs if outputs.ndim == 2 else outputs.reshape(len(x), -1)).to(self.store.dtype)

    def _set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)

    def _one_gradient(self, member: int, x: Tensor, y: Tensor, step: int) -> Tensor:
        """Fill in one member's gradient on its batch, and return its mean loss."""
        # The CPU generator reads only the low 32 bits of a seed, so both numbers must reach them.
        _generator(self.device).manual_seed((int(self.rule.seeds[member]) * 2_654_435_761 + step) % 2**63)
        loss = rules.mean_loss(self.rule.loss, self.rule.chosen, self._call(member, x), y)
        found = torch.autograd.grad(loss, self._leaves, materialize_grads=True)
        torch._foreach_copy_(self._member_gradients[member], found)
        return loss.detach()

    def _in_turn(self, tables: Tables, rows: Tensor, totals: Tensor, lr: Array | None = None) -> None:
        """Each member's gradient on each of its batches, (M, S, B), with a step along them if lr is given."""
        counts, steps, sums = (rows >= 0).sum(dim=2).T.tolist(), self.steps.tolist(), totals.tolist()
        sources = [(tables.x[source], tables.y[source]) for source in tables.source.tolist()]
        losses, batches = [], [own.unbind() for own in rows]
        self._gradients.zero_()
        with seeded(0, self.device), self._arithmetic(), torch.enable_grad():
            for step, sizes in enumerate(counts):
                for member, count in enumerate(sizes):
                    if count:
                        batch = batches[member][step] if count == rows.shape[2] else batches[member][step][:count]
                        x, y = (table.index_select(0, batch) for table in sources[member])
                        losses.append((member, count, self._one_gradient(member, x, y, steps[member])))
                        steps[member] += 1
                if lr is not None:
                    self.apply(self._gradients, lr[step])
        for member, count, loss in losses:
            sums[member] = [sums[member][0] + count * loss.item(), sums[member][1] + count]
        totals.copy_(torch.tensor(sums, dtype=totals.dtype))

    def _find_gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        if self._can_batch(tables):
            return super()._find_gradient(tables, rows)
        self._in_turn(tables, rows[:, None], totals := torch.zeros_like(self.totals))
        return totals

    def train(self, tables: Tables, rows: Array, lr: Array) -> None:
        with one_core(len(self) * rows.shape[2] * self.row_seconds < 3e-4):
            if self._can_batch(tables):
                return super().train(tables, rows, lr)
            self._in_turn(tables, self._send(rows), self.totals, np.where(rows[:, :, 0] >= 0, lr, -1.0).T.copy())

    def gradient(self, tables: Tables, rows: Array) -> tuple[Tensor, Tensor]:
        before = self.weights.clone()  # Only a training step may move running statistics.
        found = super().gradient(tables, rows)
        self.weights.copy_(before)
        return found

    def _outputs(self, blocks: Sequence[Tensor], tables: Tables, rows: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super()._outputs(blocks, tables, rows)
        self._set_mode(False)
        outputs = []
        for member, source in enumerate(tables.source.tolist()):
            parts = rows[member].clamp(min=0).split(_EVALUATED_ROWS)
            outputs.append(torch.cat([self._call(member, tables.x[source][part]) for part in parts]))
        return torch.stack(outputs)
