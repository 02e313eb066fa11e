"""A user's own module beside a plain loop, Lightning and skorch. Each contestant gets its better number of threads."""

import copy
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import torch
from timing import main, show, study, timed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fa_torch

warnings.simplefilter("ignore")
CORES = torch.get_num_threads()


class Small(nn.Module):
    def __init__(self, n_in, n_out, noisy=False):
        super().__init__()
        middle = [nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(0.1)] if noisy else [nn.GELU()]
        self.layers = nn.Sequential(nn.Linear(n_in, 48), *middle, nn.Linear(48, 24), nn.GELU(), nn.Linear(24, n_out))

    def forward(self, x):
        return self.layers(x)


def convolutional():
    features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 1))


def rows(n, *shape):
    x = torch.randn(n, *shape, generator=torch.Generator().manual_seed(0))
    flat = x.flatten(1)
    return x, flat[:, :1].sin() + flat[:, 1:2] * flat[:, 2:3] + flat.mean(dim=1, keepdim=True)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 3e-3, fused=True)


def plain_loop(model, batches, epochs, loss, make_optimizer=adamw):
    optimizer = make_optimizer(model.parameters())
    for _ in range(epochs):
        for x, y in batches():
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()


def with_lightning(model, loader, epochs):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Wrapped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.loss = model, nn.HuberLoss()

        def training_step(self, batch):
            return self.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return adamw(self.parameters())

    lightning.Trainer(max_epochs=epochs, accelerator="cpu", barebones=True).fit(Wrapped(), loader)


def with_skorch(model, x, y, epochs):
    from skorch import NeuralNetRegressor

    keys = {"optimizer": torch.optim.AdamW, "optimizer__fused": True, "lr": 3e-3, "iterator_train__shuffle": True}
    keys |= {"batch_size": 32, "max_epochs": epochs, "train_split": None, "verbose": 0, "callbacks": "disable"}
    NeuralNetRegressor(model, criterion=nn.HuberLoss, **keys).fit(x, y)


def contest(start, x, y, epochs, from_tensors, targets):
    """The best of six runs each, taken in turn so that all meet the same machine."""
    loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    data = (x, y) if from_tensors else (loader,)
    contestants = {
        "fa_torch": lambda model: fa_torch.Trainer(model, nn.HuberLoss(), optimizer=adamw, epochs=epochs).fit(*data),
        "plain loop with a DataLoader": lambda model: plain_loop(model, lambda: loader, epochs, nn.HuberLoss()),
        "Lightning, barebones": lambda model: with_lightning(model, loader, epochs),
        "skorch, no callbacks": lambda model: with_skorch(model, x, y, epochs),
    }
    seconds, losses = dict.fromkeys(contestants, np.inf), {}
    for threads in [1, CORES] * 3:
        torch.set_num_threads(threads)
        for name, train in contestants.items():
            model = copy.deepcopy(start)
            torch.manual_seed(0)
            seconds[name] = min(seconds[name], timed(lambda: train(model))[0])  # noqa: B023
            losses[name] = nn.HuberLoss()(model.eval()(x), y).item()
    for name, target in zip(contestants, [None, *targets], strict=True):
        show(name, seconds[name], f"loss {losses[name]:.4f}", target and seconds["fa_torch"], target)


def own_loader():
    """20-48-24-1 with GELU, the Huber loss, fused AdamW and a shuffling DataLoader; 4,000 rows, batch 32, 8 epochs."""
    contest(Small(20, 1), *rows(4000, 20), 8, False, [0.95, 1, 1])


def own_loader_images():
    """The same with a convolutional network on 2,000 images of 16 x 16, for 3 epochs."""
    contest(convolutional(), *rows(2000, 1, 16, 16), 3, False, [0.95, 1, 1])


def tensors():
    """The small module, with fa_torch making the batches."""
    contest(Small(20, 1), *rows(4000, 20), 8, True, [1.5, 2, 2])


def one_member(member):
    """Batches by indexing and fused Adam, which is the fastest plain loop."""
    torch.set_num_threads(1)
    (lr, seed, fold), (x, y) = member, rows(2000, 20)
    torch.manual_seed(seed)
    model, valid = Small(20, 1, noisy=True), torch.arange(len(x)) % 5 == fold
    own_x, own_y = x[~valid], y[~valid]

    def batches():
        return ((own_x[i], own_y[i]) for i in torch.randperm(len(own_x)).split(32))

    plain_loop(model, batches, 20, nn.MSELoss(), lambda parameters: torch.optim.Adam(parameters, lr, fused=True))
    return (model.eval()(x[valid]) - y[valid]).square().mean().item()


def members():
    """40 members of the small module with batch normalisation and dropout; 2,000 rows, 5 folds, 20 epochs."""
    x, y = rows(2000, 20)
    frame = pd.DataFrame(x.numpy()).add_prefix("x").assign(y=y[:, 0].numpy())
    config = {"task": "regression", "data": {"target": "y"}, "fit": {"epochs": 20}, "report": False, "device": "cpu"}
    config |= {"model": {"factory": "trainer:Small", "kwargs": {"noisy": True}}, "validation": {"test_fraction": 0}}
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(one_member, [(1e-3, 0, 0)] * CORES))  # Starts the workers, and their imports.
        for rates, seeds in (([1e-3, 2e-3, 4e-3, 8e-3], 2), ([4e-3], 8)):
            own, summary = timed(lambda: study(config | {"sweep": {"fit.lr": rates}, "seeds": seeds}, frame), 2)  # noqa: B023
            name = f"fa_torch, {len(rates)} settings x {seeds} seeds, and a refit"
            show(name, own, f"valid mse {summary['best']['metrics']['valid_mse']:.4f}, engine {summary['engine']}")
            every = [(lr, seed, fold) for lr in rates for seed in range(seeds) for fold in range(5)]
            seconds, errors = timed(lambda: list(pool.map(one_member, every)))  # noqa: B023
            best = np.reshape(errors, (len(rates), -1)).mean(axis=1).min()
            show("plain loops, a process for each core", seconds, f"valid mse {best:.4f}", own, 5)


if __name__ == "__main__":
    main({case.__name__: case for case in (own_loader, own_loader_images, tensors, members)})
