"""What the loop does between epochs: curves, restarts, stopping rules and averaging, each for every member alone."""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.training.batches import TableBatches
from fa_torch.training.engines.base import Engine
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.loop import Callback, TrainingLoop
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import add_penalty_gradient, penalty

CURVE_POINTS = 100
_NEVER = 2**62
_PROBE_ROWS = 512
_BLOW_UP = 1e4
Score = Callable[[TrainingLoop], Array]  # (M,), after an epoch.


def curve_epochs(epochs: int) -> Array:
    """At most CURVE_POINTS, evenly spaced up to the last."""
    return np.unique(np.linspace(0, epochs, CURVE_POINTS + 1)[1:].round().clip(1)).astype(int)


class LossCurves(Callback):
    """Training and validation losses at evenly spaced epochs. A loss that is not finite marks divergence."""

    per_member = ("train_loss", "valid_loss")

    def __init__(self, n_members: int, epochs: int) -> None:
        self.epochs = curve_epochs(epochs)
        self.train_loss, self.valid_loss = np.full((2, n_members, len(self.epochs)), np.nan)

    def points_reached(self, epoch: int) -> int:
        return int(self.epochs.searchsorted(epoch, "right"))

    def next_epoch(self, epoch: int) -> int:
        return int(self.epochs[self.points_reached(epoch)])

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        if (point := self.points_reached(loop.epoch) - 1) >= 0 and self.epochs[point] == loop.epoch:
            self._record(loop, point)

    def on_train_end(self, loop: TrainingLoop) -> None:
        for point in range(self.points_reached(loop.epoch), self.points_reached(loop.epochs)):
            self._record(loop, point)

    def _record(self, loop: TrainingLoop, point: int) -> None:
        trained = loop.engine.row_count.cpu().numpy() > 0
        self.train_loss[:, point] = loop.engine.take_training_loss().cpu().numpy()
        loop.mark_diverged(trained & ~np.isfinite(self.train_loss[:, point]))
        if loop.table_batches.counts.valid.any():
            self.valid_loss[:, point] = loop.mean_loss("valid", trained)
        if point > 0 and not loop.running.all():
            for curve in (self.train_loss, self.valid_loss):
                # A member that has stopped holds its last value, so that means over members do not jump.
                stopped = ~loop.running & ~loop.diverged & np.isnan(curve[:, point])
                curve[stopped, point] = curve[stopped, point - 1]


class WeightPath(Callback):
    """The slope and intercept of a line at the start and at each point of the curves, to plot its descent."""

    per_member = ("weight_path",)

    def __init__(self, engine: Engine, curves: LossCurves) -> None:
        self._curves, self.next_epoch = curves, curves.next_epoch  # type: ignore[method-assign]
        self.weight_path = np.repeat(self._line(engine), len(curves.epochs) + 1, axis=1)  # (M, points + 1, 2)

    @staticmethod
    def _line(engine: Engine) -> Array:
        slope, intercept = engine.work.layout.views(engine.get_weights())
        return torch.cat([slope, intercept[:, None]], dim=2).double().cpu().numpy()

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        self.weight_path[:, 1 + self._curves.points_reached(loop.epoch - 1) :] = self._line(loop.engine)


def _penalised_weights(engine: Engine) -> tuple[Tensor, Tensor, Tensor]:
    """(M, P) with zeros for intercepts, and the (M, 1) l1 and l2."""
    hyper = engine.work.optimizer.as_tensors(engine.device)
    penalised = torch.from_numpy(engine.work.layout.penalised).to(engine.device)
    return torch.where(penalised, engine.get_weights(), 0.0), hyper.l1, hyper.l2


class Restarts(Callback):
    """A member's restarts are adjacent on axis 0. At `epoch`, the one with the lowest objective is kept."""

    def __init__(self, n_members: int, epoch: int) -> None:
        self._n_members, self._epoch = n_members, epoch

    def next_epoch(self, epoch: int) -> int:
        return self._epoch if epoch < self._epoch else _NEVER

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        if loop.epoch == self._epoch:
            self.on_train_end(loop)

    def on_train_end(self, loop: TrainingLoop) -> None:
        if (n_starts := len(loop.engine) // self._n_members) > 1:
            objective = loop.mean_loss("train") + penalty(*_penalised_weights(loop.engine)).cpu().numpy()
            objective = np.where(np.isfinite(objective) & ~loop.diverged, objective, np.inf)
            best = objective.reshape(-1, n_starts).argmin(axis=1) + np.arange(self._n_members) * n_starts
            loop.load_member_state({name: values[best.tolist()] for name, values in loop.member_state().items()})


class EarlyStopping(Callback):
    """Stop a member after `patience` epochs without a better score, and end with the weights that had its best."""

    per_member = ("patience", "best_score", "best_epoch", "best_weights")

    def __init__(self, engine: Engine, patience: Array, score: Score, maximise: bool = False) -> None:
        self._sign = -1 if maximise else 1
        self.patience, self._score, self.best_weights = patience, score, engine.get_weights().clone()
        self.best_score, self.best_epoch = np.full(len(engine), np.inf), np.zeros(len(engine), dtype=np.int64)

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        score = self._sign * self._score(loop)
        improved = loop.running & (score < self.best_score)
        self.best_score[improved], self.best_epoch[improved] = score[improved], loop.epoch
        if loop.engine.device.type != "cpu":
            flags = torch.as_tensor(improved, device=loop.engine.device)[:, None]
            self.best_weights = torch.where(flags, loop.engine.get_weights(), self.best_weights)
        elif improved.any():  # Unlike torch, NumPy leaves no OpenMP threads spinning.
            self.best_weights.numpy()[improved] = loop.engine.get_weights().numpy()[improved]
        loop.mark_diverged(loop.running & ~np.isfinite(score))
        loop.running &= loop.epoch - self.best_epoch < self.patience

    def on_train_end(self, loop: TrainingLoop) -> None:
        loop.engine.set_weights(self.best_weights)


def held_out_loss(loop: TrainingLoop) -> Array:
    """Or the training loss if no rows are held out. Validation rows must not affect a fit."""
    return loop.mean_loss("held_out" if loop.table_batches.counts.held_out.any() else "train", loop.running)


class StepSchedulers(Callback):
    """Step a user's scheduler after each epoch. ReduceLROnPlateau is given the score."""

    def __init__(self, score: Score) -> None:
        self._score = score

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        assert isinstance(loop.engine, ModuleEngine)
        scores = cache(lambda: self._score(loop))
        for m in np.flatnonzero(loop.running):
            if isinstance(scheduler := loop.engine.learners[m].scheduler, ReduceLROnPlateau):
                scheduler.step(float(scores()[m]))
            elif scheduler:
                scheduler.step()


class GradientTolerance(Callback):
    """Stop a member when the norm of its objective's gradient, on all training rows, is below its tolerance."""

    per_member = ("tolerance",)

    def __init__(self, tolerance: Array) -> None:
        self.tolerance = tolerance

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        gradient = loop.engine.gradient(loop.table_batches.tables, loop.table_batches.rows("train"))
        add_penalty_gradient(gradient, *_penalised_weights(loop.engine))
        loop.running &= ~(gradient.norm(dim=1).cpu().numpy() < self.tolerance)


class WeightAveraging(Callback):
    """End with the mean of the weights over the last share of the epochs."""

    per_member = ("mean_weights",)

    def __init__(self, engine: Engine, epochs: int, share: float) -> None:
        self._first_epoch, self.mean_weights = epochs + 1 - ceil(share * epochs), engine.get_weights().clone()

    def next_epoch(self, epoch: int) -> int:
        return max(epoch + 1, self._first_epoch)

    def _blend(self, loop: TrainingLoop, share: float) -> None:
        weights = loop.engine.get_weights()
        if loop.engine.work.network is None:  # lerp would turn a mask's -inf into NaN.
            self.mean_weights = torch.where(weights.isinf(), weights, self.mean_weights.lerp(weights, share))
        else:
            self.mean_weights.lerp_(weights, share)

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        if loop.epoch >= self._first_epoch:
            self._blend(loop, 1 / (loop.epoch - self._first_epoch + 1))

    def on_train_end(self, loop: TrainingLoop) -> None:
        if loop.epoch >= self._first_epoch:
            # The final weights count for every epoch left, as they do if other members train on.
            self._blend(loop, (loop.epochs - loop.epoch) / (loop.epochs - self._first_epoch + 1))
            loop.engine.set_weights(self.mean_weights)


class DivergenceCheck(Callback):
    """A final loss 10,000 times that of the first weights, and of predicting 0, is divergence though it is finite."""

    per_member = ("first_loss",)

    def __init__(self, loop: TrainingLoop) -> None:
        self.first_loss = loop.mean_loss("train", most_rows=_PROBE_ROWS)

    def next_epoch(self, epoch: int) -> int:
        return _NEVER

    def on_train_end(self, loop: TrainingLoop) -> None:
        tables, counts = loop.table_batches.tables, loop.table_batches.counts.train.clip(max=_PROBE_ROWS)
        squares = np.square(tables.y[:, :_PROBE_ROWS].cpu().numpy(), dtype=np.float64).sum(axis=2).cumsum(axis=1)
        limit = _BLOW_UP * np.maximum(self.first_loss, squares[tables.source.cpu().numpy(), counts - 1] / counts)
        loop.mark_diverged(~(loop.mean_loss("train", most_rows=_PROBE_ROWS) <= limit + 1e-6))


def callbacks_for(
    fits: Sequence[FitConfig], loop: TrainingLoop, score: Score = held_out_loss, maximise: bool = False
) -> list[Callback]:
    """The callbacks that `fit` asks for. fits: one per restart of each member. score: for early stopping."""
    fit, engine, callbacks = fits[0], loop.engine, list[Callback]()
    if fit.restarts > 1:
        callbacks.append(Restarts(len(fits) // fit.restarts, fit.restart_epochs))
    if (own := engine.work.optimizer.own) and own.scheduler and own.scheduler_every == "epoch":
        callbacks.append(StepSchedulers(score))
    if fit.patience:
        callbacks.append(EarlyStopping(engine, np.array([one.patience for one in fits]), score, maximise))
    if any(one.grad_tol for one in fits):
        callbacks.append(GradientTolerance(np.array([one.grad_tol or 0.0 for one in fits])))
    if fit.average:
        callbacks.append(WeightAveraging(engine, fit.epochs, fit.average))
    if isinstance(engine.work.loss, RowLoss) and isinstance(loop.batches, TableBatches):
        callbacks.append(DivergenceCheck(loop))  # A user's loss has no known scale.
    return callbacks
