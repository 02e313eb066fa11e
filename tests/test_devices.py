"""`device: auto`, on a machine said to have 16 cores and an H100."""

import pytest
import torch
from torch import nn

from fa_torch.api import make_task
from fa_torch.config.fit import FitConfig
from fa_torch.config.study import read_study
from fa_torch.devices import choose_device, exact_fit_work, free_bytes
from fa_torch.models.description import Network
from fa_torch.study.cluster.ranks import join
from fa_torch.training.size import TrainingSize, row_flops


@pytest.fixture(autouse=True)
def node(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


def size(n_members, n_rows=10_000, epochs=100, batch_size=32):
    return TrainingSize(FitConfig(method="adam", epochs=epochs, batch_size=batch_size), n_rows, n_members, "float32")


def test_one_small_network_stays_on_the_cpu_however_long_it_trains():
    assert choose_device("auto", size(1, epochs=10**5).of_network(Network((30, 64, 64, 1)))).type == "cpu"


def test_wide_networks_on_large_batches_take_the_gpu():
    assert choose_device("auto", size(64, batch_size=1024).of_network(Network((100, 512, 512, 1)))).type == "cuda"


def test_a_convolutional_module_earns_a_gpu_and_a_dense_one_on_the_same_images_does_not():
    images = torch.zeros(2, 3, 32, 32)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    convolutional, dense = nn.Sequential(*layers), nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    assert row_flops(convolutional, images) == 2 * 32 * 32 * 9 * (3 * 32 + 32 * 32)
    assert choose_device("auto", size(1).of_module(convolutional, images)).type == "cuda"
    assert choose_device("auto", size(1).of_module(dense, images)).type == "cpu"


def test_a_module_that_makes_tensors_on_the_cpu_is_not_moved():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(3)

    assert size(1).of_module(Shifted(5, 3), torch.zeros(2, 5)) is None


def test_only_a_card_with_fast_float64_takes_an_exact_fit(monkeypatch):
    work = exact_fit_work(10**6, 4000)
    assert choose_device("auto", work).type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert choose_device("auto", work).type == "cpu"


@pytest.mark.parametrize("seeds", [1, 106, 400, 4000])
def test_agents_with_small_networks_stay_on_the_cpu(seeds):
    bandit = make_task(read_study({"task": "bandit", "agent": {"name": "neural"}, "seeds": seeds}, ()))
    td = {"task": "td", "env": {"name": "cart_pole"}, "model": {"name": "mlp"}, "steps": 10**6, "seeds": seeds}
    assert bandit._device(0).type == "cpu"
    assert not make_task(read_study(td, ()))._wants_gpu


def test_agents_with_large_networks_take_the_gpu():
    agent = {"name": "neural", "hidden": [2048, 2048], "replay": {"batch_size": 1024}}
    assert make_task(read_study({"task": "bandit", "agent": agent, "seeds": 16}, ()))._device(0).type == "cuda"


@pytest.mark.parametrize(("epochs", "device"), [(1, "cpu"), (3000, "cuda")])
def test_a_study_of_a_convolutional_module_takes_the_gpu_once_it_is_long(configs, epochs, device):
    task = make_task(read_study(configs / "custom" / "digits.yaml", [f"fit.epochs={epochs}", "seeds=64"]))
    assert task._methods[False].device.type == device


@pytest.mark.parametrize(("n_ranks", "backend"), [(1, "cpu:gloo,cuda:nccl"), (3, "gloo")])
def test_ranks_that_share_a_card_do_without_nccl_and_share_its_memory(monkeypatch, n_ranks, backend):
    class Joined(Exception): ...

    def init_process_group(backend, timeout):
        raise Joined(backend)

    for name, value in {"WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": n_ranks, "LOCAL_RANK": n_ranks - 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (600, 1000))
    with pytest.raises(Joined, match=f"^{backend}$"):
        join("cuda")
    assert choose_device("cuda") == torch.device("cuda", 0) and free_bytes(choose_device("cuda")) == 600 / n_ranks
