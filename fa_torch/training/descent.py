"""The one training loop, for a stack of one model or of thousands."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.compiled.streams import stream_keys
from fa_torch.compiled.threads import n_threads, spread
from fa_torch.config.fit import FitConfig
from fa_torch.training.batches import fill_batches, spans
from fa_torch.training.engines import make_learner
from fa_torch.training.layout import Network
from fa_torch.training.learner import Rule
from fa_torch.training.parallel import train_together
from fa_torch.training.schedules import Schedules

CURVE_POINTS = 100
# The members of a stack agree on these keys of `fit`. The others may differ.
SHARED_KEYS = ("method", "batch_size", "epochs", "shuffle", "restarts", "restart_epochs", "average")
_SLICE_SECONDS = 0.25
_PLANNED_ROWS = 2**22  # Row numbers written ahead at once.
_PROBE_ROWS = 512
_BLOW_UP = 1e4  # A final loss this many times that of doing nothing is divergence, though it is finite.


@dataclass(frozen=True)
class Problem:
    """G tables, each with its rows in the order: fitted, watched by patience, validated."""

    x: Array  # (G, N, D)
    y: Array  # (G, N, K)
    counts: Array  # (G, 3) rows of each kind.
    loss: int


@dataclass(frozen=True)
class Member:
    fit: FitConfig  # With its penalties as numbers.
    seed: int
    table: int = 0


class Descent:
    """Trains a stack a slice at a time. Where the slices end has no effect on the result."""

    def __init__(
        self,
        model: Network | nn.Module,
        starts: torch.Tensor,
        problem: Problem,
        members: Sequence[Member],
        device: torch.device,
        precision: str,
        together: bool = False,
    ) -> None:
        """starts: (M restarts, P), each member's starts side by side. together: share batches among ranks."""
        self._model, self._problem, self._device, self._precision = model, problem, device, precision
        self._members, self._together, self.fit = members, together, members[0].fit
        self._assemble(starts, self.fit.restarts)
        most = int(problem.counts[:, 0].max())
        self._batch = most if self.fit.batch_size == "full" else min(most, self.fit.batch_size)
        self._per_epoch = -(-most // self._batch)
        self._plan()
        self.step = 0
        self.points = np.unique(np.linspace(0, self.fit.epochs, CURVE_POINTS + 1)[1:].round().clip(1)).astype(int)
        count = len(starts)
        self.book: State = {  # What is known of each member.
            "running": np.ones(count, dtype=bool),
            "diverged": np.zeros(count, dtype=bool),
            "epochs": np.zeros(count, dtype=np.int64),
            "best_loss": np.full(count, np.inf),
            "best_epoch": np.zeros(count, dtype=np.int64),
            "first_loss": self._probe(),
            "train": np.full((count, len(self.points)), np.nan),
            "valid": np.full((count, len(self.points)), np.nan),
        }
        if isinstance(model, Network) and model == Network((1, 1)):  # Two weights: their path can be drawn.
            self.book["path"] = np.repeat(self._line()[:, None], len(self.points) + 1, axis=1)
        keeps = self.fit.average > 0 or self._patience.any()
        self._kept = self.learner.weights[:, : None if keeps else 0].clone()  # The best, or the late mean.

    def _assemble(self, weights: torch.Tensor, copies: int) -> None:
        self._copies = copies
        members = [member for member in self._members for _ in range(copies)]
        self._fits, seeds = [member.fit for member in members], [member.seed for member in members]
        rule = Rule.of(self._problem.loss, self._fits, seeds)
        source = np.array([member.table for member in members])
        self.learner = make_learner(self._model, weights, rule, self._device, self._precision)
        self.tables = self.learner.tables(self._problem.x, self._problem.y, source)
        self.counts = self._problem.counts[source]
        self._keys = stream_keys(seeds, "order")
        self._patience = np.array([fit.patience or 0 for fit in self._fits])
        self._tolerance = np.array([fit.grad_tol or 0.0 for fit in self._fits])
        self._spans: dict[int, Array] = {}

    def _plan(self) -> None:
        own_steps = (self.counts[:, 0] + self._batch - self.learner.fewest_rows) // self._batch
        self._schedules = Schedules(self._fits, own_steps * self.fit.epochs)
        work = len(self.learner) * self._batch * self.learner.row_seconds + self.learner.step_seconds
        self._step_seconds = work if self._together else work / n_threads()  # Ranks must slice alike.

    def rows(self, kind: int) -> Array:
        """Each member's fitted (0), watched (1) or validated (2) rows."""
        if kind not in self._spans:
            self._spans[kind] = spans(self.counts[:, :kind].sum(axis=1), self.counts[:, kind])
        return self._spans[kind]

    def _probe(self) -> Array:
        return self.learner.score(self.tables, spans(0 * self.counts[:, 0], self.counts[:, 0].clip(max=_PROBE_ROWS)))

    def _line(self) -> Array:
        views = self.learner.layout.views(self.learner.weights)
        return torch.cat([view.reshape(len(view), 1) for view in views], dim=1).double().cpu().numpy()

    def _score(self, kind: int, members: Array) -> Array:
        return self.learner.score(self.tables, np.where(members[:, None], self.rows(kind), -1))

    @property
    def progress(self) -> float:
        return self.step / (self.fit.epochs * self._per_epoch)

    @property
    def points_reached(self) -> int:
        """How many points of the curves are final. None is, until the best start is known."""
        return 0 if self._copies > 1 else int(np.searchsorted(self.points, self.step // self._per_epoch, "right"))

    def advance(self) -> None:
        """Train for a fraction of a second."""
        budget = _SLICE_SECONDS
        while budget > 0 and self.progress < 1:
            pause = self._next_pause() * self._per_epoch
            affordable = min(_SLICE_SECONDS / self._step_seconds, _PLANNED_ROWS / (len(self.learner) * self._batch))
            count = min(pause - self.step, max(1, int(affordable)))
            self._train(count)
            budget -= count * self._step_seconds + 1e-4
            if self.step == pause:
                with np.errstate(invalid="ignore"):
                    self._review(pause // self._per_epoch)

    def _averaged_from(self) -> int:
        """The first epoch whose weights enter the mean."""
        return self.fit.epochs + 1 - int(np.ceil(self.fit.average * self.fit.epochs))

    def _next_pause(self) -> int:
        """The next epoch after which something must be looked at."""
        epoch = self.step // self._per_epoch + 1
        if self._patience.any() or self._tolerance.any() or self._copies > 1:
            return epoch
        return min(int(self.points[np.searchsorted(self.points, epoch)]), max(epoch, self._averaged_from()))

    def _train(self, count: int) -> None:
        rows = np.empty((len(self.learner), count, self._batch), dtype=np.int32)
        own_step = np.empty(rows.shape[:2], dtype=np.int64)
        counts = self.counts[:, 0] * self.book["running"]
        plan = counts, self._keys, self.fit.shuffle, self.step, self._per_epoch, self.learner.fewest_rows
        spread(lambda a, b: fill_batches(a, b, *plan, rows, own_step), len(rows), rows.size * 3e-9)
        if self._together:
            train_together(self.learner, self.tables, rows, self._schedules.at(own_step))
        else:
            self.learner.train(self.tables, rows, self._schedules.at(own_step))
        self.step += count

    def _review(self, epoch: int) -> None:
        book = self.book
        book["epochs"][book["running"]] = epoch
        point = int(np.searchsorted(self.points, epoch))
        if self.points[point] == epoch:
            self._record(point)
        if self._patience.any():
            self._watch(epoch)
        if self._tolerance.any():
            gradient = self.learner.gradient(self.tables, self.rows(0))[0] + self.learner.penalty()[1]
            book["running"] &= ~(gradient.norm(dim=1).cpu().numpy() < self._tolerance)
        if epoch >= self._averaged_from():
            self._kept.lerp_(self.learner.weights, 1 / (epoch - self._averaged_from() + 1))
        if self._copies > 1 and epoch == min(self.fit.restart_epochs, self.fit.epochs):
            self._keep_best_starts()
        if self._copies == 1 and (epoch == self.fit.epochs or not self.book["running"].any()):
            self._finish(epoch)

    def _record(self, point: int) -> None:
        book = self.book
        trained = self.learner.totals[:, 1].cpu().numpy() > 0
        book["train"][:, point] = self.learner.take_losses()
        book["diverged"] |= trained & ~np.isfinite(book["train"][:, point])
        book["running"] &= ~book["diverged"]
        if self.counts[:, 2].any():
            book["valid"][:, point] = self._score(2, trained)
        if "path" in book:
            book["path"][:, point + 1 :] = self._line()[:, None]
        if point > 0:  # A member that has stopped holds its last value, so that means over members do not jump.
            stopped = ~book["running"] & ~book["diverged"]
            for name in ("train", "valid"):
                gap = stopped & np.isnan(book[name][:, point])
                book[name][gap, point] = book[name][gap, point - 1]

    def _watch(self, epoch: int) -> None:
        book, loss = self.book, self._score(1, self.book["running"])
        improved = book["running"] & (loss < book["best_loss"])
        book["best_loss"][improved], book["best_epoch"][improved] = loss[improved], epoch
        if self._device.type == "cpu":  # NumPy wakes no OpenMP threads to spin beside the kernels.
            self._kept.numpy()[improved] = self.learner.weights.numpy()[improved]
        else:
            flags = torch.as_tensor(improved, device=self._device)[:, None]
            self._kept = torch.where(flags, self.learner.weights, self._kept)
        book["diverged"] |= book["running"] & ~np.isfinite(loss)
        book["running"] &= ~book["diverged"] & (epoch - book["best_epoch"] < self._patience)

    def _keep_best_starts(self) -> None:
        """Carry on with the start that has the lowest objective on the member's fitted rows."""
        objective = self.learner.score(self.tables, self.rows(0)) + self.learner.penalty()[0].cpu().numpy()
        objective = np.where(np.isfinite(objective) & ~self.book["diverged"], objective, np.inf)
        best = objective.reshape(-1, self._copies).argmin(axis=1) + np.arange(len(self._members)) * self._copies
        old = self.learner.state()
        self._assemble(torch.from_numpy(old["store"][0, best]), 1)
        self._plan()
        self.learner.restore(
            {"store": old["store"][:, best], "steps": old["steps"][best], "totals": old["totals"][best]}
        )
        self.book = {name: values[best] for name, values in self.book.items()}
        self._kept = self._kept[torch.as_tensor(best, device=self._device)]

    def _finish(self, epoch: int) -> None:
        for point in np.flatnonzero(self.points > epoch):
            self._record(int(point))
        self.step = self.fit.epochs * self._per_epoch
        if self._patience.any():
            self.learner.weights.copy_(self._kept)
        elif self.fit.average > 0 and epoch >= self._averaged_from():
            # Had other members kept the stack going, the last weights would have filled the other epochs.
            left = (self.fit.epochs - epoch) / (self.fit.epochs - self._averaged_from() + 1)
            self.learner.weights.copy_(self._kept.lerp(self.learner.weights, left))
        fitted = [
            y[: min(count, _PROBE_ROWS)] for y, count in zip(self._problem.y, self._problem.counts[:, 0], strict=True)
        ]
        idle = np.array([np.square(y, dtype=np.float64).sum(axis=1).mean() for y in fitted])
        limit = _BLOW_UP * np.maximum(self.book["first_loss"], idle[[member.table for member in self._members]])
        self.book["diverged"] |= ~(self._probe() <= limit + 1e-6)

    def state(self) -> State:
        own = {"step": np.array([self.step]), "kept": self._kept.cpu().numpy()}
        return own | nest("book", self.book) | nest("learner", self.learner.state())

    def restore(self, state: State) -> None:
        if len(state["kept"]) != len(self.learner):  # The best starts had been chosen.
            self._assemble(torch.tensor(state["learner/store"][0]), 1)
            self._plan()
        self.learner.restore(unnest("learner", state))
        self.step, self._kept = int(state["step"][0]), torch.tensor(state["kept"], device=self._device)
        self.book = {name: values.copy() for name, values in unnest("book", state).items()}
