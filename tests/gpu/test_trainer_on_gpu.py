"""The Trainer on a GPU gives what it gives on the CPU, where other tests hold it to a plain loop."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from fa_torch import Trainer

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:Steps run eagerly")]


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), *(make() for make in middle or [nn.ReLU]), nn.Linear(8, 1)).double()


NORMALISED = (partial(nn.BatchNorm1d, 8), nn.Tanh)
CASES = {
    "network": ((), {"l2": 0.01, "clip_norm": 1.0, "schedule": "cosine"}),
    "network with patience": ((), {"patience": 2}),
    "network with restarts": ((), {"restarts": 3, "restart_epochs": 1}),
    "averaged": ((), {"method": "sgd", "momentum": 0.9, "average": 0.5}),
    "module": (NORMALISED, {"l1": 1e-3, "weight_decay": 0.1, "eps": 1e-4, "patience": 2}),
    "module with restarts": (NORMALISED, {"restarts": 3, "restart_epochs": 1, "eps": 1e-4}),
    "accumulated": (NORMALISED, {"accumulate": 2, "eps": 1e-4}),
    "loss": ((), {"loss": lambda outputs, targets: (outputs - targets).abs().mean()}),
    "optimiser": (
        (),
        {"optimizer": torch.optim.RMSprop, "scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=1)},
    ),
    "closure": ((), {"optimizer": partial(torch.optim.LBFGS, max_iter=2)}),
    "callbacks": ((), {"callbacks": [lambda trainer: trainer.epoch == 2], "metrics": [lambda a, b: a.numpy().max()]}),
}


def assert_same(first, second, **tolerance):
    assert_close(first.model.state_dict(), second.model.state_dict(), check_device=False, **tolerance)
    assert_close(first.history, second.history, equal_nan=True, **tolerance)


@pytest.mark.parametrize("case", CASES)
def test_fit_agrees_with_the_cpu_and_leaves_the_model_where_it_was(rows, case):
    layers, keys = CASES[case]
    cpu, gpu = (Trainer(network(*layers), device=device, epochs=3, **keys) for device in ("cpu", "cuda"))
    for trainer in (cpu, gpu):
        trainer.fit(*rows, valid=rows if "metrics" in keys else None)
    assert_same(cpu, gpu)
    assert all(p.is_cpu for p in gpu.model.parameters()) and gpu.predict(rows[0]).is_cpu


@pytest.mark.parametrize("layers", [(), NORMALISED], ids=["network", "module"])
@pytest.mark.parametrize("given", ["tensors", "weights", "loader", "dataset"])
@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_a_model_and_rows_on_the_gpu_train_there(rows, gpu, layers, given, call):
    trainers = []
    for device in (torch.device("cpu"), gpu):
        x, y = (values.to(device) for values in rows)
        trainer = Trainer(network(*layers).to(device), epochs=2, eps=1e-4, seed=0)
        loader = DataLoader(TensorDataset(*rows), 32, shuffle=True)
        data = {"loader": [loader], "dataset": [TensorDataset(x, y)]}.get(given, [x, y])
        for _ in range(2):
            getattr(trainer, call)(*data, weights=x[:, 0].abs() if given == "weights" else None, valid=(x, y))
        assert next(trainer.model.parameters()).device == trainer.predict(x).device == device
        trainers.append(trainer)
    assert_same(*trainers)


@pytest.mark.parametrize("layers", [(), NORMALISED], ids=["network", "module"])
def test_partial_fit_moves_a_model_there_and_back(rows, layers):
    cpu, gpu = (Trainer(network(*layers), device=device, eps=1e-4) for device in ("cpu", "cuda"))
    for trainer in (cpu, gpu):
        for n_rows in (40, 96, 40):
            trainer.partial_fit(rows[0][:n_rows], rows[1][:n_rows])
    assert_same(cpu, gpu)


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double())], ids=str)
@pytest.mark.parametrize("keys", [{}, {"epochs": 3, "patience": 2}], ids=str)
def test_classes_and_a_loss_with_weights_of_its_own(rows, loss, keys):
    labels, trainers = rows[0][:, :3].argmax(dim=1), []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        own = keys if keys or loss == "cross_entropy" else {"epochs": 2}
        trainers.append(Trainer(nn.Linear(5, 3).double(), loss, device, **own).fit(rows[0], labels))
    assert_same(*trainers, rtol=1e-5, atol=1e-6)


def test_an_exact_fit_of_a_layer_on_the_gpu_is_least_squares(rows, gpu):
    layer = nn.Linear(5, 1, bias=False).double().to(gpu)
    Trainer(layer, device="cuda").fit(*(values.to(gpu) for values in rows), valid=rows)
    assert_close(layer.weight.detach().cpu().T, torch.linalg.lstsq(*rows).solution)


@pytest.mark.parametrize("layers", [(), (nn.Tanh,)], ids=["network", "module"])
@pytest.mark.parametrize("precision", [None, "tf32", "bfloat16", "float16"])
def test_each_precision_learns(rows, layers, precision):
    x, y = (values.float() for values in rows)
    trainer = Trainer(network(*layers).float(), device="cuda", precision=precision, epochs=20, lr=0.05).fit(x, y)
    assert trainer.history["loss"][-1] < 0.05 * y.var() and trainer.model[0].weight.dtype == torch.float32


@pytest.mark.parametrize("case", ["network with patience", "module", "optimiser"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_a_fit_resumes_on_the_other_device(rows, tmp_path, case, devices):
    layers, keys = CASES[case]
    whole = Trainer(network(*layers), device="cpu", epochs=4, **keys).fit(*rows)
    for device, epochs in zip(devices, (2, 4), strict=True):
        resumed = Trainer(network(*layers), device=device, epochs=epochs, out=tmp_path, **keys).fit(*rows)
    assert_same(whole, resumed)


def test_dropout_follows_the_seed_through_a_copy_and_spares_the_callers_generator(rows, gpu):
    trainer = Trainer(network(nn.Dropout), device="cuda", seed=3).partial_fit(*rows)
    copies = [copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))]
    before = torch.cuda.default_generators[gpu.index].get_state()
    for each in (trainer, *copies):
        each.partial_fit(*rows)
    for other in copies:
        assert_same(trainer, other)
    assert torch.equal(before, torch.cuda.default_generators[gpu.index].get_state())


def test_a_callback_that_changes_an_attribute_reaches_a_stacked_module(rows):
    def steepen(trainer):
        trainer.model[1].negative_slope += 0.3

    keys = {"engine": "stacked", "epochs": 3, "callbacks": [steepen]}
    assert_same(*(Trainer(network(nn.LeakyReLU), device=device, **keys).fit(*rows) for device in ("cpu", "cuda")))


def test_divergence_leaves_the_model_unchanged(rows):
    model = network(nn.Tanh)
    with pytest.raises(ValueError, match="diverged"):
        Trainer(model, device="cuda", method="sgd", lr=1e200, epochs=2).fit(*rows)
    assert_close(model.state_dict(), network(nn.Tanh).state_dict())
