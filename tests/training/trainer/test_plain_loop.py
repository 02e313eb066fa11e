"""Whatever trains in a plain PyTorch loop trains in a Trainer, to the same weights."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset

from fa_torch import MLP, Linear, Trainer

N = 23


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.unused = nn.Embedding(5, 2), nn.Linear(3, 2), nn.Linear(1, 1)

    def forward(self, numbers, codes):
        return self.head(numbers) * self.table(codes)


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(3, 2))


def numbers(*shape):
    return lambda: torch.randn(N, *shape, dtype=torch.float64)


def after(layer):
    return lambda: nn.Sequential(layer(), nn.Tanh(), nn.Linear(4, 2))


MODULES = {
    "mlp": (lambda: MLP(3, [5], 2), numbers(3)),
    "batch norm and dropout": (
        after(lambda: nn.Sequential(nn.Linear(3, 4, False), nn.BatchNorm1d(4), nn.Dropout())),
        numbers(3),
    ),
    "embedding": (after(lambda: nn.EmbeddingBag(5, 4)), lambda: torch.randint(5, (N, 6))),
    "convolution": (after(lambda: nn.Sequential(nn.Conv2d(2, 1, 3), nn.Flatten())), numbers(2, 4, 4)),
    "lstm": (Recurrent, numbers(6, 3)),
    "tuple": (TwoInputs, lambda: (numbers(3)(), torch.randint(5, (N,)))),
    "dict": (TwoInputs, lambda: {"codes": torch.randint(5, (N,)), "numbers": numbers(3)()}),
    "tied": (tied, numbers(3)),
    "weight_norm": (after(lambda: parametrizations.weight_norm(nn.Linear(3, 4))), numbers(3)),
    "weight_norm by hook": (after(lambda: nn.utils.weight_norm(nn.Linear(3, 4))), numbers(3)),
    "spectral_norm": (after(lambda: parametrizations.spectral_norm(nn.Linear(3, 4))), numbers(3)),
    "orthogonal": (after(lambda: parametrizations.orthogonal(nn.Linear(3, 4))), numbers(3)),
}
RECIPES = {  # The loss, the optimiser, the scheduler, and further keywords.
    "huber": (nn.HuberLoss(delta=0.3), lambda p: optim.RMSprop(p, 0.01), lambda o: lr_scheduler.StepLR(o, 1, 0.5), {}),
    "classes": (
        nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]).double(), label_smoothing=0.1),
        lambda p: optim.AdamW(p, 0.05, weight_decay=0.2),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
        {"scheduler_every": "step", "clip_norm": 0.1},
    ),
    "function": (
        lambda outputs, targets: (outputs - targets).cosh().log().mean(),
        lambda p: optim.SGD(p, 0.3, momentum=0.9, nesterov=True),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.2),
        {},
    ),
    "lbfgs": (nn.MSELoss(), lambda p: optim.LBFGS(p, max_iter=2, line_search_fn="strong_wolfe"), None, {}),
}


def forward(model, x):
    return model(**x) if isinstance(x, dict) else model(*x) if isinstance(x, tuple | list) else model(x)


def plain_loop(model, loader, epochs, loss, make_optimizer, make_scheduler=None, valid=None, **keys):
    """Returns the validation loss after each epoch."""
    optimizer, scores = make_optimizer(model.parameters()), []
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(epochs):
        model.train()
        for x, y in loader:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (value := loss(forward(model, x), y)).backward()
                if "clip_norm" in keys:
                    nn.utils.clip_grad_norm_(model.parameters(), keys["clip_norm"])
                return value

            optimizer.step(closure)
            if "scheduler_every" in keys:
                scheduler.step()
        if valid:
            with torch.no_grad():
                scores.append(loss(forward(model.eval(), valid[0]), valid[1]).item())
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(scores[-1])
        elif scheduler and "scheduler_every" not in keys:
            scheduler.step()
    return scores


def twice(make):
    """Some modules cannot be copied."""
    return [(torch.manual_seed(1), make().double())[1] for _ in range(2)]


def dataset(x, y):
    return StackDataset(
        StackDataset(**x) if isinstance(x, dict) else StackDataset(*x) if isinstance(x, tuple) else x, y
    )


def assert_same_weights(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("source", ["tensors", "loader"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("module", MODULES)
def test_weights_and_validation_losses_equal_a_plain_loops(module, recipe, source):
    (make, rows), (loss, optimizer, scheduler, keys) = MODULES[module], RECIPES[recipe]
    ours, theirs = twice(make)
    train, valid = ((rows(), torch.randint(2, (N,)) if recipe == "classes" else numbers(2)()) for _ in range(2))
    own = {"optimizer": optimizer, "scheduler": scheduler, "epochs": 3, **keys}
    if source == "loader":
        loader = DataLoader(dataset(*train), 6, shuffle=True)
        torch.manual_seed(5)
        trainer = Trainer(ours, loss, **own).fit(loader, valid=valid)
    else:
        loader = list(DataLoader(dataset(*train), 6))
        trainer = Trainer(ours, loss, batch_size=6, shuffle=False, seed=5, **own).fit(*train, valid=valid)
    torch.manual_seed(5)
    scores = plain_loop(theirs, loader, 3, loss, optimizer, scheduler, valid, **keys)
    assert_same_weights(ours, theirs)
    assert trainer.history["valid_loss"] == pytest.approx(scores, abs=1e-10)
    assert_close(trainer.predict(valid[0], batch_size=11), forward(theirs, valid[0]))


@pytest.fixture
def rows():
    torch.manual_seed(0)
    return numbers(3)(), numbers(2)()


def sgd(parameters):
    return optim.SGD(parameters, 0.1)


@pytest.mark.parametrize("engine", ["numba", "stacked", "module"])
def test_every_engine_clips_and_accumulates_as_torch_does(rows, engine):
    ours, theirs = twice(lambda: MLP(3, [5], 2))
    keys = {"batch_size": 4, "accumulate": 2, "shuffle": False, "epochs": 2, "clip_norm": 0.5}
    Trainer(ours, method="sgd", lr=0.1, engine=engine, **keys).fit(*rows)
    loader = DataLoader(TensorDataset(*rows), 8)
    plain_loop(theirs, loader, 2, lambda a, b: 2 * functional.mse_loss(a, b), sgd, clip_norm=0.5)
    assert_same_weights(ours, theirs)


def test_a_loaders_batches_accumulate_to_one_large_batch_even_at_the_end_of_an_epoch(rows):
    ours, theirs = twice(lambda: MLP(3, [5], 2))
    Trainer(ours, nn.L1Loss(), optimizer=sgd, accumulate=3, epochs=2).fit(DataLoader(TensorDataset(*rows), 3))
    plain_loop(theirs, DataLoader(TensorDataset(*rows), 9), 2, nn.L1Loss(), sgd)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    "loss",
    ["mse", nn.HuberLoss(), lambda a, b: (a - b).abs().mean(), lambda a, b: (a - b)[b > -9].square().mean()],
    ids=["name", "module", "function", "masked function"],
)
def test_a_weight_of_two_is_a_repeated_row(rows, loss, as_dataset):
    (ours, theirs), counts = twice(lambda: MLP(3, [5], 2)), torch.arange(N) % 3
    keys = {"optimizer": sgd, "batch_size": "full", "epochs": 3}
    Trainer(ours, loss, **keys).fit(*([StackDataset(*rows)] if as_dataset else rows), weights=counts)
    Trainer(theirs, loss, **keys).fit(*(values.repeat_interleave(counts, dim=0) for values in rows))
    assert_same_weights(ours, theirs)


def test_an_exact_fit_takes_weights_and_reports_its_validation_loss(rows):
    (x, y), weights = rows, torch.rand(N, dtype=torch.float64)
    trainer = Trainer(Linear(3, 2).double()).fit(x, y, weights=weights, valid=(x[:5], y[:5]))
    design = functional.pad(x, (0, 1), value=1.0)
    expected = design @ torch.linalg.solve(design.T * weights @ design, design.T * weights @ y)
    assert_close(trainer.predict(x), expected)
    assert trainer.history["valid_loss"] == pytest.approx([(expected - y)[:5].square().sum(dim=1).mean().item()])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_autocast_with_a_scaler_for_float16(rows, precision):
    ours, theirs = (model.float() for model in twice(lambda: MLP(3, [5], 2)))
    loader = DataLoader(TensorDataset(*(values.float() for values in rows)), 6)
    Trainer(ours, nn.MSELoss(), optimizer=sgd, precision=precision, clip_norm=0.5, epochs=2).fit(loader)
    optimizer, scaler = sgd(theirs.parameters()), torch.amp.GradScaler("cpu", enabled=precision == "float16")
    for x, y in [*loader] * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", getattr(torch, precision)):
            loss = functional.mse_loss(theirs(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(ours, theirs)


def test_a_column_of_outputs_meets_a_vector_of_targets_row_by_row(rows):
    (x, y), (ours, theirs) = rows, twice(lambda: MLP(3, [5]))
    Trainer(ours, nn.HuberLoss(), optimizer=sgd, epochs=2, batch_size="full").fit(x.numpy(), y[:, 0].numpy())
    plain_loop(theirs, [(x, y[:, :1])], 2, nn.HuberLoss(), sgd)
    assert_same_weights(ours, theirs)


def test_objects_and_classes_serve_as_optimisers_and_lazy_layers_take_their_shape(rows):
    ours, theirs = twice(lambda: MLP(3, [5], 2))
    by_class, loader = copy.deepcopy(ours), DataLoader(TensorDataset(*rows), 6)
    optimizer = sgd(ours.parameters())
    Trainer(ours, nn.MSELoss(), optimizer=optimizer, scheduler=lr_scheduler.StepLR(optimizer, 5), epochs=2).fit(loader)
    Trainer(by_class, nn.MSELoss(), optimizer=optim.SGD, lr=0.1, epochs=2).fit(loader)
    plain_loop(theirs, loader, 2, nn.MSELoss(), sgd)
    assert_same_weights(ours, theirs)
    assert_same_weights(by_class, theirs)
    lazy = Trainer(nn.LazyLinear(2).double(), nn.MSELoss(), epochs=1).fit(iter(loader))
    assert lazy.model.in_features == 3 and lazy.optimizer.state[lazy.model.weight]["step"] == 4


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.rows = x, y

    def __iter__(self):
        return zip(*self.rows, strict=True)


def test_a_stream_trains_as_its_rows_would_in_order(rows):
    ours, theirs = twice(lambda: MLP(3, [5], 2))
    Trainer(ours, batch_size=5, epochs=2, schedule="inverse").fit(Stream(*rows))
    Trainer(theirs, batch_size=5, epochs=2, schedule="inverse", shuffle=False).fit(*rows)
    assert_same_weights(ours, theirs)


def test_hooks_run_once_for_each_step_even_if_they_are_added_later(rows):
    model, calls = MLP(3, [5], 2).double(), []
    trainer = Trainer(model, batch_size=6, method="sgd").partial_fit(*rows)
    before = model[0].weight.detach().clone()
    model[0].weight.register_hook(torch.zeros_like)
    model[2].register_forward_hook(lambda *_: calls.append(1))
    trainer.partial_fit(*rows)
    assert trainer.engine == "module" and len(calls) == 4 and torch.equal(model[0].weight, before)


@pytest.mark.parametrize("was_evaluating", [False, True])
def test_frozen_parts_keep_their_mode_and_unused_ones_their_weights(rows, was_evaluating):
    frozen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False).eval()
    model = nn.Sequential(frozen, nn.BatchNorm1d(3), nn.Linear(3, 2)).double()
    model[2].spare = nn.Parameter(torch.ones(2, 2).double())
    before = copy.deepcopy(model.eval() if was_evaluating else model)
    Trainer(model, epochs=2, weight_decay=0.5, l2=0.1).fit(*rows, valid=rows)
    assert_close(frozen.state_dict(), before[0].state_dict())
    assert model[1].num_batches_tracked == 2 and torch.equal(model[2].spare, before[2].spare)
    assert [part.training for part in model.modules()] == [part.training for part in before.modules()]


@pytest.mark.parametrize(("last", "n_out"), [(nn.Sigmoid(), 1), (nn.Softmax(dim=1), 3)])
def test_a_classifier_that_returns_probabilities_is_told_so(rows, last, n_out):
    with pytest.raises(ValueError, match="logits are expected"):
        Trainer(nn.Sequential(nn.Linear(3, n_out), last).double(), "cross_entropy").fit(rows[0], torch.arange(N) % 2)
