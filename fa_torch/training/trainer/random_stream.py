"""A Trainer's own random numbers, which dropout and a DataLoader draw through torch's default generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fa_torch.models.modes import default_generator


class RandomStream:
    def __init__(self, seed: int | None, states: dict[str, Tensor] | None = None) -> None:
        """With neither, it begins as the caller's own stream, and leaves that advanced as a plain loop would."""
        self._seed, self._states = seed, states or {}
        self._generators: dict[str, torch.Generator] = {}

    def states(self) -> dict[str, Tensor]:
        """By kind of device."""
        return self._states | {kind: generator.get_state() for kind, generator in self._generators.items()}

    @contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        generators = {"cpu": torch.default_generator, device.type: default_generator(device)}
        callers = {kind: generator.get_state() for kind, generator in generators.items()}
        is_callers = self._seed is None and not self._states
        for kind, generator in generators.items():
            if kind in self._states:
                generator.set_state(self._states[kind])
            elif self._seed is not None:
                generator.manual_seed(self._seed % 2**63)
        self._generators = generators
        try:
            yield
        finally:
            self._states, self._generators = self.states(), {}
            for kind, generator in {} if is_callers else generators.items():
                generator.set_state(callers[kind])
