"""The conformance suite: every engine gives what the `module` engine gives."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fa_torch.config.fit import FitConfig
from fa_torch.devices import choose_device
from fa_torch.models.description import Network
from fa_torch.training import batches, losses
from fa_torch.training.batches import RowCounts, TableBatches
from fa_torch.training.callbacks import LossCurves, callbacks_for
from fa_torch.training.engines import cuda_graph
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.select import make_engine, select_engine
from fa_torch.training.inputs import Batch
from fa_torch.training.loop import TrainingLoop
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import OptimizerSpec

NETWORK = Network((3, 7, 2))
CPU = torch.device("cpu")
OPTIONS = [
    {"method": "sgd", "momentum": 0.9, "schedule": "cosine", "l1": 1e-3},
    {"patience": 3, "clip_norm": 0.7, "schedule": "inverse"},
    {"restarts": 3, "restart_epochs": 2, "l2": 0.01},
    {"average": 0.5, "grad_tol": 0.6},
]
ENGINES = ["numba", "stacked", "stacked modules", "module", "module modules"]  # With "modules", it is given those.
TRITON = pytest.param("triton", marks=pytest.mark.triton)
SLOW_TRITON = pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])  # The interpreter is slow.
CUDA_TRITON = pytest.param("triton cuda", marks=[pytest.mark.triton, pytest.mark.cuda])


@pytest.fixture(autouse=True)
def _guard_tritons_buffers(request):
    if request.node.get_closest_marker("triton"):
        request.getfixturevalue("triton_kernel")


def build(engine, loss, fits, starts, device=CPU):
    weights = torch.tensor(np.array([NETWORK.initial(*start) for start in starts]))
    device = choose_device("cuda") if engine.endswith("cuda") else device
    work = Workload(loss, OptimizerSpec.of(fits), device, "float64", seeds=[seed for seed, _ in starts])
    n_targets = 1 if loss.function is losses.cross_entropy else 2
    if engine.endswith("modules"):
        modules = [NETWORK.module(own.clone()) for own in weights]
        work = replace(
            work, modules=modules, example=Batch(torch.ones(2, 3).double(), torch.ones(2, n_targets).double(), 2)
        )
    else:
        work = replace(work, network=NETWORK, initial_weights=weights)
    built = make_engine(work, engine.split()[0])
    assert built.name == engine.split()[0]
    return built


def stack(members, engine, options, device=CPU):
    """Member 0 has one batch fewer than member 1, and member 2 diverges."""
    rng = np.random.default_rng(0)
    x, y, counts = rng.normal(size=(2, 40, 3)), rng.normal(size=(2, 40, 2)), np.array([[24, 8, 8], [27, 7, 6]])
    every = [(0.02, 5, 0), (0.05, 6, 1), (1e200, 7, 1)]
    own = [(*every[m], start) for m in members for start in range(options.get("restarts", 1))]
    lr, seeds, source, starts = map(list, zip(*own, strict=True))
    fits = [FitConfig(lr=size, batch_size=8, epochs=12, **options) for size in lr]
    built = build(engine, RowLoss(losses.squared), fits, list(zip(seeds, starts, strict=True)), device)
    tables = Tables(*(torch.tensor(values, device=built.device) for values in (x, y, source)))
    loop = TrainingLoop(built, TableBatches(tables, RowCounts(*counts[source].T), fits, seeds), 12)
    loop.callbacks = [LossCurves(len(fits), 12), *callbacks_for(fits, loop)]
    return loop


def finish(loop):
    loop.run()
    return {name: values.cpu() for name, values in loop.state_dict().items()}


@pytest.mark.parametrize("engine", [*ENGINES, SLOW_TRITON, CUDA_TRITON])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_member_in_a_stack_equals_it_alone_even_beside_one_that_diverges(engine, options):
    together = finish(stack([0, 1, 2], engine, options))
    assert together["diverged"].tolist() == [False, False, True]
    for member in (0, 1):
        alone = finish(stack([member], "module", options))
        assert_close(together["weights"][member], alone["weights"][0], rtol=1e-9, atol=1e-11)
        assert together["epochs_trained"][member] == alone["epochs_trained"][0]
        assert together["valid_loss"][member].numpy() == pytest.approx(alone["valid_loss"][0].numpy())


@pytest.mark.parametrize("engine", [*ENGINES, SLOW_TRITON, CUDA_TRITON])
@pytest.mark.parametrize("options", OPTIONS)
def test_stopping_after_any_step_and_resuming_changes_nothing(engine, options, monkeypatch):
    whole = finish(stack([0, 1, 2], engine, options))
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e-12)
    loop = stack([0, 1, 2], engine, options)
    while loop.advance() or not loop.finished:
        state, loop = loop.state_dict(), stack([0, 1, 2], engine, options)
        loop.load_state_dict(state)
    assert torch.equal(loop.state_dict()["weights"][:2].cpu(), whole["weights"][:2])
    np.testing.assert_array_equal(loop.state_dict()["train_loss"][:2], whole["train_loss"][:2])


@pytest.mark.parametrize("last", ["module", TRITON, CUDA_TRITON])
@pytest.mark.parametrize("options", OPTIONS[:2])
def test_any_engine_resumes_what_another_began(last, options, monkeypatch):
    whole = finish(stack([0, 1], "module", options))
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e-12)
    state = stack([0, 1], "module", options).state_dict()
    for engine in [*ENGINES, last, *ENGINES]:
        loop = stack([0, 1], engine, options)
        loop.load_state_dict(state)
        loop.advance()
        state = loop.state_dict()
    assert_close(finish(loop)["weights"], whole["weights"], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("engine", [*ENGINES[:3], TRITON, CUDA_TRITON])
@pytest.mark.parametrize(
    "loss",
    [
        *(RowLoss(f, chosen) for f in (losses.squared, losses.logistic, losses.huber) for chosen in (False, True)),
        RowLoss(losses.cross_entropy),
    ],
)
def test_each_operation_of_an_engine_agrees_on_each_loss(engine, loss):
    rng = np.random.default_rng(1)
    x, y = 4 * rng.normal(size=(2, 9, 3)), np.stack([rng.random((2, 9)), rng.integers(2, size=(2, 9))], axis=-1)
    tables = Tables(
        torch.tensor(x), torch.tensor(y[..., 1:] if loss.function is losses.cross_entropy else y), torch.arange(2)
    )
    rows = torch.tensor([[[3, 1, 8, 0], [2, 5, -1, -1]], [[-1] * 4, [7, 6, 4, -1]]], dtype=torch.int32)
    found = []
    for name in (engine, "module"):
        built = build(name, loss, [FitConfig(weight_decay=0.1)] * 2, [(0, 0), (1, 0)])
        tables, rows = Tables(*(values.to(built.device) for values in tables[:3])), rows.to(built.device)
        built.train(tables, rows, torch.tensor([[0.1, 0.2], [0.3, 0.01]], dtype=torch.float64, device=built.device))
        scores = built.evaluate(tables, rows[:, 0]), built.gradient(tables, rows[:, 1]), built.take_training_loss()
        found.append((built.get_weights(), built.steps, built.predict(tables, rows[:, 1, :2]), *scores))
    assert_close(*found, equal_nan=True, check_device=False)


def test_the_fastest_engine_that_can_do_the_work_is_chosen_and_a_named_one_says_why_it_cannot():
    fits, starts = [FitConfig()] * 2, [(0, 0), (1, 0)]
    networks, modules = (build(name, RowLoss(losses.squared), fits, starts).work for name in ENGINES[1:3])
    assert select_engine(networks).name == "numba" and select_engine(modules.subset([0])).name == "module"
    assert select_engine(replace(networks, precision="bfloat16")).name == select_engine(modules).name == "stacked"
    modules.modules[0][0].register_forward_hook(lambda *_: None)
    assert select_engine(modules).name == "module"
    with pytest.raises(ValueError, match="stacked cannot train this, because the module has hooks"):
        select_engine(modules, "stacked")
    with pytest.raises(ValueError, match="not a plain network"):
        select_engine(modules, "numba")


@pytest.mark.parametrize(
    ("task", "config", "auto"),
    [
        ("regression", {"data": {"name": "lecture"}, "model": {"name": "mlp"}, "fit": {"epochs": 3}}, "valid_mse"),
        ("bandit", {"agent": {"name": "neural", "hidden": [4]}, "rounds": 90}, "regret"),
        ("td", {"model": {"name": "mlp", "hidden": [4]}, "steps": 90}, "value_rmse"),
    ],
)
def test_every_task_runs_on_the_engine_that_is_named_and_records_it(train, task, config, auto):
    runs = [train(task, engine=name, precision="float64", **config).summary for name in ("auto", "stacked", "module")]
    assert [run["engine"] for run in runs] == ["numba", "stacked", "module"]
    assert [run["best"]["metrics"][auto] for run in runs] == pytest.approx([runs[2]["best"]["metrics"][auto]] * 3)


def test_an_engine_is_refused_for_work_that_takes_no_gradient_steps(train):
    with pytest.raises(ValueError, match="takes no gradient steps"):
        train(data={"name": "lecture"}, engine="stacked")


@pytest.mark.cuda
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.filterwarnings("error:Steps run eagerly")
def test_cuda_graphs_equal_eager_steps_and_the_cpu(options, monkeypatch):
    replayed, cpu = (
        finish(stack([0, 1, 2], "stacked", options, choose_device("cuda"))),
        finish(stack([0, 1, 2], "numba", options)),
    )
    monkeypatch.setattr(cuda_graph, "MOST_GRAPHS", 0)
    eager = finish(stack([0, 1, 2], "stacked", options, choose_device("cuda")))
    for other in (eager, cpu):
        assert_close(replayed["weights"][:2], other["weights"][:2])


@pytest.mark.cuda
def test_resuming_on_cuda_changes_nothing(monkeypatch):
    whole = finish(stack([0, 1], "stacked", OPTIONS[0], choose_device("cuda")))
    monkeypatch.setattr(batches, "SLICE_SECONDS", 1e-12)
    first, second = (stack([0, 1], "stacked", OPTIONS[0], choose_device("cuda")) for _ in range(2))
    for _ in range(7):
        first.advance()
    second.load_state_dict(first.state_dict())
    assert torch.equal(finish(second)["weights"], whole["weights"])


class Counter(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x) * self.calls


class SmallBatchesOnly(nn.Linear):
    def forward(self, x):
        return super().forward(x) if len(x) < 16 else x


def layers(*middle):
    return lambda: nn.Sequential(nn.Linear(3, 4, bias=False), *(make() for make in middle), nn.Linear(4, 2))


def module_work(make, loss, seeds=(5, 6, 5)):
    modules = [(torch.manual_seed(start), make().double())[1] for start in range(len(seeds))]
    fits = [FitConfig(lr=0.01 * (m + 1), weight_decay=0.1, clip_norm=1.0 * m or None) for m in range(len(seeds))]
    example = Batch(torch.randn(2, 3).double(), torch.randn(2, 2).double(), 2)
    return Workload(loss, OptimizerSpec.of(fits), CPU, "float64", modules=modules, example=example, seeds=seeds)


@pytest.mark.parametrize("loss", [RowLoss(losses.squared), losses.UserLoss(lambda a, b: (a - b).std())])
@pytest.mark.parametrize(
    "make",
    [
        layers(lambda: nn.BatchNorm1d(4), nn.Dropout, nn.Tanh, lambda: nn.Dropout(0.2)),
        layers(lambda: nn.Unflatten(1, (2, 2)), nn.Dropout1d, lambda: nn.Conv1d(2, 2, 1), nn.Flatten),
        layers(*[lambda shared=nn.Linear(4, 4): copy.deepcopy(nn.Sequential(shared, nn.Tanh(), shared))]),  # noqa: B008
        layers(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), lambda: nn.LayerNorm(4)),
    ],
)
def test_stacked_modules_draw_and_normalise_as_each_member_would_alone(make, loss):
    rng, found = torch.Generator().manual_seed(0), []
    tables = Tables(*(torch.randn(2, 9, n, generator=rng).double() for n in (3, 2)), torch.tensor([0, 1, 1]))
    rows = torch.stack([torch.randperm(9, generator=rng)[:5] for _ in range(12)]).view(3, 4, 5).int()
    rows[0, 1, 3:] = rows[1, 2] = -1
    for name in ("stacked", "module"):
        engine = make_engine(module_work(make, loss), name)
        engine.train(tables, rows, torch.full((3, 4), 0.05, dtype=torch.float64))
        scores = engine.evaluate(tables, rows[:, 1]), engine.gradient(tables, rows[:, 0]), engine.take_training_loss()
        found.append((engine.get_weights(), engine.predict(tables, rows[:, 0]), *scores))
    assert_close(*found, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Counter(3, 2), "state in its attributes"),
        (layers(nn.AlphaDropout), "vmap cannot batch"),
        (layers(lambda: SmallBatchesOnly(4, 4)), "gets no gradient"),
    ],
)
def test_a_module_that_vmap_would_change_trains_one_member_at_a_time(make, reason):
    assert select_engine(module_work(make, RowLoss(losses.squared))).name == "module"
    with pytest.raises(ValueError, match=reason):
        select_engine(module_work(make, RowLoss(losses.squared)), "stacked")
