"""One module with its torch.optim optimiser, and the step that defines what training means."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fa_torch.devices import real_type
from fa_torch.models.layout import module_tensors, penalised_parameters
from fa_torch.training.engines.base import StateDict, Workload, autocast
from fa_torch.training.optimizers import penalty, torch_optimizer

# Where torch.optim keeps what the other engines call the first and second moments.
_MOMENTS = {
    "adam": {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"},
    "sgd": {"first_moment": "momentum_buffer"},
}


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor

    @property
    def n_rows(self) -> int:
        return self.targets.shape[0]


class Learner:
    def __init__(self, module: nn.Module, work: Workload, member: int) -> None:
        self.module, self.work, self.steps = module, work, 0
        self._hyper = work.optimizer.hyperparameters[member]
        self._penalised = penalised_parameters(module) if self._hyper.is_penalised else []
        self.optimizer = torch_optimizer(list(module.parameters()), work.optimizer.method, self._hyper)
        self._losses: list[tuple[Tensor, int]] = []  # Read only when reported, since reading waits for a GPU.

    def outputs(self, batch: Batch) -> Tensor:
        with autocast(self.work.precision, self.work.device):
            outputs: Tensor = self.module(batch.inputs)
        return outputs

    def loss(self, batch: Batch) -> Tensor:
        return self.work.loss.mean(self.outputs(batch), batch.targets)

    def backward(self, batch: Batch) -> tuple[Tensor, int]:
        """Find the gradient of the batch's mean loss. Returns that loss, and the number of rows."""
        loss = self.loss(batch)
        loss.backward()
        return loss.detach(), batch.n_rows

    @torch.enable_grad()
    def step(self, batch: Batch, lr: float) -> None:
        self.optimizer.zero_grad()
        self._losses.append(self.backward(batch))
        if penalised := [p for p in self._penalised if p.grad is not None]:
            penalty(torch.cat([p.flatten() for p in penalised]), self._hyper.l1, self._hyper.l2).backward()
            torch._foreach_mul_([p.data for p in penalised], 1 - lr * self._hyper.weight_decay)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.steps += 1

    def take_losses(self) -> tuple[float, int]:
        """The summed loss and the number of rows trained on since the last call."""
        losses, self._losses = self._losses, []
        return sum(loss.item() * n_rows for loss, n_rows in losses), sum(n_rows for _, n_rows in losses)

    def optimizer_state(self) -> StateDict:
        """The moments, flat as the other engines hold them, and how many steps have reached each parameter."""
        states = [self.optimizer.state.get(tensor, {}) for tensor in module_tensors(self.module)]
        keys, real = _MOMENTS[self.work.optimizer.method], real_type(self.work.precision)
        moments = {
            name: self.work.layout.pack([state.get(keys.get(name)) for state in states], real, self.work.device)
            for name in ("first_moment", "second_moment")
        }
        return moments | {"parameter_steps": torch.tensor([int(state.get("step", 0)) for state in states])}

    def load_optimizer_state(self, state: StateDict) -> None:
        self.steps, keys = int(state["steps"]), _MOMENTS[self.work.optimizer.method]
        blocks = {key: self.work.layout.views(state[name]) for name, key in keys.items()}
        for at, parameter in enumerate(self.module.parameters()):
            own = {key: torch.empty_like(parameter).copy_(views[at]) for key, views in blocks.items()}
            steps = int(state["parameter_steps"][at]) if "parameter_steps" in state else self.steps
            on = parameter.device if self.optimizer.defaults["fused"] else "cpu"
            self.optimizer.state[parameter] = own | {"step": torch.tensor(float(steps), device=on)}
