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
    """Without the penalties and the weight decay, which spare intercepts."""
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


def adam_step(
    weights: Tensor, gradient: Tensor, state: OptimizerState, hyper: Hyperparameters[Tensor], lr: Tensor, moving: Tensor
) -> None:
    """torch.optim.Adam's step, which overwrites the gradient. lr and moving: (M, 1).

    A member that is not moving has an lr of 0, and keeps its moments too. A zero gradient would decay them.
    """
    real, count = weights.dtype, state.steps.clamp(min=1)[:, None]
    state.first_moment.lerp_(gradient, ((1 - hyper.momentum) * moving).to(real))
    state.second_moment.lerp_(gradient.square_(), ((1 - hyper.beta2) * moving).to(real))
    unbias = (1 - hyper.beta2**count).rsqrt().to(real)
    denominator = torch.addcmul(hyper.eps.to(real), state.second_moment.sqrt(), unbias)
    direction = torch.div(state.first_moment, denominator, out=denominator)
    weights.addcmul_(direction, (-lr / (1 - hyper.momentum**count)).to(real))


def sgd_step(
    weights: Tensor, gradient: Tensor, state: OptimizerState, hyper: Hyperparameters[Tensor], lr: Tensor, moving: Tensor
) -> None:
    """torch.optim.SGD's step with momentum, with the arguments of `adam_step`."""
    real = weights.dtype
    state.first_moment.mul_(torch.where(moving, hyper.momentum, 1.0).to(real)).addcmul_(gradient, moving.to(real))
    weights.addcmul_(state.first_moment, (-lr).to(real))
