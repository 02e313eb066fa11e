"""One module with its torch.optim optimiser, and the step that defines what training means."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fa_torch.errors import UserError
from fa_torch.models.layout import as_real, penalised_parameters
from fa_torch.storage.objects import from_bytes, to_bytes
from fa_torch.training.engines.base import StateDict, Workload
from fa_torch.training.inputs import Batch
from fa_torch.training.losses import UserLoss
from fa_torch.training.optimizers import TorchOptimizer, penalty, torch_optimizer

# Where torch.optim keeps what the other engines call the first and second moments.
_MOMENTS = {
    "adam": {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"},
    "sgd": {"first_moment": "momentum_buffer"},
}


def _storable_state(part: Any) -> dict[str, Any]:
    """A user's scheduler may hold arrays, other schedulers, and functions, which its factory makes again."""

    def storable(value: Any) -> Any:
        if isinstance(value, LRScheduler):
            return _storable_state(value)
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    return {name: storable(value) for name, value in part.state_dict().items() if not callable(value)}


def _load_stored_state(part: Any, stored: dict[str, Any]) -> None:
    fresh = part.state_dict()
    for name in fresh.keys() & stored.keys():
        if isinstance(fresh[name], LRScheduler):
            _load_stored_state(fresh[name], stored.pop(name))
        elif isinstance(fresh[name], np.ndarray):
            stored[name] = np.asarray(stored[name].tolist(), fresh[name].dtype)
    part.load_state_dict(fresh | stored)


class Learner:
    def __init__(self, module: nn.Module, work: Workload, member: int) -> None:
        self.module, self.work, self.steps = module, work, 0
        self._hyper, self._own = work.optimizer.hyperparameters[member], work.optimizer.own or TorchOptimizer()
        self._parameters: list[Tensor] = list(module.parameters())
        self._buffer_names = [name for name, _ in module.named_buffers()]
        self._blocks = work.layout.blocks
        self._penalised = penalised_parameters(module) if self._hyper.is_penalised else []
        if self._own.make is None:
            self.optimizer = torch_optimizer(self._parameters, work.optimizer.method, self._hyper)
        else:
            self.optimizer = self._checked(self._own.make(self._parameters, self._hyper.lr))
        self.scheduler = self._own.scheduler(self.optimizer) if self._own.scheduler else None
        if self._own.scheduler_every == "step" and isinstance(self.scheduler, ReduceLROnPlateau):
            raise UserError("ReduceLROnPlateau needs a score, so it steps after each epoch, not after each step.")
        self._first_lrs, self._lr = [group.get("lr", 0.0) for group in self.optimizer.param_groups], self._hyper.lr
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty  # As LBFGS does.
        self._scaler = torch.amp.GradScaler(work.device.type) if work.precision == "float16" else None
        if self._scaler and self._needs_closure:
            raise UserError(f"precision: float16 cannot serve {type(self.optimizer).__name__}. Use bfloat16.")
        # A GPU's losses are read when reported, to wait once. A CPU's are read at once, since small tensors kept
        # between large batches fragment the heap.
        self._losses: list[tuple[Any, int]] = []
        self._on_cpu = work.device.type == "cpu"

    def tensors(self) -> list[Tensor | None]:
        """One for each block of the layout. None stands for a buffer that has changed shape, as a cache may."""
        buffers = dict(self.module.named_buffers()) if self._buffer_names else {}
        tensors = zip([*self._parameters, *map(buffers.get, self._buffer_names)], self._blocks, strict=True)
        return [own if own is not None and as_real(own).shape == block.shape else None for own, block in tensors]

    def _checked(self, optimizer: object) -> torch.optim.Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"optimizer should give a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
        if not {id(p) for group in optimizer.param_groups for p in group["params"]} & set(map(id, self._parameters)):
            raise UserError("The optimizer holds none of this model's parameters. Build it from those it is passed.")
        return optimizer

    def _add_gradient(self, loss: Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def backward(self, batches: Sequence[Batch]) -> tuple[Tensor, int]:
        """Find the gradient of the mean loss over all rows of the batches. Returns that loss and their number."""
        if len(batches) == 1:
            self._add_gradient(loss := self.work.loss_on(self.module, batches[0]))
            return loss.detach(), batches[0].n_rows
        n_rows, parts = sum(batch.n_rows for batch in batches), []
        for batch in batches:
            self._add_gradient(loss := self.work.loss_on(self.module, batch) * (batch.n_rows / n_rows))
            parts.append(loss.detach())
        return torch.stack(parts).sum(), n_rows

    def _zero_grad(self) -> None:
        if type(self.optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
            return self.optimizer.zero_grad()
        for group in self.optimizer.param_groups:  # zero_grad without its profiler record, 8% of a small step.
            for parameter in group["params"]:
                parameter.grad = None

    def _objective(self, batches: Sequence[Batch]) -> Tensor:
        """Leave the gradient of the loss and the penalties in the parameters, clipped."""
        self._zero_grad()
        objective, n_rows = self.backward(batches)
        self._losses.append((objective.item() if self._on_cpu else objective, n_rows))
        if (self._hyper.l1 or self._hyper.l2) and (penalised := [p for p in self._penalised if p.grad is not None]):
            value = penalty(torch.cat([p.flatten() for p in penalised]), self._hyper.l1, self._hyper.l2)
            self._add_gradient(value)
            objective = objective + value.detach()
        if self._hyper.clip_norm:
            if self._scaler:
                self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self._hyper.clip_norm)
        return objective

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        """One step on the accumulated batches, in training mode and with gradients enabled."""
        if lr != self._lr:  # It follows `schedule`. Groups of a user's optimiser keep their proportions.
            for group, first in zip(self.optimizer.param_groups, self._first_lrs, strict=True):
                group["lr"] = lr if first == self._hyper.lr else first * lr / self._hyper.lr
            self._lr = lr
        if self._needs_closure:
            reported = len(self._losses) + 1
            self.optimizer.step(lambda: self._objective(batches))  # type: ignore[arg-type, return-value]
            del self._losses[reported:]  # The loss before the step, as for other optimisers.
        else:
            self._objective(batches)
            if self._hyper.weight_decay and (decayed := [p.data for p in self._penalised if p.grad is not None]):
                torch._foreach_mul_(decayed, 1 - self.optimizer.param_groups[0]["lr"] * self._hyper.weight_decay)
            if self._scaler:
                self._scaler.step(self.optimizer)
                self._scaler.update()
            else:
                self.optimizer.step()
        if self.scheduler and self._own.scheduler_every == "step":
            self.scheduler.step()
        self.steps += 1

    def take_losses(self) -> tuple[float, int]:
        """The summed loss and the number of rows trained on since the last call."""
        values = [loss for loss, _ in self._losses]
        if values and not self._on_cpu:
            values = torch.stack(values).tolist()
        losses, self._losses = [(loss, n_rows) for loss, (_, n_rows) in zip(values, self._losses, strict=True)], []
        # A mean over a batch whose targets are all masked is NaN, but has no gradient, and so does no harm.
        may_mask = isinstance(self.work.loss, UserLoss) and self._scaler is None
        defined = [(loss, n_rows) for loss, n_rows in losses if not math.isnan(loss)]
        if may_mask and len(defined) < len(losses) and all(p.isfinite().all() for p in self._parameters):
            losses = defined
        return sum(loss * n_rows for loss, n_rows in losses), sum(n_rows for _, n_rows in losses)

    def _stateful(self) -> dict[str, Any]:
        """What has a state_dict, if the work is such that no other engine could take it over."""
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self._scaler}
        portable = self.work.optimizer.own is None and self._scaler is None
        return {} if portable else {name: part for name, part in parts.items() if part is not None}

    def optimizer_state(self) -> StateDict:
        if parts := self._stateful():
            content = to_bytes({name: _storable_state(part) for name, part in parts.items()} | {"lr": self._lr})
            return {"optimizer_bytes": content, "optimizer_length": torch.tensor(len(content))}
        # The moments, flat as the other engines hold them, and how many steps have reached each parameter.
        known: dict[Any, dict[str | None, Any]] = self.optimizer.state
        states = [known.get(tensor, {}) for tensor in self.tensors()]
        keys, real = _MOMENTS[self.work.optimizer.method], self.work.dtype
        moments = {
            name: self.work.layout.pack([state.get(keys.get(name)) for state in states], real, self.work.device)
            for name in ("first_moment", "second_moment")
        }
        return moments | {"parameter_steps": torch.tensor([int(state.get("step", 0)) for state in states])}

    def load_optimizer_state(self, state: StateDict) -> None:
        self.steps, keys = int(state["steps"]), _MOMENTS[self.work.optimizer.method]
        if parts := self._stateful():
            saved = from_bytes(state["optimizer_bytes"][: state["optimizer_length"]])
            for name, part in parts.items():
                _load_stored_state(part, saved[name])
            self._lr = saved["lr"]
            return
        layout = self.work.layout  # Parameters come first. The buffers after them may have had other shapes.
        flat = {key: nn.functional.pad(state[name], (0, layout.size - len(state[name]))) for name, key in keys.items()}
        blocks = {key: layout.views(values) for key, values in flat.items()}
        for at, parameter in enumerate(self._parameters):
            own = {key: torch.empty_like(parameter) for key in blocks}
            for key, views in blocks.items():
                as_real(own[key]).copy_(views[at])
            steps = int(state["parameter_steps"][at]) if "parameter_steps" in state else self.steps
            on = parameter.device if self.optimizer.defaults["fused"] else "cpu"
            self.optimizer.state[parameter] = own | {"step": torch.tensor(float(steps), device=on)}
