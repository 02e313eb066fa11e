import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, tempfile, torch, fa_torch

x = torch.randn(3000, 40)
STUDIES = [
    {"task": "regression", "data": {"name": "polynomial", "size": 40_000, "inputs": 4}},
    {"task": "classification", "data": {"name": "wdbc"}, "model": "mlp", "fit": {"epochs": 2}},
    {"task": "bandit", "env": "ads", "rounds": 200, "seeds": 4},
    {"task": "td", "env": "random_walk", "episodes": 5, "seeds": 4},
]

def work(_=None):
    for study in STUDIES:
        fa_torch.train(study | {"report": False}, tempfile.mkdtemp(dir="."))
    fa_torch.Trainer(torch.nn.Linear(40, 1), epochs=1, batch_size="full").fit(x, x[:, 0])
    return fa_torch.Regressor().fit(x.numpy(), x[:, 0].numpy()).coef_[0]

work()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work).get(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_a_forked_worker_trains_after_its_parent_has(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(1, abs=1e-3)
