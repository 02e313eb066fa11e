"""Where each parameter of a model lies in a member's flat vector of weights."""

from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array

_ALIGN = 16  # Each block starts on a cache line. The gaps hold zeros, and no update changes a zero there.


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Block(NamedTuple):
    start: int
    shape: tuple[int, ...]
    penalised: bool


class Layout:
    def __init__(self, shapes: Iterable[tuple[tuple[int, ...], bool]]) -> None:
        """shapes: each block's shape, and whether penalties apply to it."""
        self.blocks: list[Block] = []
        self.size = 0
        for shape, penalised in shapes:
            self.blocks.append(Block(self.size, shape, penalised))
            self.size += -(-prod(shape) // _ALIGN) * _ALIGN

    def views(self, flat: Tensor) -> list[Tensor]:
        """(..., P) -> a (..., *shape) view of each block."""
        lead = flat.shape[:-1]
        return [flat[..., at : at + prod(shape)].view((*lead, *shape)) for at, shape, _ in self.blocks]

    @torch.no_grad()
    def pack(self, tensors: Iterable[Tensor | None], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
        """One tensor per block, or None for zeros -> (P,)."""
        flat = torch.zeros(self.size, dtype=dtype, device=device)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            if tensor is not None:
                view.copy_(as_real(tensor.to_dense() if tensor.is_sparse else tensor))
        return flat

    @torch.no_grad()
    def unpack(self, flat: Tensor, tensors: Iterable[Tensor | None]) -> None:
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            # Another dtype may have been rounded when it was packed, so an unchanged tensor is not written back.
            if tensor is not None and (tensor.dtype == view.dtype or not torch.equal(view, as_real(tensor).to(view))):
                as_real(tensor).copy_(view)

    @cached_property
    def penalised(self) -> Array:
        """(P,) true on weights, and false on intercepts and gaps."""
        mask = np.zeros(self.size, dtype=bool)
        for start, shape, penalised in self.blocks:
            mask[start : start + prod(shape)] = penalised
        return mask


def module_tensors(module: nn.Module) -> list[Tensor]:
    """Everything in a module that training may change or that differs between members."""
    return [*module.parameters(), *module.buffers()]


def penalised_parameters(module: nn.Module) -> list[Tensor]:
    """Penalties apply to every parameter but single numbers and those named as intercepts."""
    named = module.named_parameters()
    return [p for name, p in named if p.ndim > 0 and "bias" not in name and "intercept" not in name]


def module_layout(module: nn.Module) -> Layout:
    penalised = {id(p) for p in penalised_parameters(module) if p.requires_grad}
    return Layout((tuple(as_real(tensor).shape), id(tensor) in penalised) for tensor in module_tensors(module))
