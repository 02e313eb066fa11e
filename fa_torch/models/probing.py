"""Try a user's module once, so that a wrong shape is a clear error and lazy layers take theirs."""

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.errors import UserError


@torch.no_grad()
def count_outputs(module: nn.Module, x: Tensor) -> int:
    """How many outputs the module gives for each row of x."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        outputs = module.eval()(x)
    except (RuntimeError, IndexError) as error:
        raise UserError(f"The model cannot take rows of shape {tuple(x.shape[1:])}: {error}") from error
    finally:
        for part, training in modes:
            part.training = training
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
        raise UserError("The model should return one tensor, with a row for each row of its input.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError("The model has no trainable parameters.")
    return outputs[0].numel()


def require_registered(first: nn.Module, second: nn.Module) -> None:
    """Two fresh copies may differ only in parameters and buffers, because nothing else is saved."""
    for (path, one), other in zip(first.named_modules(), second.modules(), strict=False):
        for name, value in vars(one).items():
            if isinstance(value, Tensor | np.ndarray) and value.tolist() != getattr(other, name, value).tolist():
                raise UserError(
                    f"model.factory: {f'{path}.{name}'.lstrip('.')} is drawn at random but would not be saved. "
                    "Make it a buffer, with self.register_buffer."
                )
