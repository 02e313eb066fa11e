"""What a second rank gains, and what checkpoints cost. Whole commands are timed, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from networks import CONFIG
from timing import main, show, study, timed

from fa_torch.study.checkpoints import Checkpoints

PATH = Path(__file__).parents[2] / "configs" / "wdbc_mlp.yaml"


def ranks():
    """The main study at 3,600 epochs, on ranks of one thread each."""

    def launch(count):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "-m", "fa_torch"]
            command += ["train", PATH, "fit.epochs=3600", "report=false", "--out", folder]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)

    two, _ = timed(lambda: launch(2))
    show("two ranks", two)
    show("one rank", timed(lambda: launch(1))[0], "", two, 1.7)


def checkpoints():
    """The time that one save of the main study takes, as a share of the default 30 s between saves."""
    times, save = [], Checkpoints.save_state

    def timed_save(*arguments):
        start = time.perf_counter()
        save(*arguments)
        times.append(time.perf_counter() - start)

    Checkpoints.save_state = timed_save
    study(CONFIG | {"checkpoint_seconds": 0})
    Checkpoints.save_state = save
    show("the slowest save", max(times), f"{max(times) / 30:.2%} (target under 2%)")


if __name__ == "__main__":
    main({"ranks": ranks, "checkpoints": checkpoints})
