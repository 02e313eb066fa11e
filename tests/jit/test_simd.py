import os
import platform
import re
import subprocess
import sys

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest

from fa_torch.jit import simd
from fa_torch.jit.simd import dot, multiply, prefetch, transpose


@numba.njit
def everything(a, b, c, flipped, rows, depth, width):
    prefetch(b)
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


@pytest.mark.parametrize(("real", "lanes"), [("float32", "4s"), ("float64", "2d")])
def test_they_compile_to_arms_vector_instructions(monkeypatch, real, lanes):
    monkeypatch.setattr(simd, "vector_bytes", lambda: 16)
    anew = numba.njit(f"({', '.join([f'{real}[::1]'] * 4 + ['int64'] * 3)})", _nrt=False)(everything.py_func)
    module = llvm.parse_assembly(anew.inspect_llvm(anew.signatures[0]))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module.triple = "aarch64-unknown-linux-gnu"
    machine = llvm.Target.from_triple(module.triple).create_target_machine()
    module.data_layout = str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert re.search(rf"fmla\s+v\d+\.{lanes}", assembly) and "prfm" in assembly


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "")])
def test_the_same_holds_with_narrower_vectors(cpu, features):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "match_numpy"]
    assert "2 passed" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout
