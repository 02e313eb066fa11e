"""The built-in losses, each a function of (..., K) outputs and targets that gives every row's loss, (...)."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


def squared(outputs: Tensor, targets: Tensor) -> Tensor:
    """e², summed over the outputs."""
    return (outputs - targets).square().sum(dim=-1)


def huber(outputs: Tensor, targets: Tensor) -> Tensor:
    """e² up to |e| = 1, and 2|e| - 1 beyond."""
    return 2 * functional.huber_loss(outputs, targets, reduction="none").sum(dim=-1)


def logistic(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of a logit against a probability."""
    return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(dim=-1)


def softmax(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of K logits against a class index, (..., 1)."""
    return -outputs.log_softmax(dim=-1).gather(-1, targets.long())[..., 0]


@dataclass(frozen=True)
class RowLoss:
    function: Callable[[Tensor, Tensor], Tensor]
    chosen_output: bool = False  # A row of targets is (target, index), and only the output at that index has a loss.

    def of_rows(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.chosen_output:
            outputs, targets = outputs.gather(-1, targets[..., 1:].long()), targets[..., :1]
        return self.function(outputs, targets)

    def mean(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Over one model's batch, whose outputs may have any shape with K values for each row."""
        if outputs.ndim != 2 or outputs.dtype != targets.dtype:
            outputs = outputs.reshape(len(targets), -1).to(targets.dtype)
        if self.function is squared and not self.chosen_output and outputs.shape[1] == 1:
            return functional.mse_loss(outputs, targets)  # One fused operation serves the commonest case.
        return self.of_rows(outputs, targets).mean()


def default_loss(classify: bool, n_out: int) -> RowLoss:
    return RowLoss(squared if not classify else logistic if n_out == 1 else softmax)
