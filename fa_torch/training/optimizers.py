"""SGD and Adam with penalties: their settings, and their step for a whole stack at once."""

from collections.abc import Callable, Iterable
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from fa_torch.config.fit import FitConfig

Value = TypeVar("Value", float, Tensor)


class Hyperparameters(NamedTuple, Generic[Value]):
    """Numbers for one member, or (M, 1) tensors for a stack."""

    lr: Value  # Before any schedule.
    l1: Value
    l2: Value
    weight_decay: Value
    momentum: Value  # Adam's first beta.
    beta2: Value
    eps: Value
    clip_norm: Value  # 0 for no clipping.

    @property
    def is_penalised(self) -> bool:
        return bool(self.l1 or self.l2 or self.weight_decay)


class TorchOptimizer(NamedTuple):
    """What a user brings from torch.optim. Each member gets objects of its own."""

    make: Callable[[list[Tensor], float], torch.optim.Optimizer] | None = None  # From the parameters and fit.lr.
    scheduler: Callable[[torch.optim.Optimizer], LRScheduler] | None = None
    scheduler_every: Literal["epoch", "step"] = "epoch"


class OptimizerSpec(NamedTuple):
    method: Literal["sgd", "adam"]
    hyperparameters: list[Hyperparameters[float]]  # Each member's.
    own: TorchOptimizer | None = None

    @classmethod
    def of(cls, fits: Iterable[FitConfig], own: TorchOptimizer | None = None) -> Self:
        """From each member's settings, whose penalties are numbers by now."""
        values, adam = [], True
        for fit in fits:
            adam, (l1, l2) = fit.method == "adam", fit.penalties(1, linear_classifier=False)
            momentum, clip = fit.beta1 if adam else fit.momentum, fit.clip_norm or 0.0
            values.append(Hyperparameters(fit.lr, l1, l2, fit.weight_decay, momentum, fit.beta2, fit.eps, clip))
        return cls("adam" if adam else "sgd", values, own)

    def as_tensors(self, device: torch.device) -> Hyperparameters[Tensor]:
        table = torch.tensor(self.hyperparameters, dtype=torch.float64, device=device)
        return Hyperparameters(*table[:, :, None].unbind(dim=1))


class OptimizerState(NamedTuple):
    first_moment: Tensor  # (M, P). For SGD, the momentum buffer.
    second_moment: Tensor  # (M, P)
    steps: Tensor  # (M,)


def torch_optimizer(parameters: list[Tensor], method: str, hyper: Hyperparameters[float]) -> torch.optim.Optimizer:
    """Without the penalties and the weight decay, which skip intercepts."""
    if method == "sgd":
        return torch.optim.SGD(parameters, hyper.lr, momentum=hyper.momentum)
    fused = all(p.is_floating_point() and p.is_contiguous() for p in parameters)
    return torch.optim.Adam(parameters, hyper.lr, (hyper.momentum, hyper.beta2), hyper.eps, fused=fused)


def penalty(weights: Tensor, l1: Tensor | float, l2: Tensor | float) -> Tensor:
    """l1 Σ|w| + l2 Σw² over the last axis."""
    return (l1 * weights.abs() + l2 * weights.square()).sum(dim=-1)


def add_penalty_gradient(gradient: Tensor, weights: Tensor, l1: Tensor, l2: Tensor) -> Tensor:
    return gradient.addcmul_(weights, (2 * l2).to(weights)).addcmul_(weights.sign(), l1.to(weights))


def clip_gradient(gradient: Tensor, clip_norm: Tensor) -> None:
    """torch's clip_grad_norm_, for each member alone."""
    factor = clip_norm / (torch.linalg.vector_norm(gradient, dim=1, keepdim=True) + 1e-6)
    gradient.mul_(torch.where(clip_norm > 0, factor.clamp(max=1), 1.0).to(gradient))


class StepFactors(NamedTuple):
    """All that depends on the step size and the step's number, worked out for many steps at once. (M, 1) each.

    A member that takes no step has factors that leave its weights and moments alone. A zero gradient would not.
    """

    decay: Tensor  # Of the penalised weights.
    first: Tensor  # Adam: 1 - β₁, the gradient's weight in the first moment. SGD: the momentum.
    second: Tensor  # Adam: 1 - β₂, its square's weight in the second. SGD: the gradient's weight, 1.
    scale: Tensor  # Adam subtracts first_moment / (scale √second_moment + offset), and SGD scale × the buffer.
    offset: Tensor


def step_factors(
    method: str, hyper: Hyperparameters[Tensor], state: OptimizerState, lr: Tensor, moving: Tensor
) -> Tensor:
    """Count S steps as taken, and return their (S, 5, M, 1) `StepFactors`. lr and moving: (M, S)."""
    real, lr = state.first_moment.dtype, lr * moving
    count = (state.steps[:, None] + moving.cumsum(dim=1)).clamp_(min=1)
    state.steps.add_(moving.sum(dim=1))
    if method == "sgd":
        own = [torch.where(moving, hyper.momentum, 1.0), moving.double(), lr, lr]
    else:
        inverse = (1 - hyper.momentum**count) / lr  # Infinite for an lr of 0, and so is the offset.
        scale = (inverse * (1 - hyper.beta2**count).rsqrt()).clamp_(max=torch.finfo(real).max)
        own = [(1 - hyper.momentum) * moving, (1 - hyper.beta2) * moving, scale, inverse * hyper.eps]
    factors = torch.stack([lr * hyper.weight_decay, *own]).permute(2, 0, 1)[..., None]
    return factors.to(real, memory_format=torch.contiguous_format, copy=True)


def adam_step(weights: Tensor, gradient: Tensor, state: OptimizerState, factors: StepFactors) -> None:
    """torch.optim.Adam's step, which overwrites the gradient."""
    state.first_moment.lerp_(gradient, factors.first)
    state.second_moment.lerp_(gradient.square_(), factors.second)
    root = torch.sqrt(state.second_moment, out=gradient)
    weights.addcdiv_(state.first_moment, torch.addcmul(factors.offset, root, factors.scale, out=root), value=-1)


def sgd_step(weights: Tensor, gradient: Tensor, state: OptimizerState, factors: StepFactors) -> None:
    """torch.optim.SGD's step with momentum."""
    state.first_moment.mul_(factors.first).addcmul_(gradient, factors.second)
    weights.addcmul_(state.first_moment, factors.scale, value=-1)
