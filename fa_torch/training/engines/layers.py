"""Dropout, batch normalisation and padding, rewritten to give a plain loop's result in a stack or across ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Each kind of dropout that zeroes whole channels, with the axes of an input that has no axis of rows.
_CHANNEL_DROPOUTS = {functional.dropout1d: 2, functional.dropout2d: None, functional.dropout3d: 4}


class TrainingLayers(TorchFunctionMode):
    """While it is active, torch's functions of those layers come here when they are called in training mode."""

    def mask(self, shape: torch.Size, keep: float, dtype: torch.dtype) -> Tensor:
        """1 / keep with that probability, and otherwise 0. On a CPU torch draws it with `bernoulli_`."""
        raise NotImplementedError

    def rewrites_batch_norm(self, values: Tensor) -> bool:
        return True

    def mean(self, rows: Tensor) -> tuple[Tensor, Tensor | int]:
        """Over the whole batch's rows, and their number. (n, C) -> (C,)."""
        return rows.sum(dim=0) / rows.shape[0], rows.shape[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is functional.dropout or func in _CHANNEL_DROPOUTS) and kwargs["training"] and 0 < kwargs["p"] < 1:
            [values] = args
            mask = self._dropout_mask(func, values, 1 - kwargs["p"])
            return values.mul_(mask) if kwargs["inplace"] else values * mask
        if func is functional.batch_norm and kwargs["training"] and self.rewrites_batch_norm(args[0]):
            return self._batch_norm(*args, **kwargs)
        if func is functional.embedding and kwargs["padding_idx"] is not None:
            # Under vmap, only the first member's padding row would be spared its gradient.
            codes, table = args
            found, is_padding = (
                func(*args, **kwargs | {"padding_idx": None}),
                codes == kwargs["padding_idx"] % len(table),
            )
            return torch.where(is_padding[..., None], found.detach(), found)
        return func(*args, **(kwargs or {}))

    def _dropout_mask(self, func: Any, values: Tensor, keep: float) -> Tensor:
        if func in _CHANNEL_DROPOUTS:
            n_drawn = 1 + (values.ndim != _CHANNEL_DROPOUTS[func])
            return self.mask(values.shape[:n_drawn] + (1,) * (values.ndim - n_drawn), keep, values.dtype)
        # torch draws in the order of the values in memory, which a transpose does not change.
        axes, strides = list(range(values.ndim)), values.stride()
        order = sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes
        mask = self.mask(torch.Size(values.shape[axis] for axis in order), keep, values.dtype)
        return mask if order == axes else mask.movedim(axes, order)

    def _batch_norm(
        self, values: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, **layer: Any
    ) -> Tensor:
        channels_last = values.movedim(1, -1)
        rows = channels_last.flatten(0, -2).to(torch.promote_types(values.dtype, torch.float32))
        mean, count = self.mean(rows)
        centred = rows - mean
        variance, _ = self.mean(centred * centred)
        if running_mean is not None and running_variance is not None:
            running_mean.mul_(1 - layer["momentum"]).add_(mean.detach(), alpha=layer["momentum"])
            unbiased = variance.detach() * (count / (count - 1))
            running_variance.mul_(1 - layer["momentum"]).add_(unbiased, alpha=layer["momentum"])
        scale = (variance + layer["eps"]).rsqrt()
        rows = centred * (scale if layer["weight"] is None else scale * layer["weight"])
        rows = rows if layer["bias"] is None else rows + layer["bias"]
        normalised: Tensor = rows.view(channels_last.shape).movedim(-1, 1)
        is_reordered = values.ndim > 2 and values.is_contiguous()
        return (normalised.contiguous() if is_reordered else normalised).to(values.dtype)
