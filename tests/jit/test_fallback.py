"""Where a new Numba lacks an internal that the kernels use, training goes on."""

import os
import subprocess
import sys

import pytest

TRAIN = """
import numba
numba.njit(lambda: 0)()  # Numba's own modules take what they need first.
del numba.core.caching.FunctionCache, numba.core.cgutils

import fa_torch
config = {"task": "regression", "data": {"name": "lecture"}, "model": {"name": "mlp"}, "fit": {"epochs": 2}}
print(fa_torch.train(config | {"report": False, "device": "cpu"}, "run").summary["engine"])
"""


@pytest.mark.slow
def test_training_falls_back_to_torch_and_says_why(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", TRAIN]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["stacked"], result.stderr
    assert result.stderr.count("Kernels are compiled anew each run") == 1
    assert "cannot compile its kernel" in result.stderr and "The stacked engine runs instead" in result.stderr
