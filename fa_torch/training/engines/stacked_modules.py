"""The `stacked` engine for a user's own module or loss, whose members `vmap` batches."""

import pickle
import random
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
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
from fa_torch.training.engines.member_layers import MaskSpec, MemberLayers
from fa_torch.training.engines.numba.engine import kernel_optimizer, update
from fa_torch.training.engines.numba.kernel import KernelOptimizer
from fa_torch.training.engines.stacked import CHUNK_VALUES, StackedEngine

_SMALL_STEP_SECONDS = 2e-3  # Such a step is mostly Python, so a second thread would only busy-wait.
_TRIED_COPIES = 16  # Of the example's rows, for a module that treats small and large batches differently.


class Group(NamedTuple):
    """Members whose batches have one size. A module may mix its rows, so a short batch is never padded."""

    members: Array
    selector: Tensor | slice  # The same, as an index on the device.
    n_rows: int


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
        self._masks: dict[int, list[MaskSpec]] = {}  # A step's dropout masks, by batch size.
        self._send = lru_cache(256)(partial(torch.tensor, device=self.device))  # Copying waits for a GPU.

    @cached_property
    def _kernel_optimizer(self) -> KernelOptimizer:
        return kernel_optimizer(self)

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
        x, y = (torch.stack([values.to(work.device)] * 2) for values in (work.example.inputs, work.example.targets))
        pair, many = cls(work.subset([0, 0])), (torch.cat([values] * _TRIED_COPIES, dim=1) for values in (x, y))
        return pair._try(x, y) and pair._try(*many)

    @torch.enable_grad()
    def _try(self, x: Tensor, y: Tensor) -> Support:
        before, tensors = _python_state(self._module), self._tensors(slice(None))
        try:
            with evaluating(self._module), torch.no_grad():
                self._forward(tensors, x, y, self._layers([0, 0]), want_loss=False)
            with training(self._module):
                losses = self._forward(tensors, x, y, self._layers([0, 0]))
            gradients = torch.autograd.grad(losses.sum(), [tensors[at] for at in self._learned], allow_unused=True)
        except RuntimeError as error:  # A random draw, a branch on the data, or an operation that vmap lacks.
            return Support(f"vmap cannot batch the module or the loss ({str(error).partition('. ')[0]})")
        if _python_state(self._module) != before:
            return Support("the module keeps state in its attributes, or draws from Python's or NumPy's generator")
        return Support("a parameter gets no gradient" if any(own is None for own in gradients) else None)

    def step_seconds(self, batch_size: int) -> float:
        return 5e-4 + len(self) * batch_size * self.work.module_row_seconds

    def _group(self, members: Array, n_rows: int) -> Group:
        is_whole = len(members) == len(self)
        if self.graphs.enabled and not is_whole:  # Repeat a member, so that few graphs serve as members stop.
            size = min(len(self), 1 << (len(members) - 1).bit_length())
            members = np.pad(members, (0, size - len(members)), "edge")
        return Group(members, slice(None) if is_whole else self._send(tuple(members.tolist())), n_rows)

    def _groups(self, counts: Array, tables: Tables) -> Iterator[Group]:
        """counts: (M,) rows of each member. A large group is cut, to save memory."""
        values_per_row = max(256, 32 * tables.x[0, 0].numel())
        for n_rows in set(counts.tolist()) - {0}:
            everyone, most = np.flatnonzero(counts == n_rows), max(1, CHUNK_VALUES // (n_rows * values_per_row))
            for start in range(0, len(everyone), most):
                yield self._group(everyone[start : start + most], n_rows)

    def _layers(self, seeds: list[int]) -> MemberLayers:
        return MemberLayers.seeded(seeds, self._send)

    def _layers_at(self, group: Group, steps: Array) -> MemberLayers:
        """steps: (M,), what each member's draws follow. A single member without a seed draws as its caller would."""
        seeds = self.work.seeds
        return self._layers([step_seed(seeds[m], int(steps[m])) for m in group.members.tolist() if seeds])

    def _batch(self, tables: Tables, rows: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        chosen = tables.source[group.selector, None] * tables.x.shape[1] + rows[group.selector, : group.n_rows]
        x, y = (
            t.flatten(0, 1).index_select(0, chosen.flatten()).unflatten(0, chosen.shape) for t in (tables.x, tables.y)
        )
        return x, y

    def _tensors(self, index: Tensor | slice) -> list[Tensor]:
        """These members' parameters, and copies of their buffers that the module may change."""
        tensors = [block[index] for block in self._blocks]
        for at in self._learned:
            tensors[at] = tensors[at].detach().requires_grad_()
        for at, dtype in self._buffers.items():
            tensors[at] = tensors[at].to(dtype, memory_format=torch.contiguous_format, copy=True)
        return tensors

    def _forward(
        self, tensors: list[Tensor], x: Tensor, y: Tensor, layers: MemberLayers, want_loss: bool = True
    ) -> Tensor:
        """The (m,) mean losses, or the (m, n, K) outputs. The buffers in `tensors` take their new values."""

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

        with autocast(self.work.precision, self.device):
            results, *buffers = torch.vmap(one_member)(x, y, layers.places, *tensors)
        tensors[len(tensors) - len(buffers) :] = buffers
        found: Tensor = results.to(self.dtype)
        return found

    @torch.enable_grad()
    def _backward(self, x: Tensor, y: Tensor, index: Tensor | slice, layers: MemberLayers) -> None:
        """For these members, fill self._gradient, update the buffers, and add to the loss sums."""
        tensors = self._tensors(index)
        losses = self._forward(tensors, x, y, layers)
        gradients = torch.autograd.grad(losses.sum(), [tensors[at] for at in self._learned], materialize_grads=True)
        for at, gradient in zip(self._learned, gradients, strict=True):
            self._gradient_blocks[at][index] = gradient
        for at in self._buffers:
            self._blocks[at][index] = tensors[at].detach().to(self.dtype)
        self.loss_sum[index] += losses.detach().double() * x.shape[1]

    def _replay_backward(self, x: Tensor, y: Tensor, group: Group, steps: Array) -> None:
        """A graph cannot seed a generator for each member, so the masks are drawn beforehand."""
        if group.n_rows not in self._masks:
            with torch.no_grad():
                self._forward(self._tensors(slice(1)), x[:1], y[:1], layers := self._layers([0]))
            self._masks[group.n_rows] = layers.asked
        specs = self._masks[group.n_rows]
        masks = self._layers_at(group, steps).draw_for_members(specs) if specs else []
        index = [] if isinstance(group.selector, slice) else [group.selector]

        def backward(x: Tensor, y: Tensor, *others: Tensor) -> None:
            layers = MemberLayers(torch.arange(len(x), device=self.device), given=others[len(index) :])
            self._backward(x, y, others[0] if index else slice(None), layers)

        self.graphs.run(backward, x, y, *index, *masks, kind="backward")

    def _fill_gradient(self, tables: Tables, rows: Tensor, counts: Array, steps: Array, replay: bool) -> None:
        self._gradient.zero_()
        for group in self._groups(counts, tables):
            if replay:
                self._replay_backward(*self._batch(tables, rows, group), group, steps)
            else:
                self._backward(*self._batch(tables, rows, group), group.selector, self._layers_at(group, steps))

    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        counts, steps = (rows >= 0).sum(dim=2), self.steps.cpu().numpy().copy()
        factors = None if self.device.type == "cpu" else self._step_factors(lr, counts > 0)
        small = self.step_seconds(rows.shape[2]) < _SMALL_STEP_SECONDS
        with one_core(small), training(self._module), matmul_precision(self.work.precision):
            for step, host_counts in enumerate(counts.T.cpu().numpy()):
                self._fill_gradient(tables, rows[:, step], host_counts, steps, replay=self.graphs.enabled)
                if factors is None:  # The compiled step makes one pass over the weights, where tensors make six.
                    arrays = self.weights.numpy(), self._gradient.numpy(), lr[:, step].numpy()
                    update(self._kernel_optimizer, *arrays, (counts[:, step] > 0).numpy())
                else:
                    self.graphs.run(self._apply_gradient, factors[step], kind="update")
                steps += host_counts > 0
        self.row_count += counts.sum(dim=1)

    def _evaluated(self, tables: Tables, rows: Tensor, want_loss: bool) -> Iterator[tuple[int, Group, Tensor]]:
        """For pieces of the rows: the place of their first row, their group, and what `_forward` gives."""
        counts = (rows >= 0).sum(dim=1).cpu().numpy()
        with torch.no_grad(), evaluating(self._module):
            for start in range(0, counts.max(), EVALUATED_ROWS):
                for group in self._groups((counts - start).clip(0, EVALUATED_ROWS), tables):
                    x, y = self._batch(tables, rows[:, start:], group)
                    layers = self._layers_at(group, np.full(len(self), start))
                    yield start, group, self._forward(self._tensors(group.selector), x, y, layers, want_loss)

    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        outputs = self.weights.new_zeros(*rows.shape, 0)
        for start, group, piece in self._evaluated(tables, rows, want_loss=False):
            outputs = outputs if outputs.numel() else outputs.new_zeros(*rows.shape, piece.shape[2])
            outputs[group.selector, start : start + group.n_rows] = piece
        return outputs

    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        total = torch.zeros_like(self.loss_sum)
        for _, group, losses in self._evaluated(tables, rows, want_loss=True):
            total[group.selector] += losses.double() * group.n_rows
        return total / (rows >= 0).sum(dim=1)

    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        weights, loss_sum, counts = self.weights.clone(), self.loss_sum.clone(), (rows >= 0).sum(dim=1).cpu().numpy()
        with training(self._module):
            self._fill_gradient(tables, rows, counts, self.steps.cpu().numpy(), replay=False)
        self.weights.copy_(weights)  # Only a training step updates running statistics.
        self.loss_sum.copy_(loss_sum)
        return self._gradient.clone()
