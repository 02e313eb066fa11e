import os
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import fa_torch
from fa_torch.cli import main
from fa_torch.study.progress import ProgressListener
from fa_torch.training import batches

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("a long check: run scripts/test --slow")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_record_of_trust(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def reference():
    """The folder of public reference data."""
    folder = os.environ.get("FA_TORCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FA_TORCH_DATA does not name the folder of reference data")
    return Path(folder).resolve()


@pytest.fixture
def train(tmp_path):
    """Train a config, given as keywords, into a new folder. There is no report unless one is asked for."""
    numbers = count()

    def run(task="regression", frame=None, **config):
        return fa_torch.train({"task": task, "report": False, **config}, tmp_path / f"run{next(numbers)}", data=frame)

    return run


@pytest.fixture
def cli(monkeypatch, capfd):
    """Call the command line in this process. Returns (status, standard output, standard error)."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fa-torch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return call


@pytest.fixture(scope="session")
def configs():
    return Path(__file__).parents[1] / "configs"


@pytest.fixture
def houses():
    """A table with numbers, a category and empty cells, whose price is linear in them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"area": rng.uniform(40, 200, 203).round(1), "age": rng.integers(0, 90, 203).astype(float)})
    frame["town"] = rng.choice(["Ayr", "Bath", "Cork"], 203)
    frame["price"] = 2000 * frame.area - 500 * frame.age + 3e4 * (frame.town == "Bath") + rng.normal(0, 5000, 203)
    frame.loc[[3, 50, 120], "age"] = np.nan
    return frame


class Stopper(ProgressListener):
    """Sends a signal, by default that of Ctrl-C, after a number of slices."""

    def __init__(self, slices, number=signal.SIGINT):
        self.slices, self.number = slices, number

    def advance(self, part, done):
        self.slices -= 1
        if self.slices == 0:
            signal.raise_signal(self.number)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e-12)


@pytest.fixture
def stopper():
    return Stopper
