"""The loss, optimiser and scheduler that `fit` names by their import paths."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig, LossConfig
from fa_torch.data.dataset import Dataset
from fa_torch.errors import UserError
from fa_torch.factories import call_factory
from fa_torch.imports import find
from fa_torch.training.losses import UserLoss
from fa_torch.training.optimizers import TorchOptimizer

_N_TRIAL_ROWS = 6
LossForm = Literal["values", "one logit", "logits"]
_DESCRIBED = {
    "values": "(N, K) predictions and targets",
    "one logit": "(N, 1) logits and float targets",
    "logits": "(N, C) logits and (N,) int64 classes",
}


def with_scaling(y: Array, scale: Array, centre: Array) -> Array:
    """(N, K) targets in the data's units -> the (N, 3 K) rows from which a `TableLoss` of values reads."""
    return np.concatenate(np.broadcast_arrays(y, scale, centre), axis=1)


@dataclass(frozen=True)
class TableLoss(UserLoss):
    """Hands a user's loss the outputs and targets as a plain loop on the user's own data would."""

    form: LossForm

    def _targets(self, rows: Tensor) -> Tensor:
        if self.form == "values":
            return rows[:, : rows.shape[1] // 3]
        return rows if self.form == "one logit" else rows[:, 0].long()

    def of_batch(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        outputs = outputs.reshape(len(targets), -1).to(targets.dtype)
        if self.form == "values":  # The model learns a standardised target.
            _, scale, centre = targets.chunk(3, dim=1)
            outputs = outputs * scale + centre
        elif self.form == "logits":
            outputs = functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
            if isinstance(self.function, nn.NLLLoss) or getattr(self.function, "func", None) is functional.nll_loss:
                outputs = outputs.log_softmax(dim=1)  # This leaves log-probabilities as they are.
        return super().of_batch(outputs, self._targets(targets), weights)

    def denominator(self, targets: Tensor, n_rows: int) -> float | None:
        return super().denominator(self._targets(targets), n_rows)


def _makes_a_loss(found: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether it is a class, or a function that needs no more than the kwargs. Otherwise it is the loss itself."""
    if isinstance(found, type):
        return True
    try:
        (signature := inspect.signature(found)).bind(**kwargs)
    except (TypeError, ValueError):
        return False
    return all(parameter.kind != parameter.VAR_POSITIONAL for parameter in signature.parameters.values())


def _loss_function(config: LossConfig, dtype: torch.dtype, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    found, kwargs = find(config.factory or "", "fit.loss.factory"), dict(config.kwargs)
    is_subclass = isinstance(found, type) and issubclass(found, nn.modules.loss._Loss)
    if is_subclass or getattr(found, "__module__", None) == functional.__name__:
        for name in (name for name in ("weight", "pos_weight") if kwargs.get(name) is not None):
            try:
                kwargs[name] = torch.tensor(kwargs[name], dtype=dtype, device=device)
            except (TypeError, ValueError):
                raise UserError(f"fit.loss.kwargs.{name}: {kwargs[name]!r} should be a list of numbers.") from None
    if _makes_a_loss(found, kwargs):
        found, kwargs = call_factory("fit.loss", config.model_copy(update={"kwargs": kwargs}), ""), {}
        if not callable(found):
            raise UserError(f"fit.loss.factory returned a {type(found).__name__}, not a function f(outputs, targets).")
    if isinstance(found, nn.Module) and not kwargs:
        return found.to(device, dtype)
    return partial(found, **kwargs)


def _fault(loss: TableLoss, data: Dataset, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the loss cannot train in this form. It is tried on made-up outputs, for two different sets of targets."""
    if data.classes:
        y = (np.arange(_N_TRIAL_ROWS + 1) % len(data.classes))[:, None]
    else:  # Predictions among the targets' own values suit a loss that takes logarithms.
        low, high = data.y.min(axis=0), data.y.max(axis=0)
        ends = np.where(np.arange(_N_TRIAL_ROWS + 1)[:, None] % 2, low, high)
        y = with_scaling(ends, (high - low) / 5 + (high == low), (low + high) / 2)
    outputs = torch.linspace(-2, 2, _N_TRIAL_ROWS * data.n_out, dtype=dtype, device=device).view(_N_TRIAL_ROWS, -1)
    gradients = list[Tensor]()
    for targets in (y[1:], y[:-1]):
        try:
            with torch.enable_grad():
                value = loss.of_batch(outputs.requires_grad_(), torch.tensor(targets).to(outputs))
                gradients += torch.autograd.grad(value, outputs)
        except Exception as error:  # The user's own code may raise anything.
            return f"Given {_DESCRIBED[loss.form]}, it failed: {error}"
    if data.classes and torch.equal(*gradients):
        return f"Given {_DESCRIBED[loss.form]}, its gradient does not depend on the targets."
    return None


def user_loss(config: LossConfig, data: Dataset, dtype: torch.dtype, device: torch.device) -> TableLoss:
    """Two classes have one logit, z. A loss such as nn.CrossEntropyLoss, which needs one for each, gets [0, z]."""
    function, faults = _loss_function(config, dtype, device), []
    forms: list[LossForm] = (
        ["values"] if not data.classes else ["logits"] if data.n_out > 1 else ["one logit", "logits"]
    )
    for form in forms:
        if (fault := _fault(loss := TableLoss(function, form), data, dtype, device)) is None:
            return loss
        faults.append(fault)
    raise UserError("\n".join([f"fit.loss: {config.factory} cannot serve as f(outputs, targets) here.", *faults]))


def user_optimizer(fit: FitConfig) -> TorchOptimizer | None:
    def optimizer(parameters: list[Tensor], lr: float) -> Any:
        return call_factory("fit.optimizer", fit.optimizer, "parameters, lr=fit.lr", parameters, lr=lr)

    def scheduler(optimizer: torch.optim.Optimizer) -> Any:
        if not hasattr(made := call_factory("fit.scheduler", fit.scheduler, "optimizer", optimizer), "state_dict"):
            raise UserError(f"fit.scheduler.factory returned a {type(made).__name__}, not an LRScheduler.")
        return made

    own = TorchOptimizer(optimizer if fit.optimizer.factory else None, scheduler if fit.scheduler.factory else None)
    return own._replace(scheduler_every=fit.scheduler.every) if own.make or own.scheduler else None
