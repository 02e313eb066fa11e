"""Draw dropout's masks apart from the values that they multiply, so that they can be those of a plain loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
Draw = Callable[[Sequence[int]], Tensor]  # A mask of this shape from torch's own generator: 0, or 1 / (1 - p).


class DropoutMasks(TorchFunctionMode):
    def __init__(self, mask_for: Callable[[Tensor, Draw], Tensor]) -> None:
        super().__init__()
        self._mask_for = mask_for

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DROPOUTS or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        [values] = args

        def draw(shape: Sequence[int]) -> Tensor:
            mask: Tensor = func(torch.ones(shape, dtype=values.dtype, device=values.device), kwargs["p"])
            return mask

        mask = self._mask_for(values, draw)
        return values.mul_(mask) if kwargs["inplace"] else values * mask
