import numpy as np
import pytest
import torch
from torch import nn

from fa_torch.config.fit import FitConfig
from fa_torch.training import codes, descent, graphs
from fa_torch.training.autograd import GraphLearner
from fa_torch.training.descent import Descent, Member, Problem
from fa_torch.training.engines import make_learner
from fa_torch.training.layout import Network
from fa_torch.training.learner import Rule

NETWORK = Network((3, 7, 2))
CPU = torch.device("cpu")
OPTIONS = [
    {"method": "sgd", "momentum": 0.9, "schedule": "cosine", "l1": 1e-3},
    {"patience": 3, "schedule": "inverse"},
    {"restarts": 3, "restart_epochs": 2, "l2": 0.01},
    {"average": 0.5, "grad_tol": 0.6},
]


def stack(members, model, options, device=CPU):
    """Member 0 has one batch fewer than member 1, and member 2 diverges."""
    rng = np.random.default_rng(0)
    problem = Problem(
        rng.normal(size=(2, 40, 3)), rng.normal(size=(2, 40, 2)), np.array([[24, 8, 8], [27, 7, 6]]), codes.SQUARED
    )
    every = [(0.02, 5, 0), (0.05, 6, 1), (1e200, 7, 1)]
    own = [Member(FitConfig(lr=every[m][0], batch_size=8, epochs=12, **options), *every[m][1:]) for m in members]
    starts = [NETWORK.initial(member.seed, start) for member in own for start in range(member.fit.restarts)]
    return Descent(model, torch.tensor(np.array(starts)), problem, own, device, "float64")


def finish(run):
    while run.progress < 1:
        run.advance()
    return run


@pytest.fixture(params=["compiled", "graph", "module"])
def model(request, monkeypatch):
    monkeypatch.setenv("FA_TORCH_ENGINE", request.param)
    return nn.Sequential(nn.Linear(3, 7), nn.ReLU(), nn.Linear(7, 2)).double() if request.param == "module" else NETWORK


@pytest.mark.parametrize("options", OPTIONS)
def test_a_member_in_a_stack_equals_it_alone_even_beside_one_that_diverges(model, options, monkeypatch):
    together = finish(stack([0, 1, 2], model, options))
    assert together.book["diverged"].tolist() == [False, False, True]
    monkeypatch.delenv("FA_TORCH_ENGINE")
    for member in (0, 1):
        alone = finish(stack([member], NETWORK, options))
        torch.testing.assert_close(together.learner.weights[member], alone.learner.weights[0], rtol=1e-9, atol=1e-11)
        assert together.book["epochs"][member] == alone.book["epochs"][0]
        assert together.book["valid"][member] == pytest.approx(alone.book["valid"][0])


@pytest.mark.parametrize("options", OPTIONS)
def test_stopping_after_any_step_and_resuming_changes_nothing(model, options, monkeypatch):
    whole = finish(stack([0, 1, 2], model, options))
    monkeypatch.setattr(descent, "_SLICE_SECONDS", 1e-12)
    run = stack([0, 1, 2], model, options)
    while run.progress < 1:
        run.advance()
        state, run = run.state(), stack([0, 1, 2], model, options)
        run.restore(state)
    assert torch.equal(run.learner.weights[:2], whole.learner.weights[:2])
    np.testing.assert_array_equal(run.book["train"][:2], whole.book["train"][:2])


@pytest.mark.parametrize("loss", [codes.SQUARED, codes.LOGISTIC, codes.HUBER])
def test_both_engines_agree_on_a_loss_for_one_chosen_output(loss, monkeypatch):
    rng, weights = np.random.default_rng(1), []
    x, y = 4 * rng.normal(size=(2, 9, 3)), np.stack([rng.random((2, 9)), rng.integers(2, size=(2, 9))], axis=-1)
    for engine in ("compiled", "graph"):
        monkeypatch.setenv("FA_TORCH_ENGINE", engine)
        start = torch.tensor(np.array([NETWORK.initial(0), NETWORK.initial(1)]))
        learner = make_learner(NETWORK, start, Rule.of(loss, [FitConfig()] * 2, [0, 1], chosen=True), CPU, "float64")
        for scale in (1, 2, 3):
            learner.step(x * scale, y, np.array([0.1, 0.01]))
        weights.append((learner.weights, learner.outputs(x), learner.take_losses()))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("method", ["sgd", "adam"])
@pytest.mark.parametrize("loss", [codes.SQUARED, codes.LOGISTIC, codes.SOFTMAX])
def test_the_gpu_step_keeps_every_tensor_on_its_device_and_never_reads_one_back(method, loss):
    # A meta tensor has no values to read, and mixing it with a CPU tensor is an error.
    rule = Rule.of(loss, [FitConfig(method=method, l1=0.1, l2=0.1)] * 2, [0, 1])
    learner = GraphLearner(
        Network((3, 7, 1)), torch.zeros(2, Network((3, 7, 1)).layout.size, device="meta"), rule, "float32"
    )
    tables = learner.tables(np.zeros((1, 9, 3)), np.zeros((1, 9, 1)), np.zeros(2, np.int64))
    learner._step(tables, learner._send(np.zeros((2, 4), np.int32)), learner._send(np.ones(2)))
    assert learner.store.is_meta and learner.penalty()[1].is_meta


def test_a_graph_that_differs_from_the_eager_step_is_not_used(monkeypatch):
    value = torch.ones(1)
    monkeypatch.setattr(graphs, "capture", lambda step, device: lambda: value.add_(2))
    with pytest.warns(UserWarning, match="eagerly"):
        step = graphs.checked_replay(lambda: value.add_(1), [value])
    step()
    assert value.item() == 2


@pytest.mark.cuda
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.filterwarnings("error:A CUDA graph")
def test_cuda_graphs_equal_eager_steps_and_the_cpu(options, monkeypatch):
    cuda = torch.device("cuda", 0)
    replayed, cpu = finish(stack([0, 1, 2], NETWORK, options, cuda)), finish(stack([0, 1, 2], NETWORK, options))
    monkeypatch.setattr(graphs, "capture", lambda step, device: step)
    eager = finish(stack([0, 1, 2], NETWORK, options, cuda))
    for other in (eager, cpu):
        torch.testing.assert_close(replayed.learner.weights[:2].cpu(), other.learner.weights[:2].cpu())


@pytest.mark.cuda
def test_resuming_on_cuda_changes_nothing(monkeypatch):
    cuda = torch.device("cuda", 0)
    whole = finish(stack([0, 1], NETWORK, OPTIONS[0], cuda))
    monkeypatch.setattr(descent, "_SLICE_SECONDS", 1e-12)
    first, second = (stack([0, 1], NETWORK, OPTIONS[0], cuda) for _ in range(2))
    for _ in range(7):
        first.advance()
    second.restore(first.state())
    assert torch.equal(finish(second).learner.weights, whole.learner.weights)
