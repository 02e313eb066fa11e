"""Batches, outputs, buffers and schedulers that are not the textbook's, but that a plain loop takes."""

import copy
import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fa_torch import MLP, Trainer
from fa_torch.training.engines.member_layers import MemberLayers
from fa_torch.training.trainer import fit

_generator = torch.Generator().manual_seed(0)
X, Y = (torch.randn(11, width, generator=_generator, dtype=torch.float64) for width in (3, 1))
SEQUENCES = [(X[: 1 + row % 4], Y[row]) for row in range(11)]


class Around(nn.Module):
    """compute(layer, *inputs) is its forward pass."""

    def __init__(self, layer, compute):
        super().__init__()
        self.layer, self.compute = layer.double(), compute

    def forward(self, x):
        return self.compute(self.layer, x)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1)).double()


def sequences(join):
    return DataLoader(
        SEQUENCES, 5, collate_fn=lambda rows: (join([x for x, _ in rows]), torch.stack([y for _, y in rows]))
    )


def mean_of_each(layer, rows):
    return torch.stack([layer(row).mean(dim=0) for row in rows])


def masked(outputs, targets):
    return (outputs - targets)[targets > 0].square().mean()


WORK = {  # The model, the loader and the loss.
    "a list of rows": (lambda: Around(nn.Linear(3, 1), mean_of_each), sequences(list), "mse"),
    "packed": (
        lambda: Around(nn.GRU(3, 1), lambda layer, x: layer(x)[1][0]),
        sequences(lambda rows: nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)),
        "mse",
    ),
    "noise in either mode": (
        lambda: Around(nn.Linear(3, 1), lambda layer, x: layer(x + torch.randn_like(x))),
        DataLoader(TensorDataset(X, Y), 4, shuffle=True),
        "mse",
    ),
    "a batch that is all masked": (network, [(X, Y), (X, -Y.abs()), (X, Y)], masked),
    "a first target that is empty": (network, [(X, [Y[:0], Y])], lambda a, b: functional.mse_loss(a, b[1])),
    "rows without an axis": (network, DataLoader(TensorDataset(X, Y[:, 0]), None), lambda a, b: (a - b).abs().sum()),
}


@pytest.mark.parametrize("name", WORK)
def test_weights_equal_a_plain_loops(name):
    make, loader, loss = WORK[name]
    ours = make()
    theirs = copy.deepcopy(ours)
    steps = optim.SGD(theirs.parameters(), 0.05)
    torch.manual_seed(1)
    for _ in range(2):
        for x, y in loader:
            steps.zero_grad()
            (functional.mse_loss if loss == "mse" else loss)(theirs(x), y).backward()
            steps.step()
    torch.manual_seed(1)
    history = Trainer(ours, loss, method="sgd", lr=0.05, epochs=2).fit(loader).history
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12)
    assert np.isfinite(history["loss"]).all()


@pytest.mark.parametrize("kind", [namedtuple("Pair", "mean x"), dataclasses.make_dataclass("Pair", ["mean", "x"])])
def test_outputs_keep_their_field_names(kind):
    model = Around(nn.Linear(3, 1), lambda layer, x: kind(layer(x), x))
    trainer = Trainer(
        model, lambda a, b: functional.mse_loss(a.mean, b), epochs=1, metrics={"x": lambda a, _: a.x.sum()}
    )
    assert trainer.fit(X, Y, valid=(X, Y)).history["valid_x"] == pytest.approx([X.sum().item()])
    assert_close(trainer.predict(X, batch_size=4).mean, model(X).mean)


class GrowingCache(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.layers = network()
        self.register_buffer("cache", first, persistent=False)

    def forward(self, x):
        if self.cache is None or len(self.cache) < len(x):
            self.cache = torch.arange(len(x))[:, None] / 10
        return self.layers(x) + self.cache[: len(x)]


class Composed(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.inner, self.table = lr_scheduler.StepLR(optimizer, 3), np.linspace(0.1, 0.01, 9)
        self.shrink = lambda lr: lr / (1 + self.inner.last_epoch)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 1
        return [self.shrink(self.table[self.last_epoch])]


def interrupt_in_third_epoch(trainer):
    if trainer.epoch == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda: GrowingCache(None), {"loss": nn.MSELoss()}),
        (lambda: GrowingCache(torch.arange(3)[:, None] / 10), {"patience": 9}),
        (network, {"scheduler": Composed}),
        (network, {"restarts": 2, "restart_epochs": 1}),
    ],
)
def test_it_resumes_and_a_copy_goes_on_alike(make, keys, tmp_path):
    keys = {"epochs": 5, "batch_size": 6, **keys}
    whole = Trainer(make(), **keys).fit(X, Y)
    with pytest.raises(KeyboardInterrupt):
        Trainer(make(), out=tmp_path, callbacks=[interrupt_in_third_epoch], **keys).fit(X, Y)
    assert_close(Trainer(make(), out=tmp_path, **keys).fit(X, Y).model.state_dict(), whole.model.state_dict())
    twin = copy.deepcopy(whole)
    assert_close(twin.partial_fit(X, Y).model.state_dict(), whole.partial_fit(X, Y).model.state_dict())


def test_an_interrupted_fit_leaves_what_it_learned_in_the_model(monkeypatch):
    model, advance = MLP(3, [4]).double(), fit.TrainingLoop.advance
    expected = Trainer(copy.deepcopy(model), epochs=1, engine="stacked").fit(X, Y).model

    def advance_once(loop):
        advance(loop)
        raise KeyboardInterrupt

    monkeypatch.setattr(fit.TrainingLoop, "advance", advance_once)
    with pytest.raises(KeyboardInterrupt):
        Trainer(model, epochs=9, engine="stacked").fit(X, Y)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_sampler_is_told_each_epoch():
    sampler, told = DistributedSampler(X, 1, 0), []
    trainer = Trainer(network(), epochs=2, callbacks=[lambda _: told.append(sampler.epoch)])
    loader = DataLoader(TensorDataset(X, Y), 4, sampler=sampler)
    trainer.fit(loader).partial_fit(loader)
    assert told == [0, 1, 2]


def test_a_layers_own_train_method_undoes_its_eval_and_a_finer_buffer_is_not_rounded():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(3, 1), nn.Tanh())
    model.register_buffer("third", torch.tensor(1 / 3, dtype=torch.float64))
    Trainer(model, epochs=2, patience=1).fit(X, Y)
    assert not model[0].merged and model.third.item() == 1 / 3


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_trains():
    expected = Trainer(network(), epochs=2).fit(X, Y).model
    assert_close(Trainer(torch.jit.script(network()), epochs=2).fit(X, Y).predict(X), expected.eval()(X))


def test_batch_norm_on_single_rows_is_named():
    with pytest.raises(ValueError, match="2 rows or more"):
        Trainer(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), batch_size=1).fit(X, Y)


def test_members_of_a_stack_drop_transposed_values_and_spare_padding_as_they_would_alone():
    def loss(table):
        found = functional.embedding(torch.tensor([[0, 1, 2], [2, 0, 0]]), table, padding_idx=0)
        return functional.dropout(found.permute(2, 0, 1)).square().sum()

    tables = torch.randn(2, 3, 5, requires_grad=True)
    with MemberLayers.seeded([7, 7], torch.tensor):
        [stacked] = torch.autograd.grad(torch.vmap(loss)(tables).sum(), tables)
    for member in range(2):
        torch.manual_seed(7)
        assert_close(stacked[member], torch.autograd.grad(loss(tables[member]), tables)[0][member])
