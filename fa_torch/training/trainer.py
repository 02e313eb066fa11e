"""Trainer: fit one module in place, from Python."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.compiled.threads import one_core
from fa_torch.config.fit import SGD_LR, FitConfig
from fa_torch.config.keys import from_keywords
from fa_torch.config.section import EngineName
from fa_torch.data.splits import Strata
from fa_torch.devices import choose_device
from fa_torch.errors import UserError, suggest
from fa_torch.models.description import Network, as_network
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import reinitialised
from fa_torch.models.networks import Polynomial
from fa_torch.models.probing import count_outputs
from fa_torch.solvers.chunks import is_small
from fa_torch.solvers.direct import fit_layer
from fa_torch.training.batches import RowCounts, TableBatches, fewest_rows
from fa_torch.training.callbacks import LossCurves, callbacks_for
from fa_torch.training.engines.base import Engine, Tables, Workload
from fa_torch.training.engines.select import make_engine
from fa_torch.training.loop import TrainingLoop
from fa_torch.training.losses import default_loss
from fa_torch.training.optimizers import OptimizerSpec

_LOSSES = ("mse", "cross_entropy")


def _as_array(values: Any, name: str, real: type) -> Array:
    try:
        with np.errstate(over="ignore"):
            array: Array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, dtype=real)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} should be an array of numbers: {error}") from None
    if array.ndim == 0 or len(array) == 0:
        raise UserError(f"{name} has no rows. One row is written x[i : i + 1], y[i : i + 1].")
    if not np.isfinite(array).all():
        row = np.isfinite(array.reshape(len(array), -1)).all(axis=1).argmin()
        raise UserError(f"{name}[{row}] is not finite in {real.__name__}. Fill it in, or leave the row out.")
    return array


class Trainer:
    """Minimises the mean loss + l2 Σw² + l1 Σ|w| in the model's own dtype. It scales nothing.

    loss: "mse", or "cross_entropy" with classes 0, 1, ... and one output for two classes.
    fit_keys: the keys of a config's `fit` section. Without any that concern gradient descent, a linear
    or polynomial model is fitted exactly. After `fit`, `history` holds the epochs and their training losses.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: str = "mse",
        device: str | torch.device = "auto",
        *,
        seed: int = 0,
        engine: EngineName = "auto",
        **fit_keys: Any,
    ) -> None:
        if loss not in _LOSSES:
            raise UserError(f"loss: {loss!r} is not a loss. {suggest(str(loss), _LOSSES)}")
        if not isinstance(model, nn.Module) or (first := next(model.parameters(), None)) is None:
            raise UserError("model should be an nn.Module with parameters.")
        if first.dtype not in (torch.float32, torch.float64):
            raise UserError(f"The model's dtype is {first.dtype}. Convert it to float32 or float64.")
        choose_device(device)
        self.model, self.loss, self.device, self.seed, self.engine = model, loss, device, seed, engine
        # A polynomial's terms are computed once, which leaves a linear model to train.
        plain = isinstance(model, Polynomial) and type(model).forward is Polynomial.forward
        self._trained = model.get_submodule("linear") if plain else model
        self._network = as_network(self._trained)
        self._linear = self._network is not None and len(self._network.sizes) == 2
        self._exact = self._linear and fit_keys.keys() <= {"l1", "l2"}
        self.config = from_keywords(FitConfig, fit_keys, lambda fit: {"lr": SGD_LR} if fit.method == "sgd" else {})
        self.config.check()
        if self.config.method == "exact" and not self._linear:
            raise UserError("method: exact fits only linear and polynomial models. Use adam or sgd.")
        if "auto" in (self.config.l1, self.config.l2):
            raise UserError("A penalty of auto needs cross-validation. Use fa_torch.train, or give a number.")
        self.history: dict[str, Array] = {}
        self._engine: Engine | None = None
        self._shapes: dict[tuple[int, ...], int] = {}

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def _read(self, x: Any, y: Any, real: type) -> tuple[Array, Array]:
        """Checked (N, ...) features and (N, K) targets."""
        x, y = _as_array(x, "x", real), _as_array(y, "y", real)
        x, y = x[:, None] if x.ndim == 1 else x, y.reshape(len(y), -1)
        if len(x) != len(y):
            raise UserError(f"x has {len(x)} rows and y has {len(y)}.")
        if x.shape[1:] not in self._shapes:
            if self._network and x.ndim != 2:
                raise UserError(f"x should have shape (rows, inputs), not {x.shape}.")
            self._shapes[x.shape[1:]] = count_outputs(self.model, torch.tensor(x[:2]).to(next(self.model.parameters())))
        n_out = self._n_out = self._shapes[x.shape[1:]]
        if self.loss == "cross_entropy":
            top = max(n_out - 1, 1)
            if y.shape[1] != 1 or y.min() < 0 or y.max() > top or (y % 1).any():
                raise UserError(f"With {n_out} outputs, y should be one column of the whole numbers 0 to {top}.")
        elif y.shape[1] != n_out:
            raise UserError(f"The model has {n_out} outputs, and y has {y.shape[1]} columns.")
        if isinstance(self.model, Polynomial) and self._trained is not self.model:
            x = _as_array(self.model.features(torch.tensor(x, device=self.model.table.device)), "The terms of x", real)
        return x, y

    def _real(self) -> type:
        return np.float64 if self._dtype == torch.float64 else np.float32

    def _make_engine(self, fits: list[FitConfig], example: Array, device: torch.device) -> Engine:
        """It starts from the model's own weights, and then fresh ones for each further restart."""
        loss, restarts = default_loss(self.loss != "mse", self._n_out), range(1, len(fits))
        precision = "float64" if self._dtype == torch.float64 else "float32"
        work = Workload(loss, OptimizerSpec.of(fits), device, precision, self._network, seeds=[self.seed] * len(fits))
        if self._network:
            starts = [torch.from_numpy(self._network.initial(self.seed, start)).to(self._dtype) for start in restarts]
            own = self._network.layout.pack(self._trained.parameters(), self._dtype)
            work = replace(work, initial_weights=torch.stack([own, *starts]))
        else:
            modules = [reinitialised(self._trained, self.seed, start) for start in restarts]
            work = replace(work, modules=[copy.deepcopy(self._trained), *modules], example=torch.tensor(example))
        return make_engine(work, self.engine)

    def _batches(self, x: Array, y: Array, n_held_out: int, fits: list[FitConfig], engine: Engine) -> TableBatches:
        arrays = x[None], y[None], np.zeros(len(fits), np.int64)
        tables = Tables(*(torch.from_numpy(np.require(a, requirements=["C", "W"])).to(engine.device) for a in arrays))
        counts = RowCounts(*np.repeat([[len(x) - n_held_out], [n_held_out], [0]], len(fits), axis=1))
        return TableBatches(tables, counts, fits, engine.work.seeds, fewest_rows(engine.work), int(engine.steps[0]))

    def _finish(self, loop: TrainingLoop, diverged: bool) -> None:
        self._engine = None if diverged else loop.engine
        if diverged:
            raise UserError(
                f"Training diverged, and the model is unchanged. Lower lr from {self.config.lr:g}, or scale the data."
            )
        loop.engine.work.layout.unpack(loop.engine.get_weights()[0], module_tensors(self._trained))

    def fit(self, x: Any, y: Any) -> Self:
        """Train from the model's present weights, with a fresh optimiser."""
        fit, self._engine, classify = self.config, None, self.loss != "mse"
        if self._exact or fit.method == "exact":
            x, y = self._read(x, y, np.float64)
            layer = next(part for part in self._trained.modules() if isinstance(part, nn.Linear))
            with one_core(is_small(len(x), layer.in_features, layer.out_features)):
                fit_layer(layer, x, y, classify, fit, self.device)
            return self
        x, y = self._read(x, y, self._real())
        held_out = np.zeros(len(x), dtype=bool)
        if fit.patience is not None:
            strata = Strata(len(x), y[:, 0] if classify else None)
            held_out = strata.hold_out(
                np.arange(len(x)), fit.patience_fraction, self.seed, "patience", "patience_fraction"
            )
            x, y = (values[np.argsort(held_out, kind="stable")] for values in (x, y))
        l1, l2 = fit.penalties(len(x) - int(held_out.sum()), self._linear and classify)
        fits = [fit.model_copy(update={"l1": l1, "l2": l2})] * fit.restarts
        steps = fit.epochs * (1 if fit.batch_size == "full" else len(x) / fit.batch_size)
        row_seconds = Network((sum(p.numel() for p in self._trained.parameters()), 1)).row_seconds()
        engine = self._make_engine(fits, x[:2], self._device(fit.epochs * len(x) * len(fits) * row_seconds, steps))
        loop = TrainingLoop(engine, self._batches(x, y, int(held_out.sum()), fits, engine), fit.epochs)
        curves = LossCurves(len(fits), fit.epochs)
        loop.callbacks = [curves, *callbacks_for(fits, loop)]
        loop.run()
        self._finish(loop, loop.diverged[0])
        reached = np.searchsorted(curves.epochs, loop.epochs_trained[0]) + 1
        epochs = curves.epochs[:reached].clip(max=loop.epochs_trained[0])
        self.history = {"epoch": epochs, "loss": curves.train_loss[0, :reached]}
        return self

    def _device(self, seconds: float = 0.0, steps: float = 0.0) -> torch.device:
        """With auto, a model that is already on a GPU trains there."""
        own = next(self.model.parameters()).device
        return own if self.device == "auto" and own.type == "cuda" else choose_device(self.device, seconds, steps)

    def partial_fit(self, x: Any, y: Any) -> Self:
        """One pass over these rows in their order. The optimiser and the schedule go on from the last call."""
        if self.config.method == "exact" or self.config.schedule == "cosine":
            raise UserError("partial_fit needs method sgd or adam, and a schedule other than cosine, which has an end.")
        (x, y), fits = self._read(x, y, self._real()), [self.config.model_copy(update={"shuffle": False})]
        engine = self._engine or self._make_engine(fits, x[:2], self._device())
        # The caller may have changed the model since.
        engine.set_weights(engine.work.layout.pack(module_tensors(self._trained), self._dtype)[None])
        loop = TrainingLoop(engine, self._batches(x, y, 0, fits, engine), epochs=1)
        loop.run()
        self._finish(loop, not math.isfinite(engine.get_weights().sum()))
        return self
