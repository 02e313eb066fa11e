"""Put a module in training or evaluation mode for a while, and seed the generator that it draws from."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from fa_torch.errors import UserError
from fa_torch.seeds import seed_sequence


@contextmanager
def _modes_restored(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, was_training in modes:
            if part.training != was_training:
                part.train(was_training)  # An override may do more than set the flag, such as unmerge weights.
        for part, was_training in modes:  # A layer with two parents may have been switched again.
            if part.training != was_training:
                part.training = was_training


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with _modes_restored(module):
        module.eval()
        yield


@contextmanager
def training(module: nn.Module) -> Iterator[None]:
    """A module in training mode is taken as it is. One in evaluation mode is switched, all but its frozen parts."""
    if module.training:
        yield
        return
    with _modes_restored(module):
        frozen = [part for part in module.modules() if {p.requires_grad for p in part.parameters()} == {False}]
        module.train()
        for part in frozen:
            part.eval()
        yield


def default_generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generator, which modules draw from, and leave the caller's as it was."""
    generator = default_generator(device)
    before = generator.get_state()
    generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        generator.set_state(before)


def step_seed(seed: int, step: int) -> int:
    """For one member's draws in one step. The CPU generator reads only the low 32 bits, so both must reach them."""
    return (seed * 2_654_435_761 + step) % 2**63


def initialising(seed: int, start: int) -> AbstractContextManager[None]:
    """Within this, modules draw the first weights of a member's given start."""
    return seeded(int(seed_sequence(seed, f"start {start}").generate_state(1)[0]), torch.device("cpu"))


def reinitialised(module: nn.Module, seed: int, start: int) -> nn.Module:
    """A copy in which every layer that knows how has drawn its weights anew."""
    fresh = copy.deepcopy(module).cpu()
    resets = [reset for part in fresh.modules() if callable(reset := getattr(part, "reset_parameters", None))]
    if not resets:
        raise UserError("restarts needs a model whose layers have a reset_parameters method.")
    with initialising(seed, start):
        for reset in resets:
            reset()
    return fresh
