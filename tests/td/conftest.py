import itertools
from pathlib import Path

import numpy as np
import pytest

import fa_torch
from fa_torch.api import make_task
from fa_torch.config.study import read_study
from fa_torch.storage.files import read_arrays, write_arrays

ENVIRONMENTS = Path(__file__).with_name("environments_of_a_user.py")


@pytest.fixture
def own():
    """The import path of something in the file of a user's environments."""
    return lambda name: f"{ENVIRONMENTS.with_suffix('')}:{name}"


@pytest.fixture
def train(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda data=None, **keys: fa_torch.train({"task": "td", "report": False, **keys}, next(folders), data=data)


@pytest.fixture
def shipped(tmp_path):
    configs = Path(__file__).parents[2] / "configs" / "td"
    return lambda name, *overrides: fa_torch.train(
        configs / f"{name}.yaml", tmp_path / name, overrides=["report=false", *overrides]
    )


@pytest.fixture
def finish(tmp_path):
    """Train some members as one stack, without the runner. Returns its outcome, its curves and its slices."""

    def finish(config, members=None, data=None, seconds=None, resume=0):
        """resume: after each of this many slices, go on in a new stack from a saved state."""
        task = make_task(read_study({"task": "td", **config}), data)
        members = list(range(len(task.members))) if members is None else members
        stack, slices = task.build(members), 0
        while stack.progress < 1:
            if slices < resume:
                write_arrays(tmp_path / "state", stack.state())
                stack = task.build(members)
                stack.restore(read_arrays(tmp_path / "state")[0])
            if seconds is not None and (slices < resume or not resume):
                stack.seconds = seconds
            else:
                stack.seconds = 0.25
            stack.advance()
            slices += 1
        outcome = stack.outcome()
        groups = [name.partition("/")[2] for name in outcome if name.startswith("members/")]
        order = np.argsort(np.concatenate([outcome.pop(f"members/{group}") for group in groups]))
        outcome["weights"] = np.concatenate([outcome.pop(f"weights/{group}") for group in groups])[order]
        return outcome | {f"curve/{tag}": curve.values for tag, curve in stack.curves().items()}, slices

    return finish
