import numpy as np
import pytest

from fa_torch import api
from fa_torch.config import text


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def init(tmp_path):
    """The config that init writes for a frame with target y."""

    def call(frame, *overrides):
        frame.to_csv(tmp_path / "table.csv", index=False)
        config = text.parse(api.starter_config(tmp_path / "table.csv", ["y"], overrides))
        config["data"] = {"drop": [], "types": {}, "missing": []} | config["data"]
        config["validation"] = {"group": None, "time": None} | config["validation"]
        return config

    return call
