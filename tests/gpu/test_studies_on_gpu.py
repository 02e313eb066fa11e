"""Studies on a GPU: precisions, users' modules, memory, and resuming on another device."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fa_torch
from fa_torch.supervised.methods.gradient import GradientMethod
from fa_torch.training import batches
from fa_torch.training.engines.cuda_graph import StepGraphs
from fa_torch.training.loop import TrainingLoop

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:Steps run eagerly")]
NETWORKS = {
    "task": "classification",
    "data": {"name": "wdbc"},
    "model": {"name": "mlp", "hidden": [16, 16]},
    "fit": {"epochs": 3, "batch_size": 64, "lr": 0.01},
    "validation": {"folds": 3, "test_fraction": 0.2},
    "sweep": {"fit.l2": [1e-4, 1e-2]},
}
MODULES = """
from torch import nn

def normalised(n_in, n_out, dropout=0.0):
    layers = nn.Linear(n_in, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, n_out)
    return nn.Sequential(*layers)

def convolutional(n_in, n_out):
    return nn.Sequential(nn.Unflatten(1, (1, n_in)), nn.Conv1d(1, 2, 3), nn.Flatten(), nn.Linear(2 * n_in - 4, n_out))

class Recurrent(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.cell, self.out = nn.RNNCell(n_in, 4), nn.Linear(4, n_out)

    def forward(self, x):
        state = self.cell(x)
        return self.out(self.cell(x, state) if state.abs().max() > 0 else state)
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A config for a factory of MODULES."""
    (tmp_path / "gpu_modules.py").write_text(MODULES)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, **kwargs: (
        NETWORKS | {"model": {"name": "custom", "factory": f"gpu_modules:{name}", "kwargs": kwargs}}
    )


def assert_same(first, second, rtol=1e-6):
    pd.testing.assert_frame_equal(first.results, second.results, rtol=rtol)


@pytest.mark.parametrize("engine", ["stacked", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("tf32", 0.05), ("bfloat16", 0.2)])
def test_each_precision_is_close_to_float64_on_the_cpu(train, engine, precision, tolerance):
    if (engine, precision) == ("triton", "bfloat16"):
        pytest.skip("triton has no bfloat16")
    exact = train(**NETWORKS, device="cpu", precision="float64")
    run = train(**NETWORKS, device="cuda", precision=precision, engine=engine)
    assert (run.summary["device"], run.summary["engine"]) == ("cuda", engine)
    np.testing.assert_allclose(run.results.valid_log_loss, exact.results.valid_log_loss, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "fit", "engine"),
    [
        ("normalised", {"patience": 1, "epochs": 5}, "stacked"),
        ("convolutional", {"clip_norm": 1.0}, "stacked"),
        ("Recurrent", {}, "module"),
        ("normalised", {"optimizer": {"factory": "torch.optim:RMSprop"}}, "module"),
        ("normalised", {"loss": {"factory": "torch.nn:BCEWithLogitsLoss"}}, "stacked"),
    ],
)
def test_users_modules_agree_with_the_cpu(train, modules, name, fit, engine):
    config = modules(name) | {"fit": NETWORKS["fit"] | fit, "precision": "float64"}
    cpu, gpu = (train(**config, device=device) for device in ("cpu", "cuda"))
    assert (gpu.summary["device"], gpu.summary["engine"]) == ("cuda", engine)
    assert_same(cpu, gpu)


def test_a_members_dropout_follows_from_its_seed_with_or_without_graphs(train, modules, monkeypatch):
    config = modules("normalised", dropout=0.3) | {"precision": "float64", "device": "cuda", "seeds": 2}
    together = train(**config)
    make_graphs = StepGraphs.__init__
    monkeypatch.setattr(
        StepGraphs, "__init__", lambda graphs, changed: make_graphs(graphs, changed) or graphs.disable()
    )
    alone = train(**config | {"sweep": {"fit.l2": [1e-2]}})
    assert together.results.set_index("fit.l2").valid_log_loss[1e-2] == pytest.approx(alone.results.valid_log_loss[0])


@pytest.mark.filterwarnings("ignore:Steps run eagerly")
def test_a_module_that_waits_for_the_host_runs_eagerly_with_the_same_result(rows):
    class Sending(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor([2.0]).to(x.device)

    def fitted(device):
        torch.manual_seed(0)
        return fa_torch.Trainer(Sending(5, 1).double(), device=device, engine="stacked", epochs=2).fit(*rows).model

    with pytest.warns(UserWarning, match="Steps run eagerly"):
        on_gpu = fitted("cuda")
    torch.testing.assert_close(on_gpu.state_dict(), fitted("cpu").state_dict())
    torch.rand(3, device=fa_torch.devices.choose_device("cuda"))  # A capture that had begun would have spoilt this.


@pytest.mark.parametrize("kind", ["networks", "modules"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_a_study_resumes_on_the_other_device(train, modules, tmp_path, monkeypatch, kind, devices):
    config = (NETWORKS if kind == "networks" else modules("normalised")) | {"precision": "float64", "report": False}
    whole, advance, starts = train(**config, device="cpu"), TrainingLoop.advance, []

    def stop_midway(loop):
        if loop.epoch == 1:
            raise KeyboardInterrupt
        advance(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "SLICE_SECONDS", 1e-12)
        patch.setattr(TrainingLoop, "advance", stop_midway)
        fa_torch.train(config | {"device": devices[0], "checkpoint_seconds": 0}, tmp_path / "resumed")
    monkeypatch.setattr(TrainingLoop, "advance", lambda loop: starts.append(loop.epoch) or advance(loop))
    assert_same(whole, fa_torch.train(config | {"device": devices[1]}, tmp_path / "resumed"))
    assert starts[0] == 1


def test_a_stack_that_runs_out_of_memory_is_split(train, gpu, monkeypatch):
    config, build, sizes = NETWORKS | {"precision": "float64"}, GradientMethod.build, []
    whole = train(**config, device="cpu")

    def build_few(method, specs, *others):
        sizes.append(len(specs))
        if len(specs) > 3:
            torch.empty(2**50, dtype=torch.uint8, device=gpu)
        return build(method, specs, *others)

    monkeypatch.setattr(GradientMethod, "build", build_few)
    assert_same(whole, train(**config, device="cuda"))
    assert sizes[:3] == [6, 3, 3]


def test_off_policy_evaluation_agrees_with_the_cpu(train):
    config = {"data": {"name": "ads", "size": 300}, "policy": {"name": "uniform"}}
    assert_same(*(train("offpolicy", **config, device=device) for device in ("cpu", "cuda")))


@pytest.mark.parametrize("fit", [{}, {"l1": "auto"}, {"l2": "auto"}, {"method": "sgd", "epochs": 2}], ids=str)
def test_a_run_from_the_gpu_has_a_report_and_predicts_on_the_cpu(train, houses, fit):
    config = {"data": {"target": "price"}, "fit": fit, "precision": "float64"}
    cpu, gpu = train(frame=houses, device="cpu", **config), train(frame=houses, device="cuda", report=True, **config)
    expected, found = (fa_torch.load(run.path).predict(houses) for run in (cpu, gpu))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
