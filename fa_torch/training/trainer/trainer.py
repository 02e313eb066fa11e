"""Trainer: fit one module in place, from Python."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fa_torch.arrays import Array
from fa_torch.config.section import EngineName
from fa_torch.devices import choose_device
from fa_torch.errors import UserError
from fa_torch.models.modes import evaluating
from fa_torch.training.engines.base import autocast
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.inputs import Batch, call, concatenate, tensors_in, to_device
from fa_torch.training.trainer.data import is_loader, split_batch
from fa_torch.training.trainer.fit import GradientFit, fit_exactly
from fa_torch.training.trainer.folder import FORMAT
from fa_torch.training.trainer.history import Metric
from fa_torch.training.trainer.partial_fit import PartialFit
from fa_torch.training.trainer.settings import Precision, TrainerSettings
from fa_torch.training.trainer.state import TrainerState


class Trainer:
    """Trains a module in place, to the result of a plain PyTorch loop. It scales nothing.

    loss: "mse", "cross_entropy" (classes 0, 1, ..., with one logit for two), or any f(outputs, targets).
    optimizer, scheduler: f(parameters) and f(optimizer). scheduler_every: when the latter is stepped.
    metrics: by name, f(outputs, targets) of all validation rows. monitor, monitor_mode: what patience watches.
    callbacks: f(trainer) after each epoch; True stops. out: a folder for TensorBoard and checkpoints.
    seed: of the order of rows and of dropout. Without it a DataLoader draws from torch's own generator.
    fit_keys: the keys of a config's `fit` section. With nothing that concerns gradient descent, a linear or
    polynomial model is fitted exactly.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: str | Callable[[Any, Any], Tensor] = "mse",
        device: str | torch.device = "auto",
        *,
        optimizer: Callable[..., Optimizer] | Optimizer | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | LRScheduler | None = None,
        scheduler_every: Literal["epoch", "step"] = "epoch",
        precision: Precision | None = None,
        metrics: Mapping[str, Metric] | Sequence[Metric] = (),
        monitor: str | None = None,
        monitor_mode: Literal["min", "max"] | None = None,
        callbacks: Sequence[Callable[["Trainer"], bool | None]] = (),
        progress: bool | None = None,
        out: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 0.0,
        seed: int | None = None,
        engine: EngineName = "auto",
        distributed: bool = True,
        **fit_keys: Any,
    ) -> None:
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise UserError("model should be an nn.Module with parameters.")
        choose_device(device)
        if not isinstance(metrics, Mapping):
            metrics = {getattr(metric, "__name__", type(metric).__name__): metric for metric in metrics}
        settings = TrainerSettings(
            loss=loss,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_every=scheduler_every,
            precision=precision,
            metrics=dict(metrics),
            monitor=monitor,
            monitor_mode=monitor_mode,
            callbacks=[callbacks] if callable(callbacks) else list(callbacks),
            progress=progress,
            out=out,
            checkpoint_seconds=checkpoint_seconds,
            engine=engine,
            distributed=distributed,
            fit_keys=fit_keys,
        )
        self._set_up(
            model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model, settings, device, seed
        )

    def _set_up(
        self, model: nn.Module, settings: TrainerSettings, device: str | torch.device, seed: int | None
    ) -> None:
        self.model, self.loss, self.device, self.seed = model, settings.loss, device, seed
        self._state = TrainerState(model, settings, device, seed)
        self.config, self._partial_fit = self._state.config, PartialFit(self._state)

    def fit(self, x: Any, y: Any = None, *, weights: Any = None, valid: Any = None) -> Self:
        """Train from the model's present weights with a fresh optimiser, or go on from a state saved within a fit.

        x, y: arrays or tensors, or a tuple or dict of them. Or x alone: a Dataset, or an iterable of batches.
        weights: one for each row. valid: (x, y), (x, y, weights), a Dataset or a DataLoader.
        """
        data, valid = self._state.read(x, y, weights, valid)
        if self._state.is_exact and isinstance(data, Batch):
            fit_exactly(self._state, data, valid)
        else:
            GradientFit(self._state, data, valid).run(self)
        return self

    def partial_fit(self, x: Any, y: Any = None, *, weights: Any = None, valid: Any = None) -> Self:
        """One more epoch, on these rows in their order. The optimiser and the schedule go on from the last call."""
        self._partial_fit.run(*self._state.read(x, y, weights, valid, partial=True), self)
        return self

    @torch.no_grad()
    def predict(self, x: Any, batch_size: int = 1024) -> Any:
        """The model's outputs in evaluation mode, on the device that x is on. A Dataset's targets are ignored."""
        first, reader = next(self.model.parameters()), self._state.reader
        if is_loader(x) or isinstance(x, TensorDataset):
            items = DataLoader(x, batch_size) if isinstance(x, Dataset) else x
            pieces = (_without_target(item) for item in items)
            inputs = (reader.inputs(own, first.dtype) if isinstance(own, Tensor) else own for own in pieces)
        else:
            x = reader.inputs(x, first.dtype)
            inputs = (batch.inputs for batch in Batch(x, None, len(next(tensors_in(x)))).split(batch_size))
        with evaluating(self.model), autocast(self._state.settings.precision or "", first.device):
            outputs = [
                to_device(call(self.model, to_device(own, first.device)), next(tensors_in(own), first).device)
                for own in inputs
            ]
        if not outputs:
            raise UserError("x has no rows.")
        return concatenate(outputs)

    @property
    def history(self) -> dict[str, Array]:
        """`epoch` and `loss`, and with validation rows `valid_loss` and `valid_NAME` for each metric."""
        return {
            name: np.array(values, int if name == "epoch" else float) for name, values in self._state.history().items()
        }

    @property
    def epoch(self) -> int:
        """How many are complete."""
        return self._state.epoch

    @property
    def engine(self) -> str | None:
        """The name of the engine that trained last."""
        return self._state.engine.name if self._state.engine else None

    @property
    def optimizer(self) -> Optimizer | None:
        """The one in use. Only the `module` engine has such an object."""
        return self._state.engine.learners[0].optimizer if isinstance(self._state.engine, ModuleEngine) else None

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._state.engine.learners[0].scheduler if isinstance(self._state.engine, ModuleEngine) else None

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that training has changed. `torch.save` stores it, and `model` is the model's own."""
        return copy.deepcopy(self._state.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "training" not in state:
            raise UserError("This is not a Trainer's state. For a model's own, call trainer.model.load_state_dict.")
        if state["format"] > FORMAT:
            raise UserError(f"This state has format {state['format']}, which is newer. Upgrade fa_torch.")
        self._state.load_state_dict(copy.deepcopy(dict(state)))

    def _parts(self) -> tuple[Any, ...]:
        """An engine holds views of its own memory, which a copy would not share, so it is built anew."""
        return (self.model, self._state.settings, self.device, self.seed), self._state.state_dict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trainer":
        return _assembled(*copy.deepcopy(self._parts(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # Unlike pickle, it takes the lambdas that make optimisers.

        return _unpickled, (cloudpickle.dumps(self._parts()),)


def _without_target(item: Any) -> Any:
    if not isinstance(item, tuple | list):
        return item
    return item[0] if len(item) == 1 else split_batch(item)[0]


def _assembled(arguments: tuple[Any, ...], state: dict[str, Any]) -> Trainer:
    trainer = Trainer.__new__(Trainer)
    trainer._set_up(*arguments)
    trainer._state.load_state_dict(state)
    return trainer


def _unpickled(content: bytes) -> Trainer:
    import cloudpickle

    return _assembled(*cloudpickle.loads(content))
