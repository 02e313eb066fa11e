import sys

import pytest
import torch

from fa_torch.devices import choose_device


@pytest.fixture
def gpu():
    return choose_device("cuda")


@pytest.fixture
def counted():
    """A context that counts launches and syncs, which only the pretend GPU can."""
    if not (pretend := sys.modules.get("tests.gpu.pretend_gpu")):
        pytest.skip("only the pretend GPU counts")
    return pretend.counted


@pytest.fixture
def rows():
    """x and a y that is nearly linear in it."""
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(96, 5, generator=rng, dtype=torch.float64)
    return x, x[:, :1] - 2 * x[:, 1:2] + 0.1 * torch.randn(96, 1, generator=rng, dtype=torch.float64)
