"""`Trainer.fit`: set up an engine, batches and callbacks, resume if there is a state, and run the loop."""

import copy
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from fa_torch.arrays import Array
from fa_torch.data.splits import Strata
from fa_torch.errors import UserError
from fa_torch.jit.threads import one_core
from fa_torch.solvers.chunks import is_small
from fa_torch.solvers.direct import fit_layer
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.training.batches import RowCounts, TableBatches
from fa_torch.training.callbacks import callbacks_for, curve_epochs
from fa_torch.training.engines.base import Engine, Workload
from fa_torch.training.engines.select import make_engine
from fa_torch.training.inputs import Batch, map_tensors
from fa_torch.training.loop import Batches, Callback, TrainingLoop
from fa_torch.training.optimizers import OptimizerSpec
from fa_torch.training.trainer.bound_engine import BoundEngine, moved_to
from fa_torch.training.trainer.folder import TrainerFolder, describe_call
from fa_torch.training.trainer.history import History, validate
from fa_torch.training.trainer.loader import Loader, LoaderBatches
from fa_torch.training.trainer.progress import progress_bar
from fa_torch.training.trainer.random_stream import RandomStream
from fa_torch.training.trainer.state import Data, TrainerState

_WITHIN_EPOCH_SECONDS = 30.0  # Between checkpoints of a long epoch.


def fit_exactly(state: TrainerState, data: Batch, valid: Data | None) -> None:
    settings, layer = state.settings, next(part for part in state.trained.modules() if isinstance(part, nn.Linear))
    classify = settings.loss_name == "cross_entropy"
    if classify and data.weights is not None:
        raise UserError("An exact fit takes weights only for regression. Give lr, to train by gradient descent.")
    x, y, weights = map_tensors(lambda own: own.cpu().numpy(), (data.inputs, data.targets, data.weights))
    with one_core(is_small(len(x), layer.in_features, layer.out_features)):
        fit_layer(layer, x, y, classify, state.config, state.wanted_device, weights)
    state.bound, state.loaded, state.past_epochs = None, None, {"epoch": [], "loss": []}
    if valid is not None or state.folder:
        rows = data._replace(inputs=data.inputs.to(layer.weight.dtype))
        work = Workload(settings.engine_loss(), OptimizerSpec.of([]), layer.weight.device)
        scores = {"loss": validate(layer, rows, 2**16, work, {})[0]}
        if valid is not None:
            scores |= zip(settings.valid_names, state.validate(layer, valid, work), strict=True)
        state.add_epoch(scores)


class UserCallbacks(Callback):
    def __init__(self, state: TrainerState, bound: BoundEngine, trainer: object) -> None:
        self._state, self._bound, self._trainer = state, bound, trainer

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        self._bound.use(loop.engine)
        if not loop.diverged.all() and self._state.call_back(self._trainer, self._bound):
            loop.running[:] = False
        loop.engine = self._bound.engine


class GradientFit:
    """One call of `fit`."""

    def __init__(self, state: TrainerState, data: Data, valid: Data | None) -> None:
        self._state, self._data, self._valid, self._n_held_out = state, data, valid, 0
        settings, fit = state.settings, state.config
        if isinstance(data, Loader) and (fit.restarts > 1 or fit.grad_tol or fit.method == "exact"):
            raise UserError("restarts, grad_tol and method: exact need tensors, not a Dataset or a DataLoader.")
        if fit.patience and valid is None and settings.monitored(True) != "loss":
            self._hold_out()
        if settings.metrics and self._valid is None:
            raise UserError("metrics are computed on validation rows. Pass valid=.")
        if isinstance(data, Batch) and state.is_linear and settings.loss_name == "cross_entropy":
            l1, l2 = fit.penalties(data.n_rows - self._n_held_out, linear_classifier=settings.optimizer is None)
            fit = fit.model_copy(update={"l1": l1, "l2": l2})
        self._fits = [fit] * fit.restarts
        self._work = state.workload(self._data, self._fits, weigh_work=True)
        self._ranks = (
            Ranks(distributed.get_rank(), distributed.get_world_size()) if self._work.data_parallel else Ranks()
        )

    def _hold_out(self) -> None:
        """Put the early-stopping rows last."""
        state, data = self._state, self._data
        if isinstance(data, Loader):
            raise UserError("With a Dataset or a DataLoader, patience needs valid=, or else monitor='loss'.")
        labels = data.targets[:, 0].cpu().numpy() if state.settings.loss_name == "cross_entropy" else None
        held = Strata(data.n_rows, labels).hold_out(
            np.arange(data.n_rows), state.config.patience_fraction, state.seed or 0, "patience", "patience_fraction"
        )
        self._data, self._n_held_out = data.take(torch.from_numpy(np.argsort(held, kind="stable"))), int(held.sum())
        self._valid = self._data.take(slice(-self._n_held_out, None))

    def _batches(self, engine: Engine) -> Batches:
        data, fits, fewest_rows = self._data, self._fits, self._work.fewest_rows
        if isinstance(data, Loader):
            return LoaderBatches(data, fits[0], fewest_rows if data.is_ours else 1)
        counts = np.array([[data.n_rows - self._n_held_out], [self._n_held_out], [0]]).repeat(len(fits), axis=1)
        seeds = [self._state.seed or 0] * len(fits)
        return TableBatches(self._state.tables(data, engine), RowCounts(*counts), fits, seeds, fewest_rows)

    def _history(self, bound: BoundEngine) -> History:
        state, valid = self._state, self._valid

        def scores(loop: TrainingLoop) -> Array:
            assert valid is not None
            if self._n_held_out and not state.settings.metrics:
                return loop.mean_loss("held_out", loop.running)[:, None]
            bound.use(loop.engine)
            return np.array([state.validate(bound.member(m), valid, self._work) for m in range(len(loop.engine))])

        if valid is not None:
            return History(len(self._fits), state.settings.valid_names, scores)
        # An accelerated engine takes a small epoch in less time than a pause would cost.
        every = state.settings.callbacks or state.folder or state.config.patience or bound.engine.name == "module"
        return History(len(self._fits), [], None, None if every else curve_epochs(state.config.epochs))

    def _callbacks(self, loop: TrainingLoop, history: History) -> list[Callback]:
        settings = self._state.settings
        if (name := settings.monitored(self._valid is not None)) not in history.names:
            raise UserError(f"monitor: {name} needs validation rows. Pass valid=.")
        maximise = settings.monitor_mode == "max"

        def score(_: TrainingLoop) -> Array:
            """A loss that is NaN marks divergence. A metric that is NaN is only undefined, and counts as the worst."""
            latest = history.latest(name)
            return (
                latest if name in ("loss", "valid_loss") else np.nan_to_num(latest, nan=-1e300 if maximise else 1e300)
            )

        return [history, *callbacks_for(self._fits, loop, score, maximise)]

    def run(self, trainer: object) -> None:
        state, device = self._state, self._work.device
        before, state.bound = state.copy_of_model("cpu"), None
        with moved_to(device, state.model, state.settings.loss), ExitStack() as held:
            bound = BoundEngine(make_engine(self._work, state.settings.engine), state.settings.engine)
            loop = TrainingLoop(bound.engine, self._batches(bound.engine), state.config.epochs)
            history = self._history(bound)
            loop.callbacks = self._callbacks(loop, history)
            if state.settings.callbacks:
                loop.callbacks.append(UserCallbacks(state, bound, trainer))
            folder = self._open_folder(state.folder, bound.engine, held) if state.folder else None
            self._resume(loop)
            state.bound, state.fitting = bound, (loop, history)
            try:
                with state.random.active(device):
                    last_epoch = self._run_loop(loop, history, bound, folder)
            except KeyboardInterrupt:  # The model keeps what it has learned, whichever engine was training it.
                bound.write_model()
                raise
            finally:
                state.fitting, state.past_epochs = None, history.columns()
            if loop.diverged[0] or not bound.is_finite():
                raise state.diverged(before)
            bound.write_model()
            if folder:
                folder.save(last_epoch | {"model": state.model.state_dict()})

    def _open_folder(self, folder: TrainerFolder, engine: Engine, held: ExitStack) -> TrainerFolder | None:
        """Load its checkpoint, if it has one. Only the first rank is given the folder, to write to."""
        call = describe_call(self._state.config, self._state.seed, engine, self._data, self._valid)
        if saved := self._ranks.from_main(lambda: held.enter_context(folder.opened(call))):
            self._state.load_state_dict(saved)
        return folder if self._ranks.is_main else None

    def _resume(self, loop: TrainingLoop) -> None:
        """Go on from a state that was saved within a fit, or else start afresh."""
        state, loaded = self._state, self._state.loaded
        state.loaded = None
        if loaded is None or "running" not in loaded:
            has_own_loader = isinstance(self._data, Loader) and not self._data.is_ours
            state.random = RandomStream(state.seed if has_own_loader else state.seed or 0)
            return
        loop.load_state_dict(loaded)
        if loop.epoch > loop.epochs:
            raise UserError(f"epochs: {loop.epochs} is fewer than the {loop.epoch} that were trained before. Raise it.")
        for loader in (self._data, self._valid) if loop.epoch else ():
            if isinstance(loader, Loader):
                loader.start_workers()

    def _run_loop(
        self, loop: TrainingLoop, history: History, bound: BoundEngine, folder: TrainerFolder | None
    ) -> dict[str, Any]:
        """With a folder, returns the state after the last epoch, from which more epochs could go on."""
        state, saved_at, last_epoch = self._state, time.monotonic(), dict[str, Any]()

        def describe() -> str:
            scores = (f"{name} {history.latest(name)[0]:.4g}" for name in history.names[1:] if history.records.size)
            return "  ".join([f"epoch {loop.epoch}/{loop.epochs}", *scores])

        with progress_bar(state.settings.progress if self._ranks.is_main else False) as show:
            while not loop.finished:
                bound.use(loop.engine)
                if folder and loop.batches.epochs_done and not loop.diverged.all():
                    folder.log(history.columns())
                    within = _WITHIN_EPOCH_SECONDS if loop.batches.epochs_done % 1 else 0
                    if loop.epoch == loop.epochs or not loop.running.any():
                        last_epoch = copy.deepcopy(state.state_dict())
                    elif time.monotonic() - saved_at >= max(within, state.settings.checkpoint_seconds):
                        folder.save(state.state_dict())
                        saved_at = time.monotonic()
                loop.advance()
                show(loop.progress, describe)
        bound.use(loop.engine)
        return last_epoch
