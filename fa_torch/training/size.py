"""Describe gradient training to the rule that chooses a device."""

import copy
from typing import NamedTuple

import torch
from torch import nn

from fa_torch.config.fit import FitConfig
from fa_torch.devices import Work
from fa_torch.models.description import Network, has_hooks
from fa_torch.models.modes import evaluating
from fa_torch.training.inputs import Inputs, call, map_tensors, tensors_in

_CORE_FLOPS = 5e10  # FLOP/s of torch on one core.


class TrainingSize(NamedTuple):
    fit: FitConfig
    n_rows: int
    n_members: int
    precision: str

    def _work(self, row_seconds: float, n_weights: int, is_module: bool) -> Work:
        fit = self.fit
        steps = fit.epochs * (1 if fit.batch_size == "full" else self.n_rows / fit.batch_size)
        seconds = fit.epochs * self.n_rows * self.n_members * row_seconds
        float64 = self.precision == "float64"
        if fit.optimizer.factory or fit.scheduler.factory:  # Members take their steps one after another.
            return Work(seconds, 1, n_weights, steps * self.n_members, is_module=True, float64=float64)
        return Work(seconds, self.n_members, n_weights, steps, is_module=is_module, float64=float64)

    def of_network(self, network: Network) -> Work:
        return self._work(network.row_seconds(), network.layout.size, is_module=False)

    def of_module(self, module: nn.Module, example: Inputs) -> Work | None:
        """None without a GPU, or if the module may not run on one."""
        flops = row_flops(module, example) if torch.cuda.is_available() and not has_hooks(module) else None
        if flops is None:
            return None
        return self._work(3 * flops / _CORE_FLOPS, sum(p.numel() for p in module.parameters()), is_module=True)


def row_flops(module: nn.Module, example: Inputs) -> float | None:
    """Of the forward pass, on a copy of the module that holds no values.

    None if that fails, as it does where the module reads its values in Python, or makes tensors on the CPU.
    """
    from torch.utils.flop_counter import FlopCounterMode  # It is slow to import.

    try:
        empty = copy.deepcopy(module).to("meta")
        with torch.no_grad(), evaluating(empty), FlopCounterMode(display=False) as counter:
            call(empty, map_tensors(lambda values: values.to("meta"), example))
    except Exception:  # A user's code may raise anything.
        return None
    return float(counter.get_total_flops()) / len(next(tensors_in(example)))
