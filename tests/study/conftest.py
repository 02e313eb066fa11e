import signal

import pytest

from fa_torch.study.progress import ProgressListener
from fa_torch.training import batches


class Stopper(ProgressListener):
    """Acts as Ctrl-C would, after a number of slices."""

    def __init__(self, slices):
        self.slices = slices

    def advance(self, part, done):
        self.slices -= 1
        if self.slices == 0:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e-12)


@pytest.fixture
def stopper():
    return Stopper
