"""A Trainer's keywords, checked."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fa_torch.config.fit import BUILT_IN_OPTIMIZER_KEYS, SGD_LR, FitConfig
from fa_torch.config.keys import from_keywords
from fa_torch.config.section import EngineName
from fa_torch.errors import UserError, suggest
from fa_torch.training.losses import Loss, RowLoss, UserLoss, cross_entropy, squared
from fa_torch.training.optimizers import TorchOptimizer
from fa_torch.training.trainer.history import Metric

Precision = Literal["bfloat16", "float16", "tf32"]
_NAMED_LOSSES = {"mse": squared, "cross_entropy": cross_entropy}


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{name}: {value!r} is not one of its choices. {suggest(str(value), choices)}")


@dataclass(frozen=True)
class TrainerSettings:
    loss: str | Callable[[Any, Any], Tensor]
    optimizer: Callable[..., Optimizer] | Optimizer | None
    scheduler: Callable[[Optimizer], LRScheduler] | LRScheduler | None
    scheduler_every: Literal["epoch", "step"]
    precision: Precision | None
    metrics: Mapping[str, Metric]
    monitor: str | None
    monitor_mode: Literal["min", "max"] | None
    callbacks: Sequence[Callable[[Any], bool | None]]
    progress: bool | None
    out: str | os.PathLike[str] | None
    checkpoint_seconds: float
    engine: EngineName
    distributed: bool
    fit_keys: Mapping[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.loss, type):
            raise UserError(f"loss should be an object, not its class: write {self.loss.__name__}().")
        if not callable(self.loss):
            _require_choice("loss", self.loss, list(_NAMED_LOSSES))
        if not (self.optimizer is None or callable(self.optimizer) or isinstance(self.optimizer, Optimizer)):
            raise UserError("optimizer should be a function of the parameters. For sgd or adam by name, set method.")
        if not (self.scheduler is None or callable(self.scheduler) or isinstance(self.optimizer, Optimizer)):
            raise UserError("scheduler should be a function of the optimiser. For one by name, set schedule.")
        if not all(map(callable, [*self.callbacks, *self.metrics.values()])) or "loss" in self.metrics:
            raise UserError("callbacks and metrics should be functions, and no metric may be called loss.")
        _require_choice("engine", self.engine, get_args(EngineName))
        _require_choice("scheduler_every", self.scheduler_every, ("epoch", "step"))
        _require_choice("precision", self.precision or "tf32", get_args(Precision))
        _require_choice("monitor_mode", self.monitor_mode or "min", ("min", "max"))
        _require_choice("monitor", self.monitored(True), ["loss", *self.valid_names])
        if self.monitored(True) not in ("loss", "valid_loss") and self.monitor_mode is None:
            raise UserError(f"monitor: {self.monitor!r} needs monitor_mode='max' or 'min', to say which is better.")
        replaced = ["method", *BUILT_IN_OPTIMIZER_KEYS, *([] if isinstance(self.optimizer, type) else ["lr"])]
        if self.optimizer is not None and (idle := self.fit_keys.keys() & replaced):
            raise UserError(f"{min(idle)} would not be used, because you give an optimizer. Set it there.")
        if self.scheduler is not None and self.fit_keys.get("schedule", "constant") != "constant":
            raise UserError("scheduler and schedule each set the step size. Keep one of them.")

    def fit_config(self) -> FitConfig:
        config = from_keywords(FitConfig, self.fit_keys, lambda fit: {"lr": SGD_LR} if fit.method == "sgd" else {})
        config.check()
        if "auto" in (config.l1, config.l2):
            raise UserError("A penalty of auto needs cross-validation. Use fa_torch.train, or give a number.")
        return config

    @property
    def loss_name(self) -> str | None:
        return self.loss if isinstance(self.loss, str) else None

    @property
    def needs_descent(self) -> bool:
        """Whether something besides the keys of `fit` rules out an exact fit."""
        own = self.optimizer, self.scheduler, self.precision
        return self.loss_name is None or self.engine != "auto" or bool(self.callbacks) or own != (None,) * 3

    @property
    def valid_names(self) -> list[str]:
        return [f"valid_{name}" for name in ("loss", *self.metrics)]

    def monitored(self, has_valid: bool) -> str:
        """The name in `history` of what patience and ReduceLROnPlateau watch."""
        name = self.monitor or ("valid_loss" if has_valid else "loss")
        return f"valid_{name}" if name in self.metrics else name

    def engine_loss(self) -> Loss:
        return RowLoss(_NAMED_LOSSES[self.loss]) if isinstance(self.loss, str) else UserLoss(self.loss)

    def torch_optimizer(self) -> TorchOptimizer | None:
        optimizer, scheduler = self.optimizer, self.scheduler

        def make_optimizer(parameters: list[Tensor], lr: float) -> Optimizer:
            assert optimizer is not None
            if isinstance(optimizer, Optimizer):
                return optimizer
            return optimizer(parameters, lr=lr) if "lr" in self.fit_keys else optimizer(parameters)

        if optimizer is None and scheduler is None:
            return None
        make_scheduler = scheduler if scheduler is None or callable(scheduler) else lambda _: scheduler
        return TorchOptimizer(None if optimizer is None else make_optimizer, make_scheduler, self.scheduler_every)

    def arithmetic(self, model: nn.Module) -> str:
        """As `Workload.precision` names it."""
        is_double = any(p.dtype in (torch.float64, torch.complex128) for p in model.parameters())
        if is_double and self.precision:
            raise UserError(f"precision: {self.precision} needs a float32 model, and this one is float64.")
        return self.precision or ("float64" if is_double else "float32")
