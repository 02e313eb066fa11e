"""Try a user's module once, so that a wrong shape is a clear error and lazy layers take theirs."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fa_torch.errors import UserError
from fa_torch.models.modes import evaluating, training

# The starts of autograd's names for operations that leave values as they are.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Clamp")


def count_outputs(module: nn.Module, x: Tensor, forward: Callable[[], object] | None = None) -> int:
    """How many outputs the module gives for each row of x. forward: how to call it, if not as module(x)."""
    try:
        with torch.no_grad(), evaluating(module):
            outputs = forward() if forward else module(x)
    except (RuntimeError, IndexError) as error:
        raise UserError(f"The model cannot take rows of shape {tuple(x.shape[1:])}: {error}") from error
    squeezed = len(x) == 1  # squeeze() also removes the axis of a single row.
    if not isinstance(outputs, Tensor) or (outputs.shape[:1] != x.shape[:1] and not squeezed):
        raise UserError("The model should return one tensor, with a row for each row of its input.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError("The model has no trainable parameters.")
    return outputs.numel() // len(x)


def require_logits(module: nn.Module, forward: Callable[[], Tensor]) -> None:
    """Refuse a classifier that ends in a sigmoid or a softmax. forward: calls it on a few rows."""
    with torch.enable_grad(), evaluating(module):
        outputs = forward()
    last = outputs.grad_fn
    while last is not None and last.name().startswith(_RESHAPES):
        last = last.next_functions[0][0]
    values = outputs.detach()
    add_to_one = values.ndim > 1 and values.shape[-1] > 1 and bool((values.sum(dim=-1) - 1).abs().max() < 1e-6)
    if (last is not None and last.name().startswith(("Sigmoid", "Softmax"))) or (add_to_one and values.min() > 0):
        raise UserError("The model returns probabilities, and logits are expected. Remove its last sigmoid or softmax.")


def smallest_batch(module: nn.Module, forward: Callable[[], object]) -> int:
    """2 if a single row would leave a batch normalisation one value for each channel, and otherwise 1."""
    values_per_channel: list[int] = []
    with training(module), ExitStack() as hooks:
        layers = [part for part in module.modules() if isinstance(part, _BatchNorm) and part.training]
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda _, args: values_per_channel.append(args[0][0, 0].numel()))
            hooks.callback(hook.remove)
        if layers:
            with torch.no_grad(), evaluating(module):
                forward()
    return 2 if 1 in values_per_channel else 1


def require_registered(first: nn.Module, second: nn.Module) -> None:
    """Two fresh copies may differ only in parameters and buffers, because nothing else is saved."""
    for (path, one), other in zip(first.named_modules(), second.modules(), strict=False):
        for name, value in vars(one).items():
            if hasattr(one, f"{name}_v") or hasattr(one, f"{name}_orig"):  # A hook such as weight_norm's computes it.
                continue
            if isinstance(value, Tensor | np.ndarray) and value.tolist() != getattr(other, name, value).tolist():
                raise UserError(
                    f"model.factory: {f'{path}.{name}'.lstrip('.')} is drawn at random but would not be saved. "
                    "Make it a buffer, with self.register_buffer."
                )
