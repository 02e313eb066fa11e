"""The losses and the optimiser's step as tensor operations that never wait for the host.

These are the twins of the compiled kernel's, for GPUs and for users' own modules.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fa_torch.training.codes import HUBER, LOGISTIC, SOFTMAX, SQUARED


def row_losses(loss: int, chosen: bool, outputs: Tensor, y: Tensor) -> Tensor:
    """The loss of each row. outputs: (..., K). Returns (...)."""
    if loss == SOFTMAX:
        return -outputs.log_softmax(dim=-1).gather(-1, y.long())[..., 0]
    if chosen:
        outputs, y = outputs.gather(-1, y[..., 1:].long()), y[..., :1]
    if loss == LOGISTIC:
        return functional.binary_cross_entropy_with_logits(outputs, y, reduction="none").sum(dim=-1)
    if loss == HUBER:
        return 2 * functional.huber_loss(outputs, y, reduction="none").sum(dim=-1)
    return (outputs - y).square().sum(dim=-1)


def mean_loss(loss: int, chosen: bool, outputs: Tensor, y: Tensor) -> Tensor:
    """Over the rows of (N, K) outputs. One fused operation serves the commonest case."""
    if loss == SQUARED and not chosen and outputs.shape[1] == 1:
        return functional.mse_loss(outputs, y)
    return row_losses(loss, chosen, outputs, y).mean()


def update(
    adam: bool, hyper: Tensor, lr: Tensor, steps: Tensor, penalised: Tensor | None, store: Tensor, gradient: Tensor
) -> None:
    """Add the penalties' gradient, then take torch.optim's AdamW step, or its SGD step with momentum.

    hyper: (M, 6) and lr: (M,), both float64. store: (3, M, P). A negative lr leaves a member as it is,
    moments and all; a zero gradient would not.
    """
    weights, first, second = store.unbind()
    real = weights.dtype
    steps += lr >= 0
    moving, lr = (lr >= 0)[:, None], lr.clamp(min=0)[:, None]
    l1, l2, decay, beta1, beta2, epsilon = hyper[:, :, None].unbind(dim=1)
    if penalised is not None:
        counted = weights * penalised
        gradient.addcmul_(counted, (2 * l2).to(real)).addcmul_(counted.sign(), l1.to(real))
        weights.addcmul_(counted, (-lr * decay).to(real))
    if adam:
        count = steps.clamp(min=1)[:, None]
        first.lerp_(gradient, ((1 - beta1) * moving).to(real))
        second.lerp_(gradient.square_(), ((1 - beta2) * moving).to(real))
        spread = torch.addcmul(epsilon.to(real), second.sqrt(), (1 - beta2**count).rsqrt().to(real))
        weights.addcmul_(torch.div(first, spread, out=spread), (-lr / (1 - beta1**count)).to(real))
    else:
        first.mul_(torch.where(moving, beta1, 1.0).to(real)).addcmul_(gradient, moving.to(real))
        weights.addcmul_(first, (-lr).to(real))
