import os
from pathlib import Path

import pytest
from hypothesis import settings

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


@pytest.fixture(scope="session")
def reference():
    """The folder of public reference data."""
    folder = os.environ.get("FA_TORCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FA_TORCH_DATA does not name the folder of reference data")
    return Path(folder).resolve()
