"""kill -9 at random moments, each followed by a resume, changes no result of any task."""

import subprocess
import sys
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[1] / "configs"
OWN_ENVIRONMENT = """
import gymnasium, numpy as np
class Drift(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,), float), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.2, 0.2)
        return np.array([self.x]), {}
    def step(self, action):
        self.x = min(1.0, max(-1.0, self.x + 0.1 * (action - 0.5) + self.np_random.normal(0, 0.05)))
        return np.array([self.x]), -1.0, bool(abs(self.x) == 1), False, {}
"""
# Children fork from a process that has imported everything and computed nothing, so a restart is quick.
KILLER = """
import os, random, signal, sys, time, traceback
from pathlib import Path
import fa_torch, fa_torch.bandits.entry, fa_torch.study.runner, fa_torch.supervised.methods.gradient, fa_torch.td.entry
import numba, scipy.linalg, scipy.special, sklearn.datasets
from numba.core.registry import cpu_target
from fa_torch.study.progress import ProgressListener
cpu_target.target_context.refresh()

def attempt(folder, kill_after=None):
    "Returns the seconds from the first slice to the end, or None if it was killed."
    started, starting = os.pipe()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        listener = ProgressListener()
        listener.begin = lambda stage, total: os.write(starting, b".")
        try:
            overrides = [*sys.argv[2:], "report=false", "checkpoint_seconds=0"]
            fa_torch.train(sys.argv[1], folder, overrides=overrides, listener=listener)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(starting)
    os.read(started, 1)
    begun = time.monotonic()
    if kill_after is not None:
        time.sleep(kill_after)
        os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(started)
    assert status in (0, -signal.SIGKILL)
    return None if status else time.monotonic() - begun

seconds = min(attempt("compiling"), attempt("whole"))
rng, kills, resumed, number = random.Random(0), 0, 0, 0
while kills < 20:
    folder, number = Path(f"run{number}"), number + 1
    while not (folder / "summary.json").exists():
        resumed += any(folder.glob("checkpoints/stack*"))
        kills += attempt(folder, rng.uniform(0, seconds * 0.8) if kills < 20 else None) is None
    assert (folder / "members.csv").read_bytes() == Path("whole/members.csv").read_bytes()
print(resumed)
"""
CASES = {
    "networks": [CONFIGS / "wdbc_mlp.yaml", "fit.epochs=100", "seeds=2"],
    "halving": [CONFIGS / "wdbc_mlp.yaml", "fit.epochs=200", "seeds=2", "search.halving=2"],
    "exact solvers": [CONFIGS / "lecture" / "lasso_path.yaml", "data.size=20000", "validation.folds=20"],
    "linear bandits": [CONFIGS / "bandits" / "linear.yaml", "seeds=10", "rounds=3000"],
    "neural bandits": [CONFIGS / "bandits" / "neural.yaml", "seeds=2", "rounds=2000"],
    "off-policy": [CONFIGS / "bandits" / "offpolicy.yaml", "data.size=100000"],
    "linear TD": [CONFIGS / "td" / "mountain_car.yaml", "seeds=40"],
    "DQN": [CONFIGS / "td" / "cart_pole_dqn.yaml", "seeds=4", "steps=15000"],
    "own environment": [
        CONFIGS / "td" / "gymnasium.yaml",
        "env={name: gymnasium, factory: 'drift:Drift'}",
        "episodes=500",
    ],
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("case", CASES)
def test_twenty_kills_leave_members_csv_identical(case, tmp_path):
    (tmp_path / "drift.py").write_text(OWN_ENVIRONMENT)
    done = subprocess.run(
        [sys.executable, "-c", KILLER, *CASES[case]], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 0  # Some runs really did go on from a checkpoint.
