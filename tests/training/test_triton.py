"""What is particular to the `triton` engine. test_engines.py holds it against `module` in the training loop."""

import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fa_torch
from fa_torch.config.fit import FitConfig
from fa_torch.models.description import Network
from fa_torch.training import losses
from fa_torch.training.engines import select
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.select import make_engine, select_engine
from fa_torch.training.engines.triton import check, plan
from fa_torch.training.engines.triton.engine import TritonEngine
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import OptimizerSpec

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error:The triton engine is not used")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
SQUARED, CLASSES = RowLoss(losses.squared), RowLoss(losses.cross_entropy)
LECTURE = {"data": {"name": "lecture"}, "model": {"name": "mlp", "hidden": [4]}, "fit": {"epochs": 2}}
PENALISED = {"l1": 1e-3, "l2": 1e-2, "weight_decay": 0.1, "clip_norm": 0.5}
# Between them they have every loss and optimiser, and widths below, at, between and beyond whole tiles.
CASES = {
    "benchmark": (Network((30, 64, 64, 1)), SQUARED, {}),
    "linear": (Network((1, 1)), CLASSES, {"method": "sgd"}),
    "many classes": (Network((70, 17, 35)), CLASSES, PENALISED),
    "deep": (Network((5, 77, 1, 16, 33, 3), bias=False), RowLoss(losses.huber), {"method": "sgd", "momentum": 0.9}),
    "actions": (Network((4, 130, 18)), RowLoss(losses.logistic, chosen_output=True), {"beta1": 0.0, **PENALISED}),
}
TOO_SLOW_TO_INTERPRET = {"images": (Network((784, 256, 100, 10)), CLASSES, {})}


def workload(case, precision="float32", device="cpu", n_members=2):
    network, loss, options = (CASES | TOO_SLOW_TO_INTERPRET)[case]
    weights = torch.tensor(np.array([network.initial(seed, 1) for seed in range(n_members)]))
    fits = [FitConfig(**options, **({} if options.get("method") == "sgd" else {"eps": 1e-4}))] * n_members
    return Workload(loss, OptimizerSpec.of(fits), torch.device(device), precision, network, weights)


def steps(work, batch_sizes):
    """Arguments for `train`. batch_sizes: (M, S)."""
    rng, sizes, batch_sizes = np.random.default_rng(0), work.network.sizes, np.array(batch_sizes)
    x, y = rng.normal(size=(3, 50, sizes[0])), 3 * rng.normal(size=(3, 50, sizes[-1]))
    if work.loss == CLASSES or work.loss.chosen_output:
        y = np.stack([rng.integers(count, size=(3, 50)) for count in (2, sizes[-1])], axis=2)
        y = y if work.loss.chosen_output else y[..., [int(sizes[-1] > 1)]]
    rows = rng.integers(50, size=(*batch_sizes.shape, batch_sizes.max()))
    rows[np.arange(rows.shape[2]) >= batch_sizes[..., None]] = -1
    tables = Tables(
        *(torch.tensor(values).to(work.device, work.dtype) for values in (x, y)),
        torch.tensor(rng.integers(3, size=len(work)), device=work.device),
    )
    lr = torch.tensor(rng.uniform(0.001, 0.02, batch_sizes.shape), device=work.device)
    return tables, torch.tensor(rows, dtype=torch.int32, device=work.device), lr


@on_each_device
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_steps_on_long_short_and_empty_batches_equal_torch_optims(triton_kernel, case, precision, device):
    work, found = workload(case, precision, device), []
    for name in ("triton", "module"):
        engine = make_engine(work, name)
        tables, rows, lr = steps(work, [[70, 0, 32], [1, 33, 0]])
        engine.train(tables, rows, lr)
        state = {name: engine.state_dict()[name] for name in ("weights", "steps", "loss_sum")}
        found.append(state | {"loss": engine.evaluate(tables, rows[:, 2])})
    tolerance = {"float32": 1e-4, "float64": 1e-11}[precision]
    assert_close(*found, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_a_step_of_the_benchmark_network_moves_the_documented_bytes_and_a_slice_is_one_launch(triton_kernel):
    work = workload("benchmark", n_members=1)
    TritonEngine(work).train(*steps(work, [[32] * 3]))
    print(f"{triton_kernel.bytes_moved / 3:,.0f} bytes a step")
    assert triton_kernel.launches == 1 and triton_kernel.bytes_moved / 3 == pytest.approx(0.41e6, rel=0.05)


def test_the_watch_on_addresses_notices_missing_barriers(triton_kernel, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.interpreter_builder.create_barrier", lambda: None)
    work = workload("linear")
    with pytest.raises(AssertionError, match="a barrier is missing"):
        TritonEngine(work).train(*steps(work, [[2], [2]]))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "tf32", "float64"])
@pytest.mark.parametrize("case", ["benchmark", "many classes"])
def test_thousands_of_equal_members_end_equal_to_the_last_bit(triton_kernel, case, precision):
    """A race would make some of them differ."""
    work = workload(case, precision, "cuda", n_members=1)
    tables, rows, lr = steps(work, [[32, 70, 5] * 30])
    engine = make_engine(work.subset([0] * 2048), "triton")
    engine.train(tables._replace(source=tables.source.repeat(2048)), rows.repeat(2048, 1, 1), lr.repeat(2048, 1))
    assert engine.name == "triton" and (engine.weights == engine.weights[0]).all()


@on_each_device
@pytest.mark.parametrize(
    ("task", "config", "metric"),
    [
        ("regression", LECTURE, "valid_mse"),
        ("bandit", {"agent": {"name": "neural", "hidden": [4]}, "rounds": 20, "seeds": 2}, "regret"),
        ("td", {"model": {"name": "mlp", "hidden": [4]}, "steps": 70, "seeds": 2}, "value_rmse"),
    ],
)
def test_every_task_runs_on_it_and_records_that(triton_kernel, train, task, config, metric, device):
    named, plain = (train(task, engine=name, device=device, **config).summary for name in ("triton", "module"))
    assert named["engine"] == "triton" and triton_kernel.launches > 2
    assert named["best"]["metrics"][metric] == pytest.approx(plain["best"]["metrics"][metric], rel=1e-3)


@on_each_device
def test_the_trainer_runs_on_it(triton_kernel, device):
    x, found = np.random.default_rng(0).normal(size=(40, 3)), []
    for name in ("triton", "module"):
        torch.manual_seed(0)
        trainer = fa_torch.Trainer(fa_torch.MLP(3, [5], 1), epochs=2, engine=name, device=device)
        found.append(trainer.fit(x, x.sum(axis=1)).partial_fit(x[:3], x[:3, 0]).predict(x))
    assert triton_kernel.launches >= 3
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(check, "_failures", {})


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_kernel_that_differs_from_autograd_is_not_used(triton_kernel, unchecked, monkeypatch, precision):
    monkeypatch.setitem(plan.LOSSES, losses.huber, "squared")
    work = replace(workload("benchmark", precision), loss=RowLoss(losses.huber))
    with pytest.warns(UserWarning, match="differs from autograd in .* The numba engine runs instead"):
        assert make_engine(work, "triton").name == "numba"


@pytest.mark.parametrize(("error", "cause"), [(ImportError, "imported"), (RuntimeError, "compiled")])
def test_without_a_working_triton_the_next_engine_runs_and_is_recorded(train, unchecked, monkeypatch, error, cause):
    def fail(*_, **__):
        raise error("no such thing")

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(TritonEngine, "_launch", fail)
    with pytest.warns(UserWarning, match=f"cannot be {cause}.*no such thing.*The numba engine runs instead"):
        run = train(**LECTURE, engine="triton", device="cpu")
    assert run.summary["engine"] == "numba"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"device": torch.device("cpu")}, "it needs device: cuda"),
        ({"precision": "bfloat16"}, "it computes in float32"),
        ({"network": Network((1100, 1000, 1))}, "the network has over"),
        ({"loss": RowLoss(torch.dist)}, "it does not know this loss"),
    ],
)
def test_work_that_it_cannot_do_is_refused_with_the_reason(monkeypatch, change, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=f"triton cannot train this, because {cause}"):
        select_engine(replace(workload("benchmark", device="cuda"), **change), "triton")


@pytest.mark.parametrize(("passed", "on_gpu"), [(False, "stacked"), (True, "triton")])
def test_auto_takes_it_only_on_a_gpu_and_only_once_it_has_passed_there(monkeypatch, passed, on_gpu):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(select, "TRITON_PASSED_GPU_CHECK", passed)
    monkeypatch.setattr(select, "triton_failure", lambda work: None)
    assert [select_engine(workload("benchmark", device=name)).name for name in ("cpu", "cuda")] == ["numba", on_gpu]


def test_choosing_an_engine_does_not_import_triton():
    code = "import sys, fa_torch.training.engines.select; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(
    importlib.util.find_spec("triton") is None or "TRITON_INTERPRET" in os.environ,
    reason="needs Triton's compiler: run scripts/test-triton",
)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("precision", ["float32", "tf32", "float64"])
@pytest.mark.parametrize("case", CASES | TOO_SLOW_TO_INTERPRET)
def test_it_compiles_once_for_all_batches_and_spills_no_register(monkeypatch, tmp_path, case, precision, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from fa_torch.training.engines.triton import kernel

    # The engine's own launch is compiled, for a card that need not be there, and is not run.
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, compiled = kernel.run.run, []
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(kernel.run, "run", lambda *a, **options: compiled.append(run(*a, **options | {"warmup": True})))
    engine = TritonEngine(work := workload(case, precision))
    for batch_sizes in ([[32] * 16] * 2, [[1], [1]]):
        tables, rows, lr = steps(work, batch_sizes)
        engine.train(tables, rows, lr)
        engine.evaluate(tables._replace(x=tables.x[1:], y=tables.y[1:]), rows[:, 0])
    assert len(compiled) == 4 and len({id(each) for each in compiled}) == 1

    (cubin := tmp_path / "kernel.cubin").write_bytes(compiled[0].asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    print(f"Triton {triton.__version__}, {case}, {precision}, sm_{capability}:", *re.findall(r"REG:\d+", usage))
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) == {"0"}
    ptx = compiled[0].asm["ptx"]
    assert ("tf32" in re.sub(r"\S*fa_torch\S*", "", ptx)) == (precision == "tf32")
    assert "ld.global.nc" not in ptx  # Such a load may miss a store of the same launch.
