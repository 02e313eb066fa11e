"""The `stacked` engine for a user's own module or loss, whose members `vmap` batches."""

import pickle
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.jit.threads import one_core
from fa_torch.models.description import has_hooks
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import evaluating, step_seed, training
from fa_torch.training.engines.base import EVALUATED_ROWS, Support, Tables, Workload, autocast, matmul_precision
from fa_torch.training.engines.layers import TrainingLayers
from fa_torch.training.engines.numba.engine import kernel_optimizer, update
from fa_torch.training.engines.numba.kernel import KernelOptimizer
from fa_torch.training.engines.stacked import CHUNK_VALUES, StackedEngine


class Group(NamedTuple):
    """Members whose batches have one size. A module may mix its rows, so a short batch is never padded."""

    members: Tensor | slice
    n_rows: int
    seeds: list[int]  # Of each one's random draws. It is empty for a single member that draws as its caller would.


class MemberLayers(TrainingLayers):
    """Gives each member the dropout masks that it would draw alone. Members of one seed share them."""

    place: Tensor  # Inside vmap, that of the member's seed among the distinct ones.

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        super().__init__()
        places = {seed: place for place, seed in enumerate(dict.fromkeys(seeds))}
        self._seeds, self._device = list(places), device
        self.places = torch.tensor([places[seed] for seed in seeds] or [0], device=device)

    @cached_property
    def _generators(self) -> Sequence[torch.Generator | None]:
        return [torch.Generator(self._device).manual_seed(seed) for seed in self._seeds] or [None]

    def rewrites_batch_norm(self, values: Tensor) -> bool:
        return values.ndim == 2  # vmap's own rule would transpose these, which slows every operation after it.

    def mask(self, shape: torch.Size, keep: float, dtype: torch.dtype) -> Tensor:
        with torch._C._DisableFuncTorch():  # vmap refuses even a draw that involves no batched tensor.
            masks = torch.empty(len(self._generators), shape.numel(), dtype=dtype, device=self._device)
            for mask, generator in zip(masks.unbind(), self._generators, strict=True):
                mask.bernoulli_(keep, generator=generator)
            masks /= keep
        return (masks if len(masks) == 1 else nn.functional.embedding(self.place, masks)).view(shape)


class Slot(NamedTuple):
    """One place where a layer holds a parameter or a buffer. Tied weights have several."""

    holder: dict[str, Any]
    name: str
    block: int


def _python_state(module: nn.Module) -> object:
    """What a forward pass must leave alone, since all members would share it: attributes, and other generators."""
    attributes = [
        (name, id(value), len(value) if isinstance(value, list | dict) else 0)
        for part in module.modules()
        for name, value in (*vars(part).items(), *part._buffers.items())
        if name != "training"
    ]
    return attributes, random.getstate(), pickle.dumps(np.random.get_state())


class StackedModules(StackedEngine):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        # Only its code runs: each call puts the stack's tensors in its slots.
        self._module = work.network.module(self.weights[0].clone()) if work.network else work.modules[0]
        self._own = tensors = module_tensors(self._module)
        blocks = {id(tensor): at for at, tensor in enumerate(tensors)}
        holders: list[dict[str, Any]] = [
            own for part in self._module.modules() for own in (part._parameters, part._buffers)
        ]
        self._slots = [
            Slot(holder, name, blocks[id(tensor)])
            for holder in holders
            for name, tensor in holder.items()
            if tensor is not None
        ]
        self._learned = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        self._buffers = {at: tensors[at].dtype for at in range(len(list(self._module.parameters())), len(tensors))}

    @cached_property
    def _kernel_optimizer(self) -> KernelOptimizer:
        return kernel_optimizer(self)

    def _update(self, lr: Tensor, moving: Tensor) -> None:
        if self.device.type != "cpu":
            return super()._update(lr, moving)
        # The compiled step makes one pass over the weights, where tensor operations make a dozen.
        return update(self._kernel_optimizer, self.weights.numpy(), self._gradient.numpy(), lr.numpy(), moving.numpy())

    @classmethod
    def supports(cls, work: Workload) -> Support:
        if refusal := work.needs_module_engine:
            return Support(refusal)
        if work.example is None:
            return Support("it has no rows to try the model on")
        if work.accumulated_rows and work.network is None:
            return Support("it does not accumulate gradients")
        for module in [] if work.network else work.modules[:1]:
            if has_hooks(module):
                return Support("the module has hooks")
            if any(p.dtype != work.dtype for p in module.parameters()):
                return Support(f"a parameter is not {work.dtype}")
            if any(b.is_complex() or not torch.equal(b, b.to(work.dtype).to(b.dtype)) for b in module.buffers()):
                return Support(f"{work.dtype} cannot hold a buffer's values")
        x, y = (values.to(work.device)[None] for values in (work.example.inputs, work.example.targets))
        return cls(work.subset([0, 0]))._try(Tables(x, y, torch.zeros(2, dtype=torch.int64, device=work.device)))

    @torch.enable_grad()
    def _try(self, tables: Tables) -> Support:
        group, before = Group(slice(None), tables.x.shape[1], [0, 0]), _python_state(self._module)
        rows, tensors = torch.arange(group.n_rows, device=self.device).expand(2, -1), self._tensors(group)
        try:
            with evaluating(self._module), torch.no_grad():
                self._forward(tensors, tables, rows, group, want_loss=False)
            with training(self._module):
                losses = self._forward(tensors, tables, rows, group)
            gradients = torch.autograd.grad(losses.sum(), [tensors[at] for at in self._learned], allow_unused=True)
        except RuntimeError as error:  # A random draw, a branch on the data, or an operation that vmap lacks.
            return Support(f"vmap cannot batch the module or the loss ({str(error).partition('. ')[0]})")
        if _python_state(self._module) != before:
            return Support("the module keeps state in its attributes, or draws from Python's or NumPy's generator")
        return Support("a parameter gets no gradient" if any(own is None for own in gradients) else None)

    def step_seconds(self, batch_size: int) -> float:
        return 5e-4 + len(self) * batch_size * self.work.module_row_seconds

    def _groups(self, counts: Array, steps: Array, tables: Tables) -> Iterator[Group]:
        """counts: (M,) rows of each member, and steps: what its draws follow. A large group is cut, to save memory."""
        values_per_row = max(256, 32 * tables.x[0, 0].numel())
        for n_rows in set(counts.tolist()) - {0}:
            everyone, most = np.flatnonzero(counts == n_rows), max(1, CHUNK_VALUES // (n_rows * values_per_row))
            for members in (everyone[start : start + most] for start in range(0, len(everyone), most)):
                seeds = [step_seed(self.work.seeds[m], int(steps[m])) for m in members if self.work.seeds]
                chosen = slice(None) if len(members) == len(self) else torch.from_numpy(members).to(self.device)
                yield Group(chosen, n_rows, seeds)

    def _tensors(self, group: Group) -> list[Tensor]:
        """The group's parameters, and copies of its buffers that the module may change."""
        tensors = [block[group.members] for block in self._blocks]
        for at in self._learned:
            tensors[at] = tensors[at].detach().requires_grad_()
        for at, dtype in self._buffers.items():
            tensors[at] = tensors[at].to(dtype, memory_format=torch.contiguous_format, copy=True)
        return tensors

    def _forward(
        self, tensors: list[Tensor], tables: Tables, rows: Tensor, group: Group, want_loss: bool = True
    ) -> Tensor:
        """The (m,) mean losses, or the (m, n, K) outputs. The buffers in `tensors` take their new values."""
        layers = MemberLayers(group.seeds, self.device)

        def one_member(x: Tensor, y: Tensor, place: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
            layers.place, after = place, list(own)
            for slot in self._slots:  # This is torch.func.functional_call, without its search at every call.
                slot.holder[slot.name] = own[slot.block]
            try:
                with layers:
                    outputs = self._module(x)
            finally:
                for slot in self._slots:
                    after[slot.block], slot.holder[slot.name] = slot.holder[slot.name], self._own[slot.block]
            result = self.work.loss.of_batch(outputs, y) if want_loss else outputs.reshape(x.shape[0], -1)
            return result, *(after[at] for at in self._buffers)

        chosen = tables.source[group.members, None] * tables.x.shape[1] + rows[group.members, : group.n_rows]
        x, y = (
            t.flatten(0, 1).index_select(0, chosen.flatten()).unflatten(0, chosen.shape) for t in (tables.x, tables.y)
        )
        with autocast(self.work.precision, self.device):
            results, *buffers = torch.vmap(one_member)(x, y, layers.places, *tensors)
        tensors[len(tensors) - len(buffers) :] = buffers
        found: Tensor = results.to(self.dtype)
        return found

    @torch.enable_grad()
    def _backward(self, tables: Tables, rows: Tensor, counts: Array, steps: Array) -> Tensor:
        """Fill self._gradient, move the buffers, and return the (M,) summed losses."""
        total = torch.zeros_like(self.loss_sum)
        self._gradient.zero_()
        for group in self._groups(counts, steps, tables):
            tensors = self._tensors(group)
            losses = self._forward(tensors, tables, rows, group)
            gradients = torch.autograd.grad(losses.sum(), [tensors[at] for at in self._learned], materialize_grads=True)
            for at, gradient in zip(self._learned, gradients, strict=True):
                self._gradient_blocks[at][group.members] = gradient
            for at in self._buffers:
                self._blocks[at][group.members] = tensors[at].detach().to(self.dtype)
            total[group.members] = losses.detach().double() * group.n_rows
        return total

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        counts, steps = (rows >= 0).sum(dim=2), self.steps.cpu().numpy().copy()
        small = self.step_seconds(rows.shape[2]) < 8e-4
        with one_core(small), training(self._module), matmul_precision(self.work.precision):
            for step, host_counts in enumerate(counts.T.cpu().numpy()):
                self.loss_sum += self._backward(tables, rows[:, step], host_counts, steps)
                self._update(lr[:, step], counts[:, step] > 0)
                steps += host_counts > 0
        self.row_count += counts.sum(dim=1)

    def _evaluated(self, tables: Tables, rows: Tensor, want_loss: bool) -> Iterator[tuple[int, Group, Tensor]]:
        """For pieces of the rows: the place of their first row, their group, and what `_forward` gives."""
        counts = (rows >= 0).sum(dim=1).cpu().numpy()
        with torch.no_grad(), evaluating(self._module):
            for start in range(0, counts.max(), EVALUATED_ROWS):
                for group in self._groups((counts - start).clip(0, EVALUATED_ROWS), np.full(len(self), start), tables):
                    yield start, group, self._forward(self._tensors(group), tables, rows[:, start:], group, want_loss)

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        outputs = self.weights.new_zeros(*rows.shape, 0)
        for start, group, piece in self._evaluated(tables, rows, want_loss=False):
            outputs = outputs if outputs.numel() else outputs.new_zeros(*rows.shape, piece.shape[2])
            outputs[group.members, start : start + group.n_rows] = piece
        return outputs

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total = torch.zeros_like(self.loss_sum)
        for _, group, losses in self._evaluated(tables, rows, want_loss=True):
            total[group.members] += losses.double() * group.n_rows
        return total / (rows >= 0).sum(dim=1)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        before = self.weights.clone()
        with training(self._module):
            self._backward(tables, rows, (rows >= 0).sum(dim=1).cpu().numpy(), self.steps.cpu().numpy())
        self.weights.copy_(before)  # Only a training step may move running statistics.
        return self._gradient.clone()
