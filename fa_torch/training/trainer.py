"""Trainer: fit one module in place, from Python."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.compiled.threads import one_core
from fa_torch.config.fit import SGD_LR, FitConfig
from fa_torch.config.keys import from_keywords
from fa_torch.data.splits import Strata
from fa_torch.devices import choose_device
from fa_torch.errors import UserError, suggest
from fa_torch.models.networks import Polynomial
from fa_torch.models.probing import count_outputs
from fa_torch.solvers.chunks import is_small
from fa_torch.solvers.direct import fit_layer
from fa_torch.training import codes
from fa_torch.training.descent import Descent, Member, Problem
from fa_torch.training.engines import make_learner
from fa_torch.training.layout import Network, as_network, module_layout, module_tensors
from fa_torch.training.learner import Learner, Rule
from fa_torch.training.modules import restarted
from fa_torch.training.schedules import Schedules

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
        **fit_keys: Any,
    ) -> None:
        if loss not in _LOSSES:
            raise UserError(f"loss: {loss!r} is not a loss. {suggest(str(loss), _LOSSES)}")
        if not isinstance(model, nn.Module) or (first := next(model.parameters(), None)) is None:
            raise UserError("model should be an nn.Module with parameters.")
        if first.dtype not in (torch.float32, torch.float64):
            raise UserError(f"The model's dtype is {first.dtype}. Convert it to float32 or float64.")
        choose_device(device)
        self.model, self.loss, self.device, self.seed = model, loss, device, seed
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
        self._learner: Learner | None = None
        self._shapes: dict[tuple[int, ...], int] = {}

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def _read(self, x: Any, y: Any, real: type) -> tuple[Array, Array, int]:
        """Checked (N, ...) features and (N, K) targets, and the code of the loss."""
        x, y = _as_array(x, "x", real), _as_array(y, "y", real)
        x, y = x[:, None] if x.ndim == 1 else x, y.reshape(len(y), -1)
        if len(x) != len(y):
            raise UserError(f"x has {len(x)} rows and y has {len(y)}.")
        if x.shape[1:] not in self._shapes:
            if self._network and x.ndim != 2:
                raise UserError(f"x should have shape (rows, inputs), not {x.shape}.")
            self._shapes[x.shape[1:]] = count_outputs(self.model, torch.tensor(x[:2]).to(next(self.model.parameters())))
        n_out, loss = self._shapes[x.shape[1:]], codes.SQUARED
        if self.loss == "cross_entropy":
            loss, top = codes.LOGISTIC if n_out == 1 else codes.SOFTMAX, max(n_out - 1, 1)
            if y.shape[1] != 1 or y.min() < 0 or y.max() > top or (y % 1).any():
                raise UserError(f"With {n_out} outputs, y should be one column of the whole numbers 0 to {top}.")
        elif y.shape[1] != n_out:
            raise UserError(f"The model has {n_out} outputs, and y has {y.shape[1]} columns.")
        if isinstance(self.model, Polynomial) and self._trained is not self.model:
            x = _as_array(self.model.features(torch.tensor(x, device=self.model.table.device)), "The terms of x", real)
        return x, y, loss

    def _tensors(self) -> list[Tensor]:
        return list(self._trained.parameters()) if self._network else module_tensors(self._trained)

    def _real(self) -> type:
        return np.float64 if self._dtype == torch.float64 else np.float32

    def _starts(self) -> Tensor:
        """The model's own weights, and then fresh ones for each further restart."""
        layout = self._network.layout if self._network else module_layout(self._trained)
        starts = [layout.pack(self._tensors(), self._dtype)]
        for start in range(1, self.config.restarts):
            if self._network:
                starts.append(torch.from_numpy(self._network.initial(self.seed, start)).to(self._dtype))
            else:
                starts.append(layout.pack(module_tensors(restarted(self._trained, self.seed, start)), self._dtype))
        return torch.stack(starts)

    def _diverged(self) -> UserError:
        self._learner = None
        return UserError(
            f"Training diverged, and the model is unchanged. Lower lr from {self.config.lr:g}, or scale the data."
        )

    def fit(self, x: Any, y: Any) -> Self:
        """Train from the model's present weights, with a fresh optimiser."""
        fit, self._learner = self.config, None
        if self._exact or fit.method == "exact":
            x, y, loss = self._read(x, y, np.float64)
            layer = next(part for part in self._trained.modules() if isinstance(part, nn.Linear))
            with one_core(is_small(len(x), layer.in_features, layer.out_features)):
                fit_layer(layer, x, y, loss != codes.SQUARED, fit, self.device)
            return self
        x, y, loss = self._read(x, y, self._real())
        watched = np.zeros(len(x), dtype=bool)
        if fit.patience is not None:
            strata = Strata(len(x), None if loss == codes.SQUARED else y[:, 0])
            watched = strata.hold_out(
                np.arange(len(x)), fit.patience_fraction, self.seed, "patience", "patience_fraction"
            )
            x, y = (values[np.argsort(watched, kind="stable")] for values in (x, y))
        problem = Problem(x[None], y[None], np.array([[(~watched).sum(), watched.sum(), 0]]), loss)
        l1, l2 = fit.penalties(len(x) - int(watched.sum()), self._linear and loss != codes.SQUARED)
        fit, starts = fit.model_copy(update={"l1": l1, "l2": l2}), self._starts()
        steps = fit.epochs * (1 if fit.batch_size == "full" else len(x) / fit.batch_size)
        seconds = fit.epochs * len(x) * len(starts) * Network((starts.shape[1], 1)).row_seconds()
        device = self._device(seconds, steps)
        precision = "float64" if self._dtype == torch.float64 else "float32"
        descent = Descent(self._network or self._trained, starts, problem, [Member(fit, self.seed)], device, precision)
        while descent.progress < 1:
            descent.advance()
        if descent.book["diverged"][0]:
            raise self._diverged()
        reached = np.searchsorted(descent.points, descent.book["epochs"][0]) + 1
        epochs = descent.points[:reached].clip(max=descent.book["epochs"][0])
        self.history = {"epoch": epochs, "loss": descent.book["train"][0, :reached]}
        self._learner = descent.learner
        self._learner.layout.unpack(self._learner.weights[0], self._tensors())
        return self

    def _device(self, seconds: float = 0.0, steps: float = 0.0) -> torch.device:
        """With auto, a model that is already on a GPU trains there."""
        own = next(self.model.parameters()).device
        return own if self.device == "auto" and own.type == "cuda" else choose_device(self.device, seconds, steps)

    @torch.no_grad()
    def partial_fit(self, x: Any, y: Any) -> Self:
        """One pass over these rows in their order. The optimiser and the schedule go on from the last call."""
        fit = self.config
        if fit.method == "exact" or fit.schedule == "cosine":
            raise UserError("partial_fit needs method sgd or adam, and a schedule other than cosine, which has an end.")
        x, y, loss = self._read(x, y, self._real())
        if self._learner is None:
            precision = "float64" if self._dtype == torch.float64 else "float32"
            rule = Rule.of(loss, [fit], [self.seed])
            self._learner = make_learner(
                self._network or self._trained, self._starts()[:1], rule, self._device(), precision
            )
        learner, tensors = self._learner, self._tensors()
        views = learner.first_member
        torch._foreach_copy_(views, tensors)  # The caller may have changed the model since.
        size = len(x) if fit.batch_size == "full" else min(fit.batch_size, len(x))
        rows: Array = np.arange(-(-len(x) // size) * size, dtype=np.int32)
        rows[len(x) - (len(x) % size if len(x) % size < learner.fewest_rows else 0) :] = -1
        rows = rows.reshape(1, -1, size)
        lr = Schedules([fit], np.ones(1)).at(int(learner.steps) + np.arange(rows.shape[1])[None])
        learner.train(learner.tables(x[None], y[None], np.zeros(1, np.int64)), rows, lr)
        if not math.isfinite(learner.weights.sum()):
            raise self._diverged()
        torch._foreach_copy_(tensors, views)
        return self
