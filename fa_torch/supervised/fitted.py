"""A fitted model, which is an encoder with a module, and the modules that a config describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.config.supervised import ModelConfig
from fa_torch.data.encoding import Encoder
from fa_torch.devices import real_type
from fa_torch.errors import UserError
from fa_torch.factories import call_factory
from fa_torch.features.polynomial import Term
from fa_torch.models.networks import MLP, Linear, Polynomial
from fa_torch.models.probing import count_outputs
from fa_torch.supervised.prepared import Features, FitSpec


def as_input(values: Array | Tensor, dtype: torch.dtype) -> Tensor:
    """Floats take the weights' dtype. Integers, such as token IDs, keep their own."""
    x = values if isinstance(values, Tensor) else torch.tensor(values)
    return x.to(dtype) if x.is_floating_point() else x


class Rescaled(nn.Module):
    """A user's module that learned a standardised target, with outputs in data units."""

    centre: Tensor
    scale: Tensor

    def __init__(self, inner: nn.Module, n_out: int) -> None:
        super().__init__()
        self.inner = inner
        self.register_buffer("centre", torch.zeros(n_out, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(n_out, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.inner(as_input(x, next(self.inner.parameters()).dtype))
        return outputs.reshape(x.shape[0], -1) * self.scale + self.centre


def custom_module(model: ModelConfig, encoder: Encoder, n_out: int, dtype: torch.dtype) -> nn.Module:
    shape = encoder.examples.shape[1:]
    module = call_factory("model", model, "n_in, n_out", shape if len(shape) > 1 else shape[0], n_out)
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {model.factory} returned a {type(module).__name__}, not an nn.Module.")
    if (width := count_outputs(module.to(dtype), as_input(encoder.examples, dtype))) != n_out:
        raise UserError(f"model.factory: {model.factory} gives {width} outputs for each row, and should give {n_out}.")
    return module


def blank_module(
    model: ModelConfig, encoder: Encoder, n_out: int, terms: Sequence[Term] | None, precision: str
) -> nn.Module:
    """The module that a run saves: from encoded inputs to logits, or to targets in the data's units."""
    n_in = encoder.width
    with torch.random.fork_rng(devices=[]):
        if model.name == "custom":
            return Rescaled(custom_module(model, encoder, n_out, real_type(precision)), n_out).eval()
        if model.name == "mlp":
            return MLP(n_in, model.hidden, n_out).double().eval()
        if terms is None:
            return Linear(n_in, n_out, intercept=model.intercept).double().eval()
        return Polynomial(n_in, model.degree, n_out, terms=terms, intercept=model.intercept).double().eval()


class FittedModel(NamedTuple):
    encoder: Encoder
    module: nn.Module  # From the encoder's rows to targets in the data's units, or to logits.


def fitted_model(spec: FitSpec, features: Features, parameters: Sequence[Array | Tensor]) -> FittedModel:
    """A built-in model. parameters: each layer's weight and bias. Without an intercept the bias is ignored."""
    module = blank_module(spec.config.model, features.encoder, spec.data.n_out, features.terms, "float64")
    for parameter, values in zip(module.parameters(), parameters, strict=False):
        parameter.data.copy_(torch.as_tensor(values))
    return FittedModel(features.encoder, module)
