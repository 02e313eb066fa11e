"""A Trainer's history, callbacks, copies, checkpoints and ranks."""

import copy
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from fa_torch import MLP, Trainer
from fa_torch.training import batches
from fa_torch.training.trainer import fit as fit_module

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2]
KINDS = {
    "numba": {},
    "stacked": {"engine": "stacked"},
    "built-in optimiser": {"noisy": True},
    "own optimiser": {
        "noisy": True,
        "optimizer": lambda parameters: optim.RMSprop(parameters, 0.01),
        "scheduler": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: np.exp(-epoch)),
    },
}


def make(noisy=False, **keys):
    torch.manual_seed(0)
    layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)
    return Trainer(nn.Sequential(*layers) if noisy else MLP(3, [6]), **keys)


def assert_same(ours, theirs):
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)
    np.testing.assert_equal(ours.history, theirs.history)


def through_a_file(trainer, keys):
    torch.save(trainer.state_dict(), file := io.BytesIO())
    (fresh := make(**keys)).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_any_kind_goes_on_as_the_original_does(kind):
    original = make(**KINDS[kind], epochs=2).fit(X, Y).partial_fit(X, Y)
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original)), through_a_file(original, KINDS[kind])
    for trainer in (original, *copies) * 2:
        trainer.partial_fit(X, Y, valid=(X, Y))
    for trainer in copies:
        assert_same(trainer, original)
    assert original.history["epoch"].tolist() == [1, 2, 3, 4, 5]
    assert np.isnan(original.history["valid_loss"]).tolist() == [True] * 3 + [False] * 2


class Killed(Exception):
    pass


def kill_at(epoch):
    def callback(trainer):
        if trainer.epoch == epoch:
            raise Killed

    return callback


def logged(folder, tag):
    return [(point.step, point.value) for point in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)]


@pytest.mark.parametrize("source", ["tensors", "loader", "loader with a generator"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_call_resumes_to_the_weights_of_an_unbroken_one(kind, source, tmp_path):
    def fit(**keys):
        generator = torch.Generator().manual_seed(3) if "generator" in source else None
        data = (X, Y) if source == "tensors" else [DataLoader(TensorDataset(X, Y), 8, True, generator=generator)]
        own = KINDS[kind] | ({} if source == "tensors" else {"engine": "auto"})
        return make(**{"epochs": 6, "patience": 4, **own, **keys}).fit(*data, valid=(X[:9], -Y[:9]))

    whole, seen = fit(), []
    with pytest.raises(Killed):
        fit(out=tmp_path, callbacks=[kill_at(3)])
    fit(out=tmp_path, epochs=4, callbacks=[lambda trainer: seen.append(trainer.epoch)])
    assert seen == [3, 4]
    assert_same(fit(out=tmp_path), whole)
    assert_same(fit(out=tmp_path, callbacks=[lambda _: 1 / 0]), whole)  # Nothing is left to train.
    assert_close(torch.load(tmp_path / "checkpoint.pt")["model"], whole.model.state_dict())
    steps, values = zip(*logged(tmp_path, "loss/valid"), strict=True)
    assert list(steps) == whole.history["epoch"].tolist() and values == pytest.approx(whole.history["valid_loss"])


def test_a_long_epoch_resumes_from_within(tmp_path, monkeypatch):
    monkeypatch.setattr(fit_module, "_WITHIN_EPOCH_SECONDS", 0)
    monkeypatch.setattr(batches, "SLICE_SECONDS", 0)
    calls = []

    def fit(kill_after=None, **keys):
        def loss(outputs, targets):
            if calls.append(1) or len(calls) == kill_after:
                raise Killed
            return (outputs - targets).abs().mean()

        calls.clear()
        return make(noisy=True, loss=loss, epochs=2, **keys).fit(DataLoader(TensorDataset(X, Y), 8, shuffle=True))

    whole = fit()
    with pytest.raises(Killed):
        fit(8, out=tmp_path)
    assert_same(fit(out=tmp_path), whole)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("keys", "y", "message"),
    [
        ({"lr": 0.1}, Y, "lr was 0.001 and is now 0.1"),
        ({"loss": nn.L1Loss()}, Y, "loss was squared"),
        ({"noisy": True}, Y, "the model was"),
        ({"optimizer": optim.RMSprop}, Y, "optimizer was none"),
        ({}, -Y, "the data was"),
        ({"epochs": 1}, Y, "fewer than the 2"),
    ],
)
def test_other_work_is_refused_in_a_used_folder(tmp_path, keys, y, message):
    make(out=tmp_path, epochs=2).fit(X, Y)
    with pytest.raises(ValueError, match=message):
        make(**{"out": tmp_path, "epochs": 2, **keys}).fit(X, y)


def test_a_checkpoint_that_is_cut_or_not_ours_is_named_and_kept(tmp_path):
    torch.save({"mine": torch.ones(3)}, path := tmp_path / "checkpoint.pt")
    for content, message in ((path.read_bytes(), "not a Trainer's"), (path.read_bytes()[:200], "damaged")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            make(out=tmp_path, epochs=1).fit(X, Y)
        assert path.read_bytes() == content


@pytest.mark.parametrize("kind", KINDS)
def test_patience_on_a_metric_ends_with_the_weights_of_its_best_epoch(kind):
    scores, weights = iter([1, 3, np.nan, 5, 4, 2, 9]), []
    keys = {"metrics": {"luck": lambda outputs, targets: next(scores)}, "monitor": "luck", "monitor_mode": "max"}
    callbacks = [lambda trainer: weights.append(copy.deepcopy(trainer.model.state_dict()))]
    trainer = make(**KINDS[kind], **keys, patience=2, callbacks=callbacks).fit(X, Y, valid=(X, Y))
    np.testing.assert_equal(trainer.history["valid_luck"], [1, 3, np.nan, 5, 4, 2])
    assert_close(trainer.model.state_dict(), weights[3])


def test_a_metric_sees_all_validation_rows_at_once():
    def median(outputs, targets):
        return (outputs - targets).abs().median()

    trainer = make(metrics=[median], epochs=1).fit(X, Y, valid=DataLoader(TensorDataset(X, Y), 7))
    assert trainer.history["valid_median"] == pytest.approx([median(trainer.model(X), Y).item()])
    assert trainer.history["valid_loss"] == pytest.approx([(trainer.model(X) - Y).square().mean().item()])


def test_a_callback_can_stop_training_and_change_or_freeze_the_model():
    def freeze(trainer):
        if trainer.epoch == 1:
            nn.init.constant_(trainer.model[0].weight, 0.5).requires_grad_(False)
        return trainer.epoch == 3

    trainer = make(callbacks=[freeze], lr=0.1).fit(X, Y)
    assert trainer.epoch == 3 and (trainer.model[0].weight == 0.5).all()


def test_restarts_serve_a_users_module_and_optimiser():
    trainer = make(**KINDS["own optimiser"], restarts=3, restart_epochs=2, epochs=3).fit(X, Y, valid=(X, Y))
    assert trainer.history["valid_loss"][-1] == pytest.approx((trainer.predict(X) - Y).square().mean().item())
    assert trainer.optimizer.param_groups[0]["params"][0] is trainer.model[0].weight


def test_a_module_that_diverges_is_put_back():
    trainer = make(noisy=True, optimizer=lambda parameters: optim.SGD(parameters, 1e20))
    with pytest.raises(ValueError, match="diverged"):
        trainer.fit(DataLoader(TensorDataset(X, Y), 8))
    assert_close(trainer.model.state_dict(), make(noisy=True).model.state_dict())


def test_the_progress_bar_shows_the_epoch_and_the_losses(capsys):
    make(epochs=3, progress=True).fit(X, Y, valid=(X, Y))
    make(epochs=4).fit(X, Y)
    out, said = capsys.readouterr()
    assert "epoch 3/3" in said and "valid_loss" in said and "4/4" not in said and not out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(loss=nn.HuberLoss), r"write HuberLoss\(\)"),
        (lambda: make(optimizer=lambda p: optim.SGD(p), lr=0.1), "lr would not be used"),
        (lambda: make(optimizer=optim.SGD(MLP(3, [2]).parameters())).fit(X, Y), "none of this model's parameters"),
        (lambda: make(metrics={"auc": max}, monitor="auc"), "monitor_mode"),
        (lambda: make(batch_size=4).fit(DataLoader(TensorDataset(X, Y))), "batch_size would not be used"),
        (lambda: make(patience=2).fit(DataLoader(TensorDataset(X, Y))), "patience needs valid"),
        (lambda: make().fit(iter([(X, Y)])), "only once"),
        (lambda: make().fit(DataLoader(X)), r"\(inputs, target\)"),
        (lambda: make().fit(X), "y is missing"),
        (lambda: make().fit(X, Y, weights=-Y.abs()), "none below 0"),
        (lambda: make(engine="numba", loss=nn.L1Loss()).fit(X, Y), "does not know this loss"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def run_script(tmp_path, source, *launcher):
    (tmp_path / "script.py").write_text(source)
    command = [sys.executable, *launcher, "script.py"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)


KILLED = """
import os, signal, torch, fa_torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
def fit(**keys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    rows = TensorDataset(torch.randn(40, 3), torch.randn(40))
    loaders = [DataLoader(rows, 8, shuffle=True, num_workers=1, persistent_workers=True) for _ in range(2)]
    return fa_torch.Trainer(model, nn.HuberLoss(), epochs=5, **keys).fit(loaders[0], valid=loaders[1]).model
if not os.path.exists("run"):
    os.setpgid(0, 0)
    fit(out="run", callbacks=[lambda trainer: trainer.epoch == 3 and os.killpg(0, signal.SIGKILL)])
torch.testing.assert_close(fit(out="run").state_dict(), fit().state_dict(), rtol=0, atol=0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_trainer_resumes_with_its_loaders_workers(tmp_path):
    assert run_script(tmp_path, KILLED).returncode == -9
    done = run_script(tmp_path, KILLED)
    assert done.returncode == 0, done.stderr


LARGE_STREAM = """
import resource, psutil, torch, fa_torch
from torch.utils.data import DataLoader, IterableDataset
class Stream(IterableDataset):
    def __init__(self, n_batches):
        self.n_batches = n_batches
    def __iter__(self):
        for _ in range(self.n_batches):
            x = torch.empty(256, 4096).fill_(0.01)  # 4 MB.
            x[:, 0] = torch.randn(256)
            yield x, 2 * x[:, :1]
def fit(n_batches):
    trainer = fa_torch.Trainer(torch.nn.Linear(4096, 1), method="sgd", lr=0.1, epochs=1)
    return trainer.fit(DataLoader(Stream(n_batches), batch_size=None)).model
fit(1)
cap = psutil.Process().memory_info().data + 2**27
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
assert abs(fit(10 * cap // 2**22 + 1).weight[0, 0] - 2) < 0.01
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_stream_of_ten_times_the_memory_cap_trains_under_it(tmp_path):
    done = run_script(tmp_path, LARGE_STREAM)
    assert done.returncode == 0, done.stderr


RANKS = """
import os, torch, fa_torch
from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
rank, x, y = int(os.environ["RANK"]), torch.randn(25, 2, 5), torch.randint(3, (25,))
rows = TensorDataset(x, y)

def fit(data, valid=None, noisy=True, loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])), **keys):
    torch.manual_seed(1)
    layers = nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3 * noisy), nn.Flatten(), nn.Linear(12, 3)
    keys = {"optimizer": lambda p: optim.SGD(p, 0.1, 0.9), "epochs": 3, **keys}
    keys["metrics"] = {"rows": lambda a, b: len(b), "sum": lambda a, b: a.sum()}
    return fa_torch.Trainer(nn.Sequential(*layers), loss, **keys).fit(*data, valid=valid or (x, y))

def check(shared, alone):
    torch.testing.assert_close(shared.model.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-10)
    torch.testing.assert_close(shared.history, alone.history, rtol=0, atol=1e-9)

lbfgs = lambda p: optim.LBFGS(p, max_iter=2, line_search_fn="strong_wolfe")
for data, keys in [
    ((x, y), {"batch_size": 8, "clip_norm": 0.5}),  # The last batch has one row, so one rank has none.
    ((x, y), {"batch_size": 5, "accumulate": 2, "loss": nn.CrossEntropyLoss(reduction="sum"), "clip_norm": 1}),
    ([DataLoader(rows, 7, shuffle=True)], {"valid": DataLoader(rows, 4)}),
    ([DataLoader(rows, 13)], {"optimizer": lbfgs}),
]:
    check(fit(data, **keys), fit(data, distributed=False, **keys))
whole = fit([DataLoader(rows, 8)], noisy=False, distributed=False)
padded = DataLoader(rows, 4, sampler=DistributedSampler(rows))
own_rows = DataLoader(TensorDataset(x[rank::2], y[rank::2]), 4)
check(fit([own_rows], padded, noisy=False), whole)
check(fit([own_rows], own_rows, noisy=False), whole)
sampled = [DataLoader(rows, 4, sampler=DistributedSampler(rows))]
fit(sampled, out="run", epochs=1)
check(fit(sampled, out="run"), fit(sampled))
assert fit(sampled, callbacks=[lambda trainer: rank == 1]).epoch == 1

class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs * self.scale, targets)
def with_learned_loss(**keys):
    loss = Scaled()
    return fit((x, y), loss=loss, optimizer=lambda p: optim.SGD([*p, loss.scale], 0.1), **keys)
check(with_learned_loss(), with_learned_loss(distributed=False))

def fit_bags(**keys):
    torch.manual_seed(1)
    model, batch = nn.EmbeddingBag(3, 3), (y, torch.tensor([0, 4, 9, 20]), y[:4])
    model.extra = nn.Parameter(torch.ones(3), requires_grad=False)
    model.register_forward_hook(lambda own, _, outputs: outputs * own.extra)
    unfreeze = [lambda _: model.requires_grad_()]
    return fa_torch.Trainer(model, "cross_entropy", epochs=3, callbacks=unfreeze, **keys).fit([batch])
check(fit_bags(), fit_bags(distributed=False))

def masked(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, ignore_index=0)
keys = {"loss": masked, "batch_size": 8, "valid": (x[:9], y[:9])}
check(fit((x, y), **keys), fit((x, y), distributed=False, **keys))

def fit_time_first(**keys):
    torch.manual_seed(1)
    loader = DataLoader(x, 4, collate_fn=lambda rows: [nn.utils.rnn.pad_sequence(rows)] * 2)
    return fa_torch.Trainer(nn.GRU(5, 5), lambda a, b: (a[0] - b).square().mean(), epochs=2, **keys).fit(loader)
check(fit_time_first(), fit_time_first(distributed=False))
print("agreed")
"""


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    done = run_script(tmp_path, RANKS, *launcher, "--local-addr=127.0.0.1")
    assert done.returncode == 0 and done.stdout.count("agreed") == 2, done.stderr
