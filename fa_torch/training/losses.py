"""Losses. A built-in one is a function of (..., K) outputs and targets that gives every row's loss, (...)."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fa_torch.errors import UserError
from fa_torch.training.inputs import Inputs, map_tensors

# torch's losses that compare element by element. Given (N, 1) and (N,), they would compare every pair of rows.
_ELEMENTWISE_MODULES = (
    *(nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss),
)
_ELEMENTWISE_FUNCTIONS = (
    *(functional.mse_loss, functional.l1_loss, functional.huber_loss, functional.smooth_l1_loss),
    *(functional.poisson_nll_loss, functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
)


def squared(outputs: Tensor, targets: Tensor) -> Tensor:
    """e², summed over the outputs."""
    return (outputs - targets).square().sum(dim=-1)


def huber(outputs: Tensor, targets: Tensor) -> Tensor:
    """e² up to |e| = 1, and 2|e| - 1 beyond."""
    return 2 * functional.huber_loss(outputs, targets, reduction="none").sum(dim=-1)


def logistic(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of a logit against a probability."""
    return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(dim=-1)


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Of K logits against a class index, (..., 1). Two classes may share one logit."""
    if outputs.shape[-1] == 1:
        return logistic(outputs, targets)
    return -outputs.log_softmax(dim=-1).gather(-1, targets.long())[..., 0]


@dataclass(frozen=True)
class RowLoss:
    function: Callable[[Tensor, Tensor], Tensor]
    chosen_output: bool = False  # A row of targets is (target, index), and only the output at that index has a loss.

    def of_rows(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.chosen_output:
            outputs, targets = outputs.gather(-1, targets[..., 1:].long()), targets[..., :1]
        return self.function(outputs, targets)

    def of_batch(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean over one model's batch, whose outputs may have any shape with K values for each row."""
        if outputs.ndim != 2 or outputs.dtype != targets.dtype:
            outputs = outputs.reshape(len(targets), -1).to(targets.dtype)
        if weights is not None:
            return (self.of_rows(outputs, targets) * weights).mean()
        if self.function is squared and not self.chosen_output and outputs.shape[1] == 1:
            return functional.mse_loss(outputs, targets)  # One fused operation serves the commonest case.
        return self.of_rows(outputs, targets).mean()

    def denominator(self, targets: Inputs, n_rows: int) -> float | None:
        return n_rows


@dataclass(frozen=True)
class UserLoss:
    """Any f(outputs, targets) that gives a batch's loss, or each row's."""

    function: Callable[[Any, Any], Tensor]

    @cached_property
    def _is_elementwise(self) -> bool:
        function = getattr(self.function, "func", self.function)  # It may be a functools.partial.
        return type(function) in _ELEMENTWISE_MODULES or function in _ELEMENTWISE_FUNCTIONS

    def of_batch(self, outputs: Inputs, targets: Inputs, weights: Tensor | None = None) -> Tensor:
        if self._is_elementwise:
            if outputs.shape != targets.shape and outputs.squeeze().shape == targets.squeeze().shape:
                outputs = outputs.reshape(targets.shape)
            if targets.dtype != outputs.dtype:
                targets = targets.to(torch.promote_types(outputs.dtype, torch.float32))
                outputs = outputs.to(targets.dtype)
        if weights is not None:
            losses = self._of_rows(outputs, targets, len(weights)) * weights
            return losses.sum() / (self.denominator(targets, len(weights)) or 1)
        loss = self.function(outputs, targets)
        if not isinstance(loss, Tensor):
            raise UserError(f"The loss returned a {type(loss).__name__}. It should return a tensor, without .item().")
        return loss.mean() if loss.ndim else loss

    def _of_rows(self, outputs: Inputs, targets: Inputs, n_rows: int) -> Tensor:
        if isinstance(self.function, nn.modules.loss._Loss) and type(self.function).__module__ == nn.MSELoss.__module__:
            unreduced = copy.copy(self.function)
            unreduced.reduction = "none"
            losses: Tensor = unreduced(outputs, targets).reshape(n_rows, -1)
            return losses.mean(dim=1) if self.function.reduction in ("mean", "none") else losses.sum(dim=1)

        def one_row(*row: Inputs) -> Tensor:
            return self.function(*map_tensors(lambda values: values[None], row)).mean()

        try:
            losses = torch.vmap(one_row)(outputs, targets)
        except RuntimeError:  # It branches on its values, or selects by a mask.
            rows = (map_tensors(lambda values, row=row: values[row], (outputs, targets)) for row in range(n_rows))  # type: ignore[misc]
            losses = torch.stack([one_row(*row) for row in rows])
        return losses

    def denominator(self, targets: Inputs, n_rows: int) -> float | None:
        """What the loss divides its sum over the rows by, in proportion. None if it is that sum."""
        loss = self.function
        if getattr(loss, "reduction", "mean") == "sum":
            return None
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not targets.is_floating_point():
            counted = targets[targets != loss.ignore_index]
            total = len(counted) if loss.weight is None else float(loss.weight[counted].sum())
            return float(total / targets[0].numel()) if loss.reduction == "mean" else n_rows
        return n_rows


Loss = RowLoss | UserLoss
