"""What one step may cost on a GPU. Each count is the difference between a short and a longer run, for each step."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fa_torch import Trainer
from fa_torch.training import batches

pytestmark = pytest.mark.cuda


@pytest.fixture
def per_step(counted, monkeypatch):
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e6)

    def measure(run, short=16, long=48):
        """run(n) takes n steps."""
        with counted() as first:
            run(short)
        with counted() as second:
            run(long)
        found = {name: (second[name] - first[name]) / (long - short) for name in second}
        print({name: round(value, 2) for name, value in found.items() if value})
        return found

    return measure


def waits(counts):
    """A copy to the GPU waits for it too."""
    return counts["syncs"] + counts["uploads"]


def line(n_rows):
    x = torch.randn(n_rows, 30, generator=torch.Generator().manual_seed(0))
    return x, x[:, :1]


def network(*middle):
    return nn.Sequential(nn.Linear(30, 64), *middle, nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def supervised(train, **config):
    def run(steps):  # Two folds and the refit, which has twice their rows, take four steps for each of these.
        data = {"name": "polynomial", "inputs": 3, "size": 4 * steps}
        fit = {"batch_size": 8, "epochs": 1} | config.get("fit", {})
        validation = {"folds": 2, "test_fraction": 0}
        train(**config | {"data": data, "fit": fit, "validation": validation, "device": "cuda"})

    return run


@pytest.mark.parametrize(
    "model", [{"name": "mlp", "hidden": [4]}, {"name": "custom", "factory": "torch.nn:Linear"}], ids=["mlp", "custom"]
)
def test_a_study_takes_its_steps_without_waiting(per_step, train, model):
    assert waits(per_step(supervised(train, model=model), 64, 192)) == 0


def test_an_exact_fit_waits_no_more_for_more_rows(per_step, train):
    assert waits(per_step(lambda n: train(data={"name": "polynomial", "size": 50 * n}, device="cuda"))) == 0


def test_a_networks_step_is_one_graph_of_few_kernels(per_step):
    counts = per_step(lambda n: Trainer(network(), device="cuda", epochs=1).fit(*line(32 * n)))
    assert (waits(counts), counts["captures"], counts["replays"]) == (0, 0, 1)
    assert counts["launches"] <= 6 and counts["replayed launches"] <= 45


@pytest.mark.parametrize("layer", [nn.Tanh, nn.Dropout, lambda: nn.BatchNorm1d(64)], ids=["plain", "dropout", "norm"])
def test_a_stacked_modules_step_is_two_graphs(per_step, layer):
    keys = {"device": "cuda", "epochs": 1, "engine": "stacked"}
    counts = per_step(lambda n: Trainer(network(layer()), **keys).fit(*line(32 * n)))
    assert (waits(counts), counts["captures"], counts["replays"]) == (0, 0, 2) and counts["launches"] <= 16


@pytest.mark.parametrize("given", ["tensors", "tensors on the GPU", "loader"])
def test_the_module_engine_only_sends_each_batch(per_step, gpu, given):
    def run(steps):
        x, y = (values.to(gpu if given.endswith("GPU") else "cpu") for values in line(32 * steps))
        data = [DataLoader(TensorDataset(x, y), 32)] if given == "loader" else [x, y]
        valid = DataLoader(TensorDataset(x, y), 32 * 4)
        Trainer(network(nn.Dropout()), device="cuda", epochs=1, clip_norm=1.0).fit(*data, valid=valid)

    counts = per_step(run)
    assert counts["syncs"] == 0 and counts["uploads"] <= (0 if given.endswith("GPU") else 2.5)


def test_partial_fit_captures_one_graph(counted):
    trainer = Trainer(network(), device="cuda")
    with counted() as counts:
        for n_rows in (32, 64, 40, 32, 100):
            trainer.partial_fit(*line(n_rows))
    assert counts["captures"] == 1


def test_a_neural_bandit_waits_a_few_times_in_a_round(per_step, train):
    agent = {"name": "neural", "hidden": [4], "replay": {"every": 1}}
    counts = per_step(lambda n: train("bandit", agent=agent, rounds=64 + n, seeds=3, device="cuda"))
    assert counts["syncs"] <= 1 and counts["uploads"] <= 6 and not counts["captures"]


def test_a_neural_td_agent_waits_a_few_times_in_a_step(per_step, train):
    config = {"env": {"name": "cart_pole"}, "model": {"name": "mlp", "hidden": [4]}, "seeds": 3, "device": "cuda"}
    agent = {"name": "q", "replay": {"every": 1, "start": 32}}
    counts = per_step(lambda n: train("td", agent=agent, steps=64 + n, **config))
    assert counts["syncs"] <= 3 and counts["uploads"] <= 10 and not counts["captures"]
