"""`Trainer.partial_fit`: one more epoch, on new rows. A call may hold a single row, so it reuses what it can."""

import math

import numpy as np
import torch
from torch import Tensor, distributed

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.errors import UserError
from fa_torch.training.callbacks import StepSchedulers
from fa_torch.training.engines.base import Engine, StateDict, Tables
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.engines.select import make_engine
from fa_torch.training.inputs import Batch
from fa_torch.training.loop import Batches, TrainingLoop
from fa_torch.training.schedules import Schedules
from fa_torch.training.trainer.bound_engine import BoundEngine, moved_to
from fa_torch.training.trainer.loader import Loader, LoaderBatches
from fa_torch.training.trainer.random_stream import RandomStream
from fa_torch.training.trainer.state import Data, TrainerState, why_module_only


class RowsInOrder:
    """The batches of one pass. Rows of the same shape can take the place of the last."""

    epochs_done = 0.0

    def __init__(self, tables: Tables, n_rows: int, fit: FitConfig, engine: Engine) -> None:
        self.engine, self._tables, self._device = engine, tables, tables.source.device
        size = n_rows if fit.batch_size == "full" else min(n_rows, fit.batch_size * fit.accumulate)
        rows = torch.arange(-(-n_rows // size) * size, dtype=torch.int32, device=self._device)
        rows[n_rows - (n_rows % size if n_rows % size < engine.work.fewest_rows else 0) :] = -1
        self._rows = rows.view(1, -1, size)
        self._lr = torch.full(self._rows.shape[:2], fit.lr, dtype=torch.float64, device=self._device)
        self._schedule = None if fit.schedule == "constant" else Schedules([fit], np.ones(1))
        if not isinstance(engine, ModuleEngine):
            self._tables = tables._replace(x=tables.x.clone(), y=tables.y.clone())

    def refill(self, data: Batch) -> bool:
        """False if they cannot be reused."""
        x, y = self._tables.x, self._tables.y
        if isinstance(self.engine, ModuleEngine) or (data.inputs.shape, data.targets.shape) != (
            x.shape[1:],
            y.shape[1:],
        ):
            return False
        x.copy_(data.inputs)
        y.copy_(data.targets)
        self.epochs_done = 0.0
        return True

    def train(self, engine: Engine, running: Array, until_epoch: int) -> bool:
        if self._schedule:
            steps = int(engine.steps) + np.arange(self._rows.shape[1])
            self._lr.copy_(torch.from_numpy(self._schedule.at(steps[None])))
        engine.train(self._tables, self._rows, self._lr)
        self.epochs_done = 1.0
        return True

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None: ...


class PartialFit:
    def __init__(self, state: TrainerState) -> None:
        self._state, self._fit = state, state.config.model_copy(update={"restarts": 1})
        self._rows: RowsInOrder | None = None

    def _engine(self, data: Data) -> BoundEngine:
        """The engine that trained last, or one that takes over its state."""
        state = self._state
        bound, loaded = state.bound, state.loaded
        # After restarts an engine draws from seeds of its own, which a copy of the Trainer would not.
        is_reusable = bound and not bound.engine.work.seeds
        if bound and is_reusable and (isinstance(bound.engine, ModuleEngine) or not why_module_only(data)):
            bound.read_model()
            return bound
        work = state.workload(data, [self._fit], weigh_work=False)
        if loaded is None and bound is None and isinstance(data, Loader) and not data.is_ours:
            state.random = RandomStream(state.seed)
        loaded = bound.engine.state_dict() if bound else loaded
        with moved_to(work.device, state.model, state.settings.loss):
            bound = BoundEngine(make_engine(work, state.settings.engine), state.settings.engine)
            if loaded:  # The model may have been changed since, so its own weights count.
                own = {name: values[:1] for name, values in loaded.items()}
                bound.engine.load_state_dict(own | {"weights": bound.engine.get_weights()})
        state.bound, state.loaded = bound, None
        return bound

    def _batches(self, data: Data, engine: Engine) -> Batches:
        if isinstance(data, Loader):
            return LoaderBatches(data, self._fit, engine.work.fewest_rows if data.is_ours else 1, self._state.epoch)
        if not (self._rows and self._rows.engine is engine and self._rows.refill(data)):
            self._rows = RowsInOrder(self._state.tables(data, engine), data.n_rows, self._fit, engine)
        return self._rows

    def run(self, data: Data, valid: Data | None, trainer: object) -> None:
        if self._fit.method == "exact" or self._fit.schedule == "cosine":
            raise UserError("partial_fit needs method sgd or adam, and a schedule other than cosine, which has an end.")
        state, bound = self._state, self._engine(data)
        work, in_place = bound.engine.work, isinstance(bound.engine, ModuleEngine)
        if work.network and not in_place and valid is None:  # The model itself is not called.
            return self._epoch(bound, data, valid, [], trainer)
        with moved_to(work.device, state.model, state.settings.loss), state.random.active(work.device):
            return self._epoch(bound, data, valid, state.copy_of_model() if in_place else [], trainer)

    def _epoch(self, bound: BoundEngine, data: Data, valid: Data | None, before: list[Tensor], trainer: object) -> None:
        state, settings, engine = self._state, self._state.settings, bound.engine
        loop = TrainingLoop(engine, self._batches(data, engine), epochs=1)
        while loop.batches.epochs_done < 1:
            loop.advance()
        trained, scores = engine.row_count.item(), {"loss": engine.take_training_loss().item()}
        if (trained and not math.isfinite(scores["loss"])) or not bound.is_finite():
            raise state.diverged(before)
        bound.write_model()
        if valid is not None:
            scores |= zip(settings.valid_names, state.validate(state.trained, valid, engine.work), strict=True)
        state.add_epoch(scores, log=not engine.work.data_parallel or distributed.get_rank() == 0)
        if settings.scheduler and settings.scheduler_every == "epoch":
            score = scores.get(settings.monitored(valid is not None), scores["loss"])
            StepSchedulers(lambda _: np.array([score])).on_epoch_end(loop)
        if settings.callbacks:
            state.call_back(trainer, bound)
