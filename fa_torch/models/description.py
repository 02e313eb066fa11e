"""The plain description of a built-in network, which the accelerated engines read in place of a module."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.models.layout import Layout
from fa_torch.seeds import generator

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_layer_hooks, _global_hooks = attrgetter(*_MODULE_HOOKS), attrgetter(*(f"_global{name}" for name in _MODULE_HOOKS))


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

    def forward(self, blocks: Sequence[Tensor], x: Tensor) -> Tensor:
        """Each member on its own rows, through as many layers as `blocks` holds. (M, B, D) -> (M, B, K)."""
        for layer, weight in enumerate(blocks[:: 1 + self.bias]):
            x = x.relu() if layer else x
            x = torch.baddbmm(blocks[2 * layer + 1][:, None], x, weight.mT) if self.bias else x @ weight.mT
        return x

    def module(self, weights: Tensor) -> nn.Module:
        """One member, (P,), as a module whose parameters share that memory."""
        with torch.random.fork_rng(devices=[]):
            layers = [part for pair in pairwise(self.sizes) for part in (nn.Linear(*pair, self.bias), nn.ReLU())]
        module = nn.Sequential(*layers[:-1])
        for parameter, view in zip(module.parameters(), self.layout.views(weights), strict=True):
            parameter.data = view
        return module


def has_hooks_on(layers: Iterable[nn.Module], parameters: Iterable[Tensor]) -> bool:
    """Hooks that are registered for all modules count too."""
    return (
        any(_global_hooks(nn.modules.module))
        or any(any(_layer_hooks(layer)) for layer in layers)
        or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters)
    )


def has_hooks(module: nn.Module) -> bool:
    return has_hooks_on(module.modules(), module.parameters())


def _computes_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is kind.forward


def as_network(module: nn.Module) -> Network | None:
    """The network that a module computes, if it is nothing but trainable linear layers and ReLUs."""
    parts = list(module) if isinstance(module, nn.Sequential) and _computes_as(module, nn.Sequential) else [module]
    layers = [part for part in parts[::2] if isinstance(part, nn.Linear) and _computes_as(part, nn.Linear)]
    if len(parts) != 2 * len(layers) - 1 or not all(_computes_as(part, nn.ReLU) for part in parts[1::2]):
        return None
    if has_hooks(module) or any(part._buffers for part in (module, *layers)):
        return None
    if any("weight" not in layer._parameters for layer in layers):  # A parametrisation computes the weight.
        return None
    expected = [p for layer in layers for p in (layer.weight, layer.bias) if p is not None]
    plain = (
        len({layer.bias is None for layer in layers}) == 1
        and all(first.out_features == second.in_features for first, second in pairwise(layers))
        and [id(p) for p in expected] == [id(p) for p in module.parameters() if p.requires_grad]  # Not frozen or tied.
    )
    sizes = (layers[0].in_features, *(layer.out_features for layer in layers))
    return Network(sizes, layers[0].bias is not None) if plain else None
