import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn
from torch.testing import assert_close

from fa_torch import MLP, Linear, Polynomial, Trainer


class Odd(nn.Module):
    def __init__(self, n_out):
        super().__init__()
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, n_out)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def problem(loss="mse", n_out=1, n_rows=23):
    torch.manual_seed(0)
    x = torch.randn(n_rows, 5, dtype=torch.float64)
    return x, torch.randn(n_rows, n_out, dtype=torch.float64) if loss == "mse" else torch.randint(
        max(2, n_out), (n_rows,)
    )


def objective(model, x, y, l1=0.0, l2=0.0):
    out = model(x)
    if y.is_floating_point():
        loss = (out - y).square().sum(dim=1).mean()
    elif out.shape[1] == 1:
        loss = nn.functional.binary_cross_entropy_with_logits(out[:, 0], y.double())
    else:
        loss = nn.functional.cross_entropy(out, y)
    return loss + sum(l1 * w.abs().sum() + l2 * w.square().sum() for w in model.parameters() if w.ndim > 1)


@pytest.fixture(params=["auto", "stacked", "module"])
def engine(request):
    return request.param


MODELS = {
    "linear": lambda k: Linear(5, k),
    "no intercept": lambda k: Linear(5, k, intercept=False),
    "polynomial": lambda k: Polynomial(5, 2, k),
    "mlp": lambda k: MLP(5, [70, 9], k),
    "own": Odd,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("loss", "n_out"), [("mse", 1), ("mse", 7), ("cross_entropy", 1), ("cross_entropy", 3)])
@pytest.mark.parametrize("n_rows", [3, 150])
def test_explicit_gradients_equal_autograds(engine, model, loss, n_out, n_rows):
    x, y = problem(loss, n_out, n_rows)
    ours = MODELS[model](n_out).double()
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.3)
    theirs = copy.deepcopy(ours)
    objective(theirs, x, y, 0.01, 0.02).backward()
    Trainer(ours, loss, engine=engine, method="sgd", lr=0.5, batch_size="full", epochs=1, l1=0.01, l2=0.02).fit(x, y)
    for after, before in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close((before - after) / 0.5, before.grad, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("model", ["mlp", "own"])
@pytest.mark.parametrize(
    ("keys", "optimiser"),
    [
        ({"method": "sgd", "lr": 0.02}, lambda w, b: torch.optim.SGD(w + b, 0.02)),
        ({"method": "sgd", "lr": 0.02, "momentum": 0.8}, lambda w, b: torch.optim.SGD(w + b, 0.02, momentum=0.8)),
        ({"lr": 0.02, "beta2": 0.9}, lambda w, b: torch.optim.Adam(w + b, 0.02, betas=(0.9, 0.9))),
        (
            {"lr": 0.02, "weight_decay": 0.3},
            lambda w, b: torch.optim.AdamW([{"params": w}, {"params": b, "weight_decay": 0}], 0.02, weight_decay=0.3),
        ),
    ],
)
def test_steps_equal_torch_optims_in_fit_and_in_partial_fit(engine, model, keys, optimiser):
    x, y = problem()
    theirs = MODELS[model](1).double()
    fitted, streamed = copy.deepcopy(theirs), copy.deepcopy(theirs)
    steps = optimiser(*([p for p in theirs.parameters() if p.ndim == ndim] for ndim in (2, 1)))
    stream = Trainer(streamed, engine=engine, batch_size=10, **keys)
    for _ in range(4):
        stream.partial_fit(x, y)
        for rows in torch.arange(23).split(10):
            steps.zero_grad()
            objective(theirs, x[rows], y[rows]).backward()
            steps.step()
    Trainer(fitted, engine=engine, batch_size=10, epochs=4, shuffle=False, **keys).fit(x, y)
    assert_close(fitted.state_dict(), theirs.state_dict(), rtol=1e-8, atol=1e-10)
    assert_close(streamed.state_dict(), theirs.state_dict(), rtol=1e-8, atol=1e-10)


def test_a_large_network_whose_rows_are_split_among_threads_takes_the_same_step():
    x, y = problem(n_rows=301)
    ours = MLP(5, [400, 400]).double()
    theirs = copy.deepcopy(ours)
    objective(theirs, x, y).backward()
    Trainer(ours, method="sgd", lr=0.01, batch_size="full", epochs=1).fit(x, y)
    assert_close(list(ours.parameters()), [p - 0.01 * p.grad for p in theirs.parameters()], rtol=1e-10, atol=1e-13)


def test_one_online_step_is_the_lms_rule():
    model = Linear(2, intercept=False).double()
    model.weight.data[:] = torch.tensor([1.0, -1.0])
    Trainer(model, method="sgd", lr=0.05, batch_size=1).partial_fit([[2.0, 3.0]], [4.0])
    assert model.weight[0].tolist() == pytest.approx([2.0, 0.5])  # α = 0.1, and y - w·x = 5.


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ({"schedule": "inverse"}, [1, 1 / 2, 1 / 3, 1 / 4]),
        ({"schedule": "halving", "stage_steps": 2}, [1] * 2 + [1 / 2] * 4 + [1 / 4] * 8 + [1 / 8]),
        ({"schedule": "cosine"}, [1, 0.75, 0.25]),
    ],
)
def test_step_sizes_follow_their_schedule(keys, shares):
    model = Linear(1, intercept=False).double()
    Trainer(model, method="sgd", lr=0.1, epochs=len(shares), **keys).fit([[1.0]], [1.0])
    assert 1 - model.weight.item() == pytest.approx(np.prod([1 - 0.2 * share for share in shares]))


def test_late_weights_are_averaged():
    model = Linear(1, intercept=False).double()
    Trainer(model, method="sgd", lr=0.25, epochs=4, average=0.5).fit([[1.0]], [1.0])
    assert model.weight.item() == pytest.approx((7 / 8 + 15 / 16) / 2)


def test_a_small_gradient_stops_training():
    model = Linear(1, intercept=False).double()
    trainer = Trainer(model, method="sgd", lr=0.25, epochs=50, grad_tol=0.1).fit([[1.0]], [1.0])
    assert trainer.history["epoch"][-1] == 5 and model.weight.item() == 1 - 2**-5  # The gradient is 2 (1/2)^epoch.


def test_patience_restores_the_best_weights():
    x, y = problem(n_rows=60)  # Noise, so that training soon only does harm.
    start = MLP(5, [32]).double()
    keys = {"lr": 0.01, "patience": 7, "patience_fraction": 0.3}
    patient = Trainer(copy.deepcopy(start), epochs=100, **keys).fit(x, y)
    stopped = int(patient.history["epoch"][-1])
    assert 7 < stopped < 100
    brief = Trainer(copy.deepcopy(start), epochs=stopped - 7, **keys).fit(x, y)
    assert_close(patient.model.state_dict(), brief.model.state_dict())


def test_restarts_escape_a_dead_start():
    x = torch.linspace(-1, 1, 40)[:, None]
    losses = []
    for restarts in (1, 20):
        model = MLP(1, [3])
        model[0].bias.data[:] = -10
        Trainer(model, lr=0.03, epochs=300, restarts=restarts, restart_epochs=50).fit(x, x.abs())
        losses.append((model(x) - x.abs()).square().mean().item())
    assert losses[0] == pytest.approx(x.abs().var(correction=0).item(), rel=0.05) and losses[1] < 0.002


def test_divergence_raises_and_leaves_the_model_as_it_was():
    x, y = problem()
    model = Linear(5).double()
    with pytest.raises(ValueError, match="Lower lr"):
        Trainer(model, method="sgd", lr=10.0, epochs=8).fit(x, y)
    assert not model.weight.any()


def test_a_module_with_dropout_and_batch_norm_trains_reproducibly_and_keeps_frozen_weights():
    x, _ = problem(n_rows=65)  # The last batch has one row, which batch norm cannot take.
    start = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)).double()
    start[0].bias.requires_grad_(False)
    state = torch.get_rng_state()
    first, second = (Trainer(copy.deepcopy(start), lr=0.01, epochs=60).fit(x, x[:, 0]).model.eval() for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first[1].num_batches_tracked == 120 and torch.equal(first[0].bias, start[0].bias)
    assert (first(x)[:, 0] - x[:, 0]).square().mean() < 0.1


def test_a_linear_model_without_a_step_size_is_fitted_exactly():
    x, y = problem()
    model, theirs = Trainer(Linear(5).double(), l2=0.1).fit(x, y).model, Ridge(alpha=2.3).fit(x, y)
    assert model(x).detach().numpy().ravel() == pytest.approx(theirs.predict(x).ravel())
    labels = problem("cross_entropy")[1]
    model, theirs = (
        Trainer(Linear(5).double(), "cross_entropy").fit(x, labels).model,
        LogisticRegression(tol=1e-12).fit(x, labels),
    )
    assert model.weight.detach().numpy() == pytest.approx(theirs.coef_, abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trainer(MLP(2, [3]), learning_rate=1), "is not a setting"),
        (lambda: Trainer(MLP(2, [3]), momentum=0.5), "would not be used"),
        (lambda: Trainer(MLP(2, [3])).fit([[1, 2], [3, np.nan]], [1, 2]), r"x\[1\] is not finite"),
        (lambda: Trainer(MLP(2, [3])).fit([[1, 2]], [1, 2]), "x has 1 rows and y has 2"),
        (lambda: Trainer(MLP(2, [3])).fit([[1, 2, 3]], [1]), "cannot take rows"),
        (lambda: Trainer(MLP(2, [3], 3), "cross_entropy").fit([[1, 2]], [3]), "whole numbers 0 to 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error(train):
    with pytest.raises(ValueError, match="no GPU"):
        Trainer(Linear(1), device="cuda")
    with pytest.raises(ValueError, match="no GPU"):
        train(data={"name": "lecture"}, device="cuda")
