"""What a Trainer does in `fit` and `partial_fit`: it sets up an engine, batches and callbacks, and runs the loop."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.utils.data import Dataset, TensorDataset

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.data.splits import Strata
from fa_torch.devices import choose_device
from fa_torch.errors import UserError
from fa_torch.jit.threads import one_core
from fa_torch.models.description import Network, as_network, has_hooks
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import reinitialised
from fa_torch.models.networks import Polynomial
from fa_torch.solvers.chunks import is_small
from fa_torch.solvers.direct import fit_layer
from fa_torch.study.cluster.ranks import Ranks, join
from fa_torch.training.batches import RowCounts, TableBatches
from fa_torch.training.callbacks import StepSchedulers, callbacks_for, curve_epochs
from fa_torch.training.engines.base import Engine, StateDict, Tables, Workload
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.engines.select import make_engine
from fa_torch.training.inputs import Batch, fingerprint, map_tensors
from fa_torch.training.loop import Batches, Callback, TrainingLoop
from fa_torch.training.optimizers import OptimizerSpec
from fa_torch.training.size import TrainingSize
from fa_torch.training.trainer.bound_engine import BoundEngine, moved_to
from fa_torch.training.trainer.data import DataReader, is_loader
from fa_torch.training.trainer.folder import FORMAT, TrainerFolder, describe_call
from fa_torch.training.trainer.history import History, validate
from fa_torch.training.trainer.loader import Loader, LoaderBatches, from_all_ranks
from fa_torch.training.trainer.progress import progress_bar
from fa_torch.training.trainer.random_stream import RandomStream
from fa_torch.training.trainer.settings import TrainerSettings

Data = Batch | Loader
_WITHIN_EPOCH_SECONDS = 30.0  # Between checkpoints of a long epoch.
_NETWORK_DTYPES = (torch.float32, torch.float64)
_VALID_BATCHES = 8  # Without gradients, this many training batches fit in the memory of one.


class AfterEpoch(Callback):
    def __init__(self, function: Callable[[TrainingLoop], None]) -> None:
        self._function = function

    def on_epoch_end(self, loop: TrainingLoop) -> None:
        self._function(loop)


class TrainerRun:
    def __init__(
        self, model: nn.Module, settings: TrainerSettings, device: str | torch.device, seed: int | None
    ) -> None:
        self.model, self.settings, self._wanted_device, self._seed = model, settings, device, seed
        self.config = settings.fit_config()
        # A polynomial's terms are computed once, which leaves a linear model to train.
        plain = type(model).forward is Polynomial.forward and not has_hooks(model)
        self._trained = model.get_submodule("linear") if plain else model
        network = as_network(self._trained)
        self._is_linear = network is not None and len(network.sizes) == 2
        may_be_exact = self._is_linear and not settings.needs_descent
        if self.config.method == "exact" and not may_be_exact:
            raise UserError(
                "method: exact fits only linear and polynomial models, with a loss by name and no optimizer, "
                "scheduler or callbacks. Use adam or sgd."
            )
        self._is_exact = self.config.method == "exact" or (may_be_exact and settings.fit_keys.keys() <= {"l1", "l2"})
        self.reader = DataReader(model, self._trained, settings.loss_name, network is not None)
        self._in_order = self.config.model_copy(update={"shuffle": False, "restarts": 1})
        self._folder = None if settings.out is None else TrainerFolder(Path(settings.out).expanduser())
        self._history: dict[str, list[float]] = {"epoch": [], "loss": []}
        self._random = RandomStream(seed or 0)
        self._bound: BoundEngine | None = None
        self._fitting: tuple[TrainingLoop, History] | None = None
        self._loaded: StateDict | None = None  # An engine's or a loop's state that is yet to be taken up.

    @property
    def engine(self) -> Engine | None:
        return self._fitting[0].engine if self._fitting else self._bound.engine if self._bound else None

    def history(self) -> dict[str, list[float]]:
        return self._fitting[1].columns() if self._fitting else self._history

    @property
    def epoch(self) -> int:
        return self._fitting[0].epoch if self._fitting else int(sum(self._history["epoch"][-1:]))

    def state_dict(self) -> dict[str, Any]:
        if self._fitting and self._bound:
            self._bound.write_model()
        source = self._fitting[0] if self._fitting else self.engine
        loss = self.settings.loss
        return {
            "format": FORMAT,
            "model": self.model.state_dict(),
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else {},
            "training": source.state_dict() if source else self._loaded,
            "history": self.history(),
            "random": self._random.states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not _is_lazy(self.model) or state["training"]:
            self.model.load_state_dict(state["model"])
        if isinstance(self.settings.loss, nn.Module):
            self.settings.loss.load_state_dict(state["loss"])
        self._bound, self._loaded, self._history = None, state["training"], state["history"]
        self._random = RandomStream(self._seed or 0, state["random"])

    def read(self, x: Any, y: Any, weights: Any, valid: Any, partial: bool = False) -> tuple[Data, Data | None]:
        fit, first = self.config, next(self.model.parameters())
        is_exact = self._is_exact and not partial and (y is not None or type(x) is TensorDataset)
        real = torch.float64 if is_exact else first.dtype
        data = self.reader.read(x, y, weights, real, batch_size=fit.batch_size, shuffle=fit.shuffle and not partial)
        if isinstance(data, Loader) and not isinstance(x, Dataset):
            if idle := self.settings.fit_keys.keys() & {"batch_size", "shuffle"}:
                raise UserError(
                    f"{min(idle)} would not be used, because the DataLoader makes the batches. Set it there."
                )
            if data.is_once_only and fit.epochs > 1 and not partial:
                raise UserError("An iterator can be read only once. Set epochs=1, or pass a DataLoader or a list.")
        if valid is None:
            return data, None
        is_rows = isinstance(valid, tuple | list) and not is_loader(valid)
        if is_rows and len(valid) not in (2, 3):
            raise UserError("valid should be (x, y), (x, y, weights), a Dataset or a DataLoader.")
        x, y, weights = (*valid, None)[:3] if is_rows else (valid, None, None)
        return data, self.reader.read(x, y, weights, first.dtype, batch_size=fit.batch_size, shuffle=False)

    def _device(self, data: Data | None, network: Network | None, n_starts: int = 1) -> torch.device:
        """With auto a model trains where it is, unless it has much to do on rows that are all at hand."""
        own, settings = next(self.model.parameters()).device, self.settings
        if self._wanted_device != "auto":
            return choose_device(self._wanted_device)
        may_hold_tensors = settings.loss_name is None or settings.callbacks  # A user's code, and on the CPU.
        if own.type != "cpu" or not isinstance(data, Batch) or may_hold_tensors or settings.engine == "numba":
            return own
        size = TrainingSize(self.config, data.n_rows, n_starts, settings.arithmetic(self.model))
        if network and not settings.needs_descent:
            return choose_device("auto", size.of_network(network))
        work = None if settings.metrics else size.of_module(self._trained, data.take(slice(2)).inputs)
        return choose_device("auto", work) if work else own

    def _workload(self, data: Data, fits: list[FitConfig], weigh_work: bool) -> Workload:
        settings, seed, modules = self.settings, self._seed or 0, [self._trained]
        example = data.take(slice(2)) if isinstance(data, Batch) else None
        if isinstance(data, Loader) and (data.is_ours or _is_lazy(self.model)):
            example = data.peek()
        if example and _is_lazy(self.model):
            self.reader.initialise_model(example.inputs)
        network = as_network(self._trained) if next(self.model.parameters()).dtype in _NETWORK_DTYPES else None
        for start in range(1, len(fits)):
            drawn = network and torch.from_numpy(network.initial(seed, start)).to(next(self.model.parameters()))
            modules.append(network.module(drawn) if network else reinitialised(self._trained, seed, start))  # type: ignore[arg-type]
        device = self._device(data if weigh_work else None, network, len(fits))
        shared = settings.distributed and (distributed.is_initialized() or join(device.type).size > 1)
        return Workload(
            settings.engine_loss(),
            OptimizerSpec.of(fits, settings.torch_optimizer()),
            device,
            settings.arithmetic(self.model),
            network,
            modules=modules,
            example=example,
            seeds=[seed] * len(fits) if len(fits) > 1 else (),
            data_parallel=shared and distributed.get_world_size() > 1,
            accumulated_rows=fits[0].accumulated_rows,
            module_only=_why_module_only(data),
        )

    def _batches(self, data: Data, fits: list[FitConfig], engine: Engine, n_held_out: int = 0) -> Batches:
        work, count = engine.work, len(fits)
        if isinstance(data, Loader):
            return LoaderBatches(data, fits[0], work.fewest_rows if data.is_ours else 1)
        if work.data_parallel and len(set(from_all_ranks(fingerprint(data)))) > 1:
            raise UserError(
                "The ranks were given different rows. Give each the same, or a DataLoader with its own share; "
                "or to train a separate model in each, set distributed=False."
            )
        stays = isinstance(engine, ModuleEngine)  # It moves a batch at a time.
        x, y, weights = map_tensors(
            lambda values: values[None] if stays else values[None].to(work.device),
            (data.inputs, data.targets, data.weights),
        )
        source = torch.zeros(count, dtype=torch.int64, device="cpu" if stays else work.device)
        counts = RowCounts(*np.array([[data.n_rows - n_held_out], [n_held_out], [0]]).repeat(count, axis=1))
        seeds = [self._seed or 0] * count
        return TableBatches(Tables(x, y, source, weights), counts, fits, seeds, work.fewest_rows, int(engine.steps[0]))

    def _hold_out(self, data: Batch) -> tuple[Batch, int]:
        """With the rows that patience watches put last, and their number."""
        labels = data.targets[:, 0].cpu().numpy() if self.settings.loss_name == "cross_entropy" else None
        held = Strata(data.n_rows, labels).hold_out(
            np.arange(data.n_rows), self.config.patience_fraction, self._seed or 0, "patience", "patience_fraction"
        )
        return data.take(torch.from_numpy(np.argsort(held, kind="stable"))), int(held.sum())

    def _validate(self, module: nn.Module, valid: Data, work: Workload) -> list[float]:
        size = 2**62 if self.config.batch_size == "full" else max(256, _VALID_BATCHES * self.config.batch_size)
        return validate(module, valid, size, work, self.settings.metrics)

    def _make_history(self, bound: BoundEngine, valid: Data | None, is_held_out: bool) -> History:
        def scores(loop: TrainingLoop) -> Array:
            assert valid is not None
            if is_held_out and not self.settings.metrics:
                return loop.mean_loss("held_out", loop.running)[:, None]
            bound.use(loop.engine)
            members = range(len(loop.engine))
            return np.array([self._validate(bound.member(m), valid, loop.engine.work) for m in members])

        if valid is not None:
            return History(len(bound.engine), self.settings.valid_names, scores)
        # An accelerated engine takes a small epoch in less time than a pause would cost.
        watched = self.settings.callbacks or self._folder or self.config.patience
        every = watched or isinstance(bound.engine, ModuleEngine)
        return History(len(bound.engine), [], None, None if every else curve_epochs(self.config.epochs))

    def _score(self, history: History, has_valid: bool) -> Callable[[TrainingLoop], Array]:
        if (name := self.settings.monitored(has_valid)) not in history.names:
            raise UserError(f"monitor: {name} needs validation rows. Pass valid=.")
        worst = -1e300 if self.settings.monitor_mode == "max" else 1e300  # Of a metric that is undefined.
        is_loss = name in ("loss", "valid_loss")
        return lambda _: history.latest(name) if is_loss else np.nan_to_num(history.latest(name), nan=worst)

    def _call_back(self, trainer: object, bound: BoundEngine) -> bool:
        """Returns whether a callback, on any rank, asks to stop."""
        bound.write_model()
        answers = [callback(trainer) for callback in self.settings.callbacks]
        bound.read_model()
        stop = any(isinstance(answer, bool | np.bool_ | torch.Tensor) and answer for answer in answers)
        return any(from_all_ranks(stop)) if bound.engine.work.data_parallel else stop

    @contextmanager
    def _restored_on_divergence(self, needed: bool, device: str | None) -> Iterator[None]:
        """device: where the copy of the weights is kept, if not beside them."""
        saved = (
            [own.detach().to(device or own.device, copy=True) for own in module_tensors(self.model)] if needed else []
        )
        try:
            yield
        except FloatingPointError:
            for tensor, before in zip(module_tensors(self.model), saved, strict=False):
                tensor.data = before.to(tensor.device) if tensor.shape != before.shape else tensor.data.copy_(before)
            self._bound = None
            lower = "Lower your optimiser's lr" if self.settings.optimizer else f"Lower lr from {self.config.lr:g}"
            raise UserError(f"Training diverged, and the model is unchanged. {lower}, or scale the data.") from None

    def _fit_exactly(self, data: Batch, valid: Data | None) -> None:
        layer = next(part for part in self._trained.modules() if isinstance(part, nn.Linear))
        classify = self.settings.loss_name == "cross_entropy"
        if classify and data.weights is not None:
            raise UserError("An exact fit takes weights only for regression. Give lr, to train by gradient descent.")
        x, y, weights = map_tensors(lambda own: own.cpu().numpy(), (data.inputs, data.targets, data.weights))
        with one_core(is_small(len(x), layer.in_features, layer.out_features)):
            fit_layer(layer, x, y, classify, self.config, self._wanted_device, weights)
        self._history = {"epoch": [], "loss": []}
        if valid is not None or self._folder:
            rows = data._replace(inputs=data.inputs.to(layer.weight.dtype))
            work = Workload(self.settings.engine_loss(), OptimizerSpec.of([]), layer.weight.device)
            scores = {"loss": validate(layer, rows, 2**16, work, {})[0]}
            if valid is not None:
                scores |= zip(self.settings.valid_names, self._validate(layer, valid, work), strict=True)
            self._add_epoch(scores)

    def _add_epoch(self, scores: dict[str, float], log: bool = True) -> None:
        scores, count = scores | {"epoch": self.epoch + 1}, len(self._history["epoch"])
        for name in dict.fromkeys([*self._history, *scores]):
            if name not in self._history:
                self._history[name] = [np.nan] * count
            self._history[name].append(scores.get(name, np.nan))
        if self._folder and log:
            self._folder.log(self._history)

    def fit(self, data: Data, valid: Data | None, trainer: object) -> None:
        settings, fit, n_held_out, self._bound = self.settings, self.config, 0, None
        if self._is_exact and isinstance(data, Batch):
            self._loaded = None
            return self._fit_exactly(data, valid)
        if isinstance(data, Loader) and (fit.restarts > 1 or fit.grad_tol or fit.method == "exact"):
            raise UserError(
                "restarts, grad_tol and method: exact need the rows as tensors, not a Dataset or DataLoader."
            )
        if fit.patience and valid is None and settings.monitored(True) != "loss":
            if isinstance(data, Loader):
                raise UserError("With a Dataset or a DataLoader, patience needs valid=, or else monitor='loss'.")
            data, n_held_out = self._hold_out(data)
            valid = data.take(slice(-n_held_out, None))
        if settings.metrics and valid is None:
            raise UserError("metrics are computed on validation rows. Pass valid=.")
        if isinstance(data, Batch) and self._is_linear and settings.loss_name == "cross_entropy":
            l1, l2 = fit.penalties(data.n_rows - n_held_out, linear_classifier=settings.optimizer is None)
            fit = fit.model_copy(update={"l1": l1, "l2": l2})
        fits = [fit] * fit.restarts
        work = self._workload(data, fits, weigh_work=True)
        with ExitStack() as stack:
            stack.enter_context(moved_to(work.device, self.model, settings.loss))
            stack.enter_context(self._restored_on_divergence(True, "cpu"))
            stack.callback(setattr, self, "_fitting", None)
            bound = BoundEngine(make_engine(work, settings.engine), settings.engine)
            loop = TrainingLoop(bound.engine, self._batches(data, fits, bound.engine, n_held_out), fit.epochs)
            history = self._make_history(bound, valid, n_held_out > 0)

            def call_back(loop: TrainingLoop) -> None:
                bound.use(loop.engine)
                if not loop.diverged.all() and self._call_back(trainer, bound):
                    loop.running[:] = False
                loop.engine = bound.engine

            score, maximise = self._score(history, valid is not None), settings.monitor_mode == "max"
            loop.callbacks = [history, *callbacks_for(fits, loop, score, maximise)]
            loop.callbacks += [AfterEpoch(call_back)] * bool(settings.callbacks)
            call = describe_call(self.config, self._seed, bound.engine, data, valid) if self._folder else {}
            folder = stack.enter_context(self._opened_folder(call, work.data_parallel))
            self._resume(loop, data, valid)
            self._bound, self._fitting = bound, (loop, history)
            with self._random.active(work.device):
                last_state = self._run_loop(loop, history, bound, folder, call, work.data_parallel)
            self._history = history.columns()
            if loop.diverged[0] or not bound.is_finite():
                raise FloatingPointError
            bound.write_model()
            if folder:
                folder.save(last_state | {"model": self.model.state_dict()}, call)
        return None

    @contextmanager
    def _opened_folder(self, call: dict[str, str], across_ranks: bool) -> Iterator[TrainerFolder | None]:
        """Take up its checkpoint, if it has one. Only the first rank is given the folder, to write to."""
        ranks = Ranks(distributed.get_rank(), distributed.get_world_size()) if across_ranks else Ranks()
        with ExitStack() as held:
            if folder := self._folder:

                def open_folder() -> dict[str, Any] | None:
                    held.enter_context(folder.locked())
                    return folder.load(call)

                if saved := ranks.from_main(open_folder):
                    self.load_state_dict(saved)
            yield folder if ranks.rank == 0 else None

    def _resume(self, loop: TrainingLoop, data: Data, valid: Data | None) -> None:
        """Go on from a state that was saved within a fit, or else start afresh."""
        state, self._loaded = self._loaded, None
        if state is None or "running" not in state:
            has_own_loader = isinstance(data, Loader) and not data.is_ours
            self._random = RandomStream(self._seed if has_own_loader else self._seed or 0)
            return
        loop.load_state_dict(state)
        if loop.epoch > loop.epochs:
            raise UserError(f"epochs: {loop.epochs} is fewer than the {loop.epoch} that were trained before. Raise it.")
        for loader in (data, valid) if loop.epoch else ():
            if isinstance(loader, Loader):
                loader.start_workers()

    def _run_loop(
        self,
        loop: TrainingLoop,
        history: History,
        bound: BoundEngine,
        folder: TrainerFolder | None,
        call: dict[str, str],
        across_ranks: bool,
    ) -> dict[str, Any]:
        """With a folder, returns the state after the last epoch, from which more epochs could go on."""
        saved_at, state = time.monotonic(), dict[str, Any]()

        def describe() -> str:
            scores = (f"{name} {history.latest(name)[0]:.4g}" for name in history.names[1:] if history.records.size)
            return "  ".join([f"epoch {loop.epoch}/{loop.epochs}", *scores])

        with progress_bar(self.settings.progress if not across_ranks or distributed.get_rank() == 0 else False) as show:
            while not loop.finished:
                bound.use(loop.engine)
                if folder and loop.batches.epochs_done and not loop.diverged.all():
                    folder.log(history.columns())
                    within = _WITHIN_EPOCH_SECONDS if loop.batches.epochs_done % 1 else 0
                    if loop.epoch == loop.epochs or not loop.running.any():
                        state = copy.deepcopy(self.state_dict())
                    elif time.monotonic() - saved_at >= max(within, self.settings.checkpoint_seconds):
                        folder.save(self.state_dict(), call)
                        saved_at = time.monotonic()
                loop.advance()
                show(loop.progress, describe)
        bound.use(loop.engine)
        return state

    def _stream_engine(self, data: Data) -> BoundEngine:
        """The engine that trained last, or one that takes over its state."""
        bound, state = self._bound, self._loaded
        if bound and (isinstance(bound.engine, ModuleEngine) or not _why_module_only(data)):
            bound.read_model()
            return bound
        work = self._workload(data, [self._in_order], weigh_work=False)
        if state is None and bound is None and isinstance(data, Loader) and not data.is_ours:
            self._random = RandomStream(self._seed)
        state = bound.engine.state_dict() if bound else state
        with moved_to(work.device, self.model):
            bound = BoundEngine(make_engine(work, self.settings.engine), self.settings.engine)
            if state:  # The model may have been changed since, so its own weights count.
                own = {name: values[:1] for name, values in state.items()}
                bound.engine.load_state_dict(own | {"weights": bound.engine.get_weights()})
        self._bound, self._loaded = bound, None
        return bound

    def partial_fit(self, data: Data, valid: Data | None, trainer: object) -> None:
        if self.config.method == "exact" or self.config.schedule == "cosine":
            raise UserError("partial_fit needs method sgd or adam, and a schedule other than cosine, which has an end.")
        bound, settings = self._stream_engine(data), self.settings
        engine, work = bound.engine, bound.engine.work
        with ExitStack() as stack:
            in_place = isinstance(engine, ModuleEngine)
            if in_place or work.network is None or valid is not None:
                stack.enter_context(moved_to(work.device, self.model, settings.loss))
                stack.enter_context(self._random.active(work.device))
            stack.enter_context(self._restored_on_divergence(in_place, None))
            loop = TrainingLoop(engine, self._batches(data, [self._in_order], engine), epochs=1)
            loop.run()
            trained, scores = engine.row_count.item(), {"loss": engine.take_training_loss().item()}
            if (trained and not math.isfinite(scores["loss"])) or not bound.is_finite():
                raise FloatingPointError
            bound.write_model()
            if valid is not None:
                scores |= zip(settings.valid_names, self._validate(self._trained, valid, work), strict=True)
            self._add_epoch(scores, log=not work.data_parallel or distributed.get_rank() == 0)
            if settings.scheduler and settings.scheduler_every == "epoch":
                score = scores.get(settings.monitored(valid is not None), scores["loss"])
                StepSchedulers(lambda _: np.array([score])).on_epoch_end(loop)
            if settings.callbacks:
                self._call_back(trainer, bound)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module_tensors(model)))


def _why_module_only(data: Data) -> str | None:
    if isinstance(data, Loader):
        return "it cannot read a Dataset or a DataLoader"
    if data.weights is not None:
        return "it takes no weights for rows"
    is_plain = isinstance(data.inputs, torch.Tensor) and isinstance(data.targets, torch.Tensor)
    return None if is_plain else "it takes only one tensor of inputs and one of targets"
