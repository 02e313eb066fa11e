"""Ranks on as many cards as there are. Each test also runs on the CPU, so that its own code is known to work."""

import os
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from fa_torch.config import text
from fa_torch.config.fit import FitConfig
from fa_torch.devices import choose_device
from fa_torch.study.folder import Run
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.losses import RowLoss, squared
from fa_torch.training.optimizers import OptimizerSpec

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_group_of_one_rank_trains_as_no_group_does(device, rows, tmp_path, monkeypatch):
    """With one card this is all that NCCL can be asked."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend, device, weights = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", choose_device(device), []
    work = Workload(RowLoss(squared), OptimizerSpec.of([FitConfig(method="sgd")]), device, "float64")
    tables = Tables(*(values[None].to(device) for values in rows), torch.zeros(1, dtype=torch.int64, device=device))
    batches = torch.arange(96, dtype=torch.int32, device=device).view(1, 3, 32)
    distributed.init_process_group(backend, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for data_parallel in (False, True):
            torch.manual_seed(0)
            module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
            engine = ModuleEngine(replace(work, modules=[module], data_parallel=data_parallel))
            engine.train(tables, batches, torch.full((1, 3), 0.1, dtype=torch.float64, device=device))
            weights.append(engine.get_weights())
    finally:
        distributed.destroy_process_group()
    assert_close(*weights)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parallel", ["data", "members"])
def test_two_ranks_give_the_result_of_one(train, tmp_path, device, parallel):
    """They use NCCL on two cards, and gloo on one."""
    config = {"task": "regression", "data": {"name": "lecture"}, "model": {"name": "mlp", "hidden": [4]}}
    config |= {"fit": {"epochs": 2}, "precision": "float64", "report": False}
    (tmp_path / "c.yaml").write_text(text.dump(config | {"device": device, "parallel": parallel}))
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", "-m", "fa_torch", "train", tmp_path / "c.yaml"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--out", tmp_path / "ranks"], env=environment, check=True)
    assert Run(tmp_path / "ranks").summary["device"] == device
    pd.testing.assert_frame_equal(Run(tmp_path / "ranks").results, train(**config, device="cpu").results, rtol=1e-6)
