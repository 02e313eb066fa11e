"""Datasets, modules and losses that the tests' configs name."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data import Dataset, IterableDataset, TensorDataset

BATCHES_SEEN = []


def tensors(kind="images", n_classes=3, size=60):
    """n_classes: 0 for a positive quantity far from zero."""
    rng = torch.Generator().manual_seed(1)
    if kind == "tokens":  # Each position has a vocabulary of its own.
        x = torch.stack([torch.randint(high, (size,), generator=rng) for high in (3, 9, 9, 9)], dim=1)
    else:
        x = 2 + torch.randn(size, *{"images": (2, 4, 3), "vectors": (5,)}[kind], generator=rng, dtype=torch.float64)
    signal = x.flatten(1)[:, :2].sum(dim=1) + 0.1 * torch.randn(size, generator=rng, dtype=torch.float64)
    return x, signal.argsort().argsort() * n_classes // size if n_classes else 50 + 7 * signal


def load(**options):
    return TensorDataset(*tensors(**options))


def of_items(items):
    return eval(items)


def from_global_generators():
    return [(torch.randn(3) + np.random.normal(), random.random()) for _ in range(20)]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*tensors(size=150), strict=True)


class Augmented(Dataset):
    def __init__(self, source="torch"):
        self.x, self.y = tensors("vectors", 0)
        draws = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.random, "python": random.random}
        self.draw = (draws | {"own": np.random.default_rng().random})[source]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return torch.cat([self.x[index], torch.tensor([index, self.draw()], dtype=torch.float64)]), self.y[index]


class RandomTargets(Augmented):
    def __getitem__(self, index):
        return self.x[index], self.draw()


class Recording(nn.Linear):
    def forward(self, x):
        if self.training:
            BATCHES_SEEN.append(x.clone())
        return super().forward(x)


class Tokens(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.first, self.rest, self.out = nn.Embedding(3, 4), nn.Embedding(9, 4), nn.Linear(4 * n_in, n_out)

    def forward(self, x):
        return self.out(torch.cat([self.first(x[:, :1]), self.rest(x[:, 1:])], dim=1).flatten(1))


def net(n_in, n_out, tokens=False):
    """It starts from the same weights each time, so that a plain loop can too."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if isinstance(n_in, tuple):
            convolution = nn.Conv2d(n_in[0], 3, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()
            return nn.Sequential(*convolution, nn.Linear(3 * (n_in[1] - 1) * (n_in[2] - 1), n_out))
        return Tokens(n_in, n_out) if tokens else nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))


def special(n_in, n_out, kind):
    first, second, third = nn.Linear(n_in, 6), nn.Linear(6, 6), nn.Linear(6, 6)
    changes = {
        "weight_norm": parametrizations.weight_norm,
        "old weight_norm": nn.utils.weight_norm,
        "spectral_norm": parametrizations.spectral_norm,
        "old spectral_norm": nn.utils.spectral_norm,
        "orthogonal": parametrizations.orthogonal,
        "bounded": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        "tied": lambda layer: setattr(layer, "weight", third.weight),
    }
    changes[kind](second)
    return nn.Sequential(first, second, nn.Tanh(), third, nn.Linear(6, n_out))


def squashed(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, n_out), nn.Sigmoid() if n_out == 1 else nn.Softmax(dim=1))


def log_ratio(outputs, targets, power=2):
    return (outputs.log() - targets.log()).abs().pow(power).mean()


def make_pinball(share):
    return lambda outputs, targets: torch.maximum(share * (targets - outputs), (share - 1) * (targets - outputs))


def detached(outputs, targets):
    return (outputs - targets).square().mean().item()
