"""Keeps an engine in sync with the model that a Trainer trains."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from fa_torch.models.description import as_network, has_hooks_on
from fa_torch.models.layout import module_tensors
from fa_torch.training.engines.base import Engine, FlatEngine
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.engines.select import make_engine
from fa_torch.training.engines.stacked_modules import StackedModules


class BoundEngine:
    """The `module` engine trains the model itself. The others train a flat copy, which is kept in sync with it."""

    def __init__(self, engine: Engine, wanted: str) -> None:
        self.module, self._wanted = engine.work.modules[0], wanted
        self._set(engine)

    def use(self, engine: Engine) -> None:
        """Switch engines, as the loop does after choosing a restart."""
        if engine is not self.engine:
            self._set(engine)

    def _set(self, engine: Engine) -> None:
        self.engine = engine
        self._views = engine.work.layout.views(engine.weights[0]) if isinstance(engine, FlatEngine) else []
        self._parts, self._tensors = list(self.module.modules()), module_tensors(self.module)
        self._signature = self._present_signature()

    def _present_signature(self) -> list[object]:
        """Changes with all that `as_network` looks at, and takes a tenth of its time."""
        layers = [
            (*map(id, part._modules.values()), *map(id, part._parameters.values()), len(vars(part)))
            for part in self._parts
        ]
        return [*layers, *((p.requires_grad, p.shape) for p in self._tensors), has_hooks_on(self._parts, self._tensors)]

    def write_model(self) -> None:
        if self._views:
            with torch.no_grad():
                torch._foreach_copy_(self._tensors, self._views)

    def read_model(self) -> None:
        """Copy the user's changes from the model. A new hook or a frozen layer needs another engine."""
        if isinstance(self.engine, StackedModules):  # A graph would miss a changed attribute, such as dropout's p.
            self.engine.graphs.disable()
        if self._views and self._present_signature() == self._signature:
            with torch.no_grad():
                torch._foreach_copy_(self._views, self._tensors)
        elif self._views:
            state, work = self.engine.state_dict(), replace(self.engine.work, network=as_network(self.module))
            self.use(make_engine(work, self._wanted))
            if state["weights"].shape[1] == work.layout.size:
                self.engine.load_state_dict(state | {"weights": self.engine.get_weights()})

    def member(self, member: int) -> nn.Module:
        """A module with the present weights of one of the restarts."""
        if isinstance(self.engine, ModuleEngine):
            return self.engine.learners[member].module
        work = self.engine.work
        work.layout.unpack(self.engine.get_weights()[member], module_tensors(work.modules[member]))
        return work.modules[member].to(work.device)

    def is_finite(self) -> bool:
        """Of the parameters. A buffer may hold a mask of -inf."""
        if self._views and self.engine.work.network:
            return math.isfinite(self.engine.get_weights().sum().item())
        tensors = self._views[: len(list(self.module.parameters()))] or [p.detach() for p in self.module.parameters()]
        return math.isfinite(nn.utils.get_total_norm([own for own in tensors if own.numel()], math.inf))


@contextmanager
def moved_to(device: torch.device, *modules: object) -> Iterator[None]:
    """Modules go back to where they were afterwards."""
    homes = [
        (module, first.device)
        for module in modules
        if isinstance(module, nn.Module) and (first := next(iter(module_tensors(module)), None)) is not None
    ]
    away = [(module, home) for module, home in homes if home != device]
    try:
        for module, _ in away:
            module.to(device)
        yield
    finally:
        for module, home in away:
            module.to(home)
