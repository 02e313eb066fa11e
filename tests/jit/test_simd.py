import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest

from fa_torch.jit.simd import dot, multiply, transpose


@numba.njit
def everything(a, b, c, flipped, rows, depth, width):
    multiply(a, depth, 1, b, c, rows, depth, width, True)
    transpose(b, flipped, depth, width)
    return dot(a, b, depth)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_products_match_numpy_at_every_ragged_size_and_write_nothing_beyond(real):
    rng = np.random.default_rng(0)
    for width in range(1, 135):
        rows, depth = rng.integers(1, 20, 2)
        a, b = (rng.integers(-5, 5, shape).astype(real) for shape in [(rows, depth), (depth, width)])
        c, flipped = np.ones(rows * width + 40, real), np.ones(depth * width + 40, real)
        assert everything(a.ravel(), b.ravel(), c, flipped, rows, depth, width) == a[0] @ b.ravel()[:depth]
        assert c.tolist() == [*(a @ b + 1).ravel(), *[1] * 40]
        assert flipped.tolist() == [*b.T.ravel(), *[1] * 40]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "")])
def test_the_same_holds_with_narrower_vectors(cpu, features):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    assert "2 passed" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout
