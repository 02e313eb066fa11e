import json
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import fa_torch
from fa_torch.study import trust

FILES = {
    "study.yaml": "task: regression\ndata: {name: lecture}\nmodel: {factory: 'net:make'}\nfit: {epochs: 2}\n",
    "net.py": "from torch import nn\nfrom net_parts.units import UNIT\n"
    "def make(n_in, n_out): return nn.Sequential(nn.Linear(n_in, 5), UNIT(), nn.Linear(5, n_out))\n",
    "net_parts/units.py": "from torch.nn import ReLU as UNIT\n",
    "private.py": "",
}
ROWS = pd.DataFrame({"x": [-1.0, 0.5, 2.0]})


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Predicts as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = list(sys.path)

    def forget():
        monkeypatch.setattr(sys, "path", list(path))
        trust._remembered.clear()
        for name in ("net", "net_parts", "net_parts.units"):
            sys.modules.pop(name, None)

    def call(run, **keywords):
        forget()
        return fa_torch.load(run, **keywords).predict(ROWS).tolist()

    forget()
    return call


@pytest.fixture
def trained(predict):
    Path("project/net_parts").mkdir(parents=True)
    for name, content in FILES.items():
        Path("project", name).write_text(content)
    fa_torch.train("project/study.yaml", "project/runs/one", overrides=["report=false"])
    return predict("project/runs/one")


def test_the_run_holds_a_relative_path_and_only_the_sources_that_it_needs(trained):
    model = Path("project/runs/one/model")
    assert json.loads((model / "model.json").read_text())["model"]["factory"] == "../../net:make"
    with ZipFile(model / "code.zip") as archive:
        assert set(archive.namelist()) == {"net.py", "net_parts/", "net_parts/units.py"}


def test_a_run_loads_after_its_project_moves_and_then_with_no_project(trained, predict):
    Path("project").rename("moved")
    assert predict("moved/runs/one") == trained
    Path("moved/runs/one").rename("alone")
    shutil.rmtree("moved")
    assert predict("alone") == trained


def test_a_copy_on_another_machine_is_trusted_once(trained, predict, tmp_path, monkeypatch):
    Path("project/runs/one").rename("copy")
    shutil.rmtree("project")
    monkeypatch.setattr(trust, "user_state_path", lambda _: tmp_path / "laptop")
    with pytest.raises(ValueError, match="--trust"):
        predict("copy")
    assert predict("copy", trust=True) == predict("copy") == trained


def test_code_planted_in_or_beside_a_copy_does_not_run(trained, predict):
    shutil.copytree("project", "back")
    Path("back/net_parts/units.py").write_text("raise SystemExit")
    assert predict("back/runs/one") == trained
    with ZipFile("back/runs/one/model/code.zip", "a") as archive:
        archive.writestr("net_parts/__init__.py", "raise SystemExit")
    with pytest.raises(ValueError, match="--trust"):
        predict("back/runs/one")


@pytest.mark.parametrize("unit", ["Tanh", "LeakyReLU"])
def test_an_edit_is_refused_only_if_it_changes_the_outputs(trained, predict, unit):
    Path("project/net.py").write_text(FILES["net.py"] + "# A remark.\n")
    assert predict("project/runs/one") == trained
    Path("project/net_parts/units.py").write_text(f"from torch.nn import {unit} as UNIT\n")
    with pytest.raises(ValueError, match="net:make now computes something else"):
        predict("project/runs/one")


@pytest.mark.parametrize("noise", ["torch.rand(len(x), 1)", "torch.tensor(random.random())"])
def test_a_module_that_always_draws_at_random_still_loads(predict, noise):
    Path("net.py").write_text(
        "import random, torch\nclass make(torch.nn.Linear):\n"
        f"    def forward(self, x): return super().forward(x) + {noise}\n"
    )
    Path("study.yaml").write_text(FILES["study.yaml"])
    fa_torch.train("study.yaml", "run", overrides=["report=false"])
    assert np.isfinite(predict("run")).all()
