"""Where each parameter of a model lies in a member's flat vector of weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.seeds import generator

_ALIGN = 16  # Each block starts on a cache line. The gaps hold zeros, and no update changes a zero there.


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

    def pack(self, tensors: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
        """One tensor per block -> (P,), on the CPU."""
        flat = torch.zeros(self.size, dtype=dtype)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            view.copy_(tensor.detach())
        return flat

    @torch.no_grad()
    def unpack(self, flat: Tensor, tensors: Iterable[Tensor]) -> None:
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            tensor.copy_(view)

    @cached_property
    def penalised(self) -> Array:
        """(P,) true on weights, and false on intercepts and gaps."""
        mask = np.zeros(self.size, dtype=bool)
        for start, shape, penalised in self.blocks:
            mask[start : start + prod(shape)] = penalised
        return mask


@dataclass(frozen=True)
class Network:
    """Linear layers of these widths, with a ReLU between each pair. One layer is a linear model."""

    sizes: tuple[int, ...]
    bias: bool = True

    @cached_property
    def layout(self) -> Layout:
        """Each layer's weight and then its bias, which is also the order of a module's parameters."""
        shapes: list[tuple[tuple[int, ...], bool]] = []
        for n_in, n_out in pairwise(self.sizes):
            shapes += [((n_out, n_in), True), ((n_out,), False)][: 1 + self.bias]
        return Layout(shapes)

    def row_seconds(self) -> float:
        """A guess at one core's time to train on one row."""
        return 6 * self.layout.size / 1.5e11 + 2e-8 * self.sizes[-1]

    def initial(self, seed: int, start: int = 0, n_used: int | None = None) -> Array:
        """(P,) float64 first weights, drawn as nn.Linear draws them. A linear model's first start is zero.

        n_used: inputs from here on are padding, whose weights are zero and use no random numbers.
        """
        flat = np.zeros(self.layout.size)
        if len(self.sizes) == 2 and start == 0:
            return flat
        rng = generator(seed, f"start {start}")
        for place, (at, shape, _) in enumerate(self.layout.blocks):
            layer = place // (1 + self.bias)
            n_in = n_used if layer == 0 and n_used is not None else self.sizes[layer]
            block = flat[at : at + prod(shape)].reshape(shape)
            block = block[:, :n_in] if block.ndim == 2 else block
            block[...] = rng.uniform(-1, 1, block.shape) / np.sqrt(max(n_in, 1))
        return flat


def as_network(module: nn.Module) -> Network | None:
    """The network that a module computes, if it is nothing but trainable linear layers and ReLUs."""
    parts: list[Any] = list(module) if type(module).forward is nn.Sequential.forward else [module]  # type: ignore[call-overload]
    layers = parts[::2]
    plain = (
        len(parts) % 2 == 1
        and all(type(part).forward is nn.Linear.forward for part in layers)
        and all(type(part) is nn.ReLU for part in parts[1::2])
        and len({layer.bias is None for layer in layers}) == 1
        and all(first.out_features == second.in_features for first, second in pairwise(layers))
        and not any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules())
    )
    if not plain:
        return None
    expected = [p for layer in layers for p in (layer.weight, layer.bias) if p is not None]
    if [id(p) for p in expected] != [id(p) for p in module.parameters() if p.requires_grad]:
        return None  # Frozen, tied or computed weights.
    return Network((layers[0].in_features, *(layer.out_features for layer in layers)), layers[0].bias is not None)


def module_tensors(module: nn.Module) -> list[Tensor]:
    """Everything in a module that training may change or that differs between members."""
    return [*module.parameters(), *module.buffers()]


def module_layout(module: nn.Module) -> Layout:
    """Penalties apply to every trainable parameter but single numbers and those named as intercepts."""
    weights = {
        id(p)
        for name, p in module.named_parameters()
        if p.requires_grad and p.ndim > 0 and "bias" not in name and "intercept" not in name
    }
    return Layout((tuple(tensor.shape), id(tensor) in weights) for tensor in module_tensors(module))
