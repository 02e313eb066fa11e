"""The kinds of agent that the run folders in tests/released leave out."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from fa_torch.api import make_task
from fa_torch.config.study import read_study

STORED = Path(__file__).with_name("format_1")
STUDIES = yaml.safe_load((STORED / "studies.yaml").read_text())


@pytest.mark.parametrize("name", STUDIES)
def test_a_state_of_format_1_ends_as_an_unbroken_run(name):
    resumed, unbroken = (make_task(read_study({"task": "td", **STUDIES[name]})).build([0, 1]) for _ in range(2))
    resumed.restore(load_file(STORED / f"{name}.state"))
    assert 0.4 < resumed.progress < 0.9
    for stack in (resumed, unbroken):
        while stack.progress < 1:
            stack.advance()
    assert resumed.outcome()["diverged"].tolist() == [name == "diverged", False]
    for key, values in unbroken.outcome().items():
        assert_allclose(resumed.outcome()[key], values, rtol=1e-9, err_msg=key)


def test_a_log_keeps_the_fingerprint_that_stored_runs_hold():
    log = pd.DataFrame({"s": [1, 3], "next_s": [3, 2], "reward": [1, 2], "terminal": [0, 1]})
    assert make_task(read_study({"task": "td", "env": "table"}), log).fingerprint == "fef9873a5c72b6511bf97b0512eb7848"
