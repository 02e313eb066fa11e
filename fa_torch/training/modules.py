"""Stacks of a user's own module: batched by vmap where that works, otherwise one member at a time."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.seeds import seed_sequence
from fa_torch.training import rules
from fa_torch.training.autograd import AutogradLearner
from fa_torch.training.layout import module_layout, module_tensors
from fa_torch.training.learner import Rule, Tables

_EVALUATED_ROWS = 8192


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generator, which modules draw from, and leave the caller's as it was."""
    source = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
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
        self._tried = False
        self._members = [self.layout.views(weights) for weights in self.weights]
        self._member_gradients = [self.layout.views(gradients) for gradients in self._gradients]
        self.row_seconds = 6 * self.layout.size / 5e10 + 1e-7
        self.step_seconds = 2e-4 * len(self)

    def forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        def one(own: Sequence[Tensor], rows: Tensor) -> Tensor:
            outputs: Tensor = torch.func.functional_call(self.module, dict(zip(self._names, own, strict=True)), rows)
            return outputs.reshape(len(rows), -1)

        stacked: Tensor = torch.vmap(one)(list(blocks), x)
        return stacked

    def _can_batch(self, tables: Tables) -> bool:
        if self._batched and not self._tried:
            self._tried = True
            self.module.train()
            try:
                super()._find_gradient(tables, self._send(np.zeros((len(self), 2), np.int32)))
            except RuntimeError:  # Dropout, a branch on the data, or an operation that vmap lacks.
                self._batched = False
        return self._batched

    def _call(self, member: int, x: Tensor) -> Tensor:
        """The module's outputs with one member's weights, which it reads and writes in place."""
        counters = []
        for tensor, view in zip(self._tensors, self._members[member], strict=True):
            if tensor.dtype == view.dtype:
                tensor.data = view
            else:
                counters.append((tensor.copy_(view), view))
        outputs: Tensor = self.module(x)
        for tensor, view in counters:
            view.copy_(tensor)
        return outputs.reshape(len(x), -1).to(self.store.dtype)

    def _set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)

    @torch.enable_grad()
    def _find_gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        batched = self._can_batch(tables)
        self._set_mode(True)
        if batched:
            return super()._find_gradient(tables, rows)
        totals = torch.zeros_like(self.totals)
        leaves = [self._tensors[place] for place in self._learned]
        self._gradients.zero_()
        members = zip((rows >= 0).sum(dim=1).tolist(), tables.source.tolist(), self.steps.tolist(), strict=True)
        for member, (count, source, step) in enumerate(members):
            if count == 0:
                continue
            batch = rows[member, :count]
            # The CPU generator reads only the low 32 bits of a seed, so both numbers must reach them.
            with seeded(int(self.rule.seeds[member]) * 2_654_435_761 + step, self.device), self._arithmetic():
                outputs = self._call(member, tables.x[source].index_select(0, batch))
                y = tables.y[source].index_select(0, batch)
                loss = rules.row_losses(self.rule.loss, self.rule.chosen, outputs, y).mean()
                found = torch.autograd.grad(loss, leaves, materialize_grads=True)
            torch._foreach_copy_([self._member_gradients[member][place] for place in self._learned], found)
            totals[member, 0], totals[member, 1] = loss.detach() * count, count
        return totals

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
