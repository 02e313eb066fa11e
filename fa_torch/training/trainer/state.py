"""What a Trainer keeps from call to call, and the steps that `fit` and `partial_fit` share."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import Dataset, TensorDataset

from fa_torch.config.fit import FitConfig
from fa_torch.devices import choose_device
from fa_torch.errors import UserError
from fa_torch.models.description import Network, as_network, has_hooks
from fa_torch.models.layout import module_tensors
from fa_torch.models.modes import reinitialised
from fa_torch.models.networks import Polynomial
from fa_torch.study.cluster.ranks import join
from fa_torch.training.engines.base import Engine, StateDict, Tables, Workload
from fa_torch.training.engines.data_parallel import from_all_ranks
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.inputs import Batch, fingerprint, map_tensors, tensors_in, to_device
from fa_torch.training.loop import TrainingLoop
from fa_torch.training.optimizers import OptimizerSpec
from fa_torch.training.size import TrainingSize
from fa_torch.training.trainer.bound_engine import BoundEngine
from fa_torch.training.trainer.data import DataReader, is_lazy, is_loader
from fa_torch.training.trainer.folder import FORMAT, TrainerFolder
from fa_torch.training.trainer.history import History, validate
from fa_torch.training.trainer.loader import Loader
from fa_torch.training.trainer.random_stream import RandomStream
from fa_torch.training.trainer.settings import TrainerSettings

Data = Batch | Loader
_NETWORK_DTYPES = (torch.float32, torch.float64)
_VALID_BATCHES = 8  # Training batches per validation batch, which stores no gradients.


class TrainerState:
    def __init__(
        self, model: nn.Module, settings: TrainerSettings, device: str | torch.device, seed: int | None
    ) -> None:
        self.model, self.settings, self.wanted_device, self.seed = model, settings, device, seed
        self.config = settings.fit_config()
        # A polynomial's terms are computed once, which leaves a linear model to train.
        plain = isinstance(model, Polynomial) and type(model).forward is Polynomial.forward and not has_hooks(model)
        self.trained = model.get_submodule("linear") if plain else model
        network = as_network(self.trained)
        self.is_linear = network is not None and len(network.sizes) == 2
        may_be_exact = self.is_linear and not settings.needs_descent
        if self.config.method == "exact" and not may_be_exact:
            raise UserError(
                "method: exact fits only linear and polynomial models, with a loss by name and no optimizer, "
                "scheduler or callbacks. Use adam or sgd."
            )
        self.is_exact = self.config.method == "exact" or (may_be_exact and settings.fit_keys.keys() <= {"l1", "l2"})
        self.reader = DataReader(model, self.trained, settings.loss_name, network is not None)
        self.folder = None if settings.out is None else TrainerFolder(Path(settings.out).expanduser())
        self.past_epochs: dict[str, list[float]] = {"epoch": [], "loss": []}
        self.random = RandomStream(seed or 0)
        self.bound: BoundEngine | None = None
        self.fitting: tuple[TrainingLoop, History] | None = None
        self.loaded: StateDict | None = None  # An engine's or a loop's state that is yet to be loaded.

    @property
    def engine(self) -> Engine | None:
        return self.fitting[0].engine if self.fitting else self.bound.engine if self.bound else None

    def history(self) -> dict[str, list[float]]:
        return self.fitting[1].columns() if self.fitting else self.past_epochs

    @property
    def epoch(self) -> int:
        return self.fitting[0].epoch if self.fitting else int(sum(self.past_epochs["epoch"][-1:]))

    def state_dict(self) -> dict[str, Any]:
        if self.fitting and self.bound:
            self.bound.write_model()
        source = self.fitting[0] if self.fitting else self.engine
        loss = self.settings.loss
        return {
            "format": FORMAT,
            "model": self.model.state_dict(),
            "loss": loss.state_dict() if isinstance(loss, nn.Module) else {},
            "training": to_device(
                source.state_dict() if source else self.loaded, torch.device("cpu")
            ),  # So that it loads without a GPU.
            "history": self.history(),
            "random": self.random.states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not is_lazy(self.model) or state["training"]:
            self.model.load_state_dict(state["model"])
        if isinstance(self.settings.loss, nn.Module):
            self.settings.loss.load_state_dict(state["loss"])
        self.bound, self.loaded, self.past_epochs = None, state["training"], state["history"]
        self.random = RandomStream(self.seed or 0, state["random"])

    def read(self, x: Any, y: Any, weights: Any, valid: Any, partial: bool = False) -> tuple[Data, Data | None]:
        fit, first = self.config, next(self.model.parameters())
        is_exact = self.is_exact and not partial and (y is not None or type(x) is TensorDataset)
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
        if self.wanted_device != "auto":
            return choose_device(self.wanted_device)
        may_hold_tensors = settings.loss_name is None or settings.callbacks  # User code may use CPU tensors.
        if own.type != "cpu" or not isinstance(data, Batch) or may_hold_tensors or settings.engine == "numba":
            return own
        size = TrainingSize(self.config, data.n_rows, n_starts, settings.arithmetic(self.model))
        if network and not settings.needs_descent:
            return choose_device("auto", size.of_network(network))
        work = None if settings.metrics else size.of_module(self.trained, data.take(slice(2)).inputs)
        return choose_device("auto", work) if work else own

    def workload(self, data: Data, fits: list[FitConfig], weigh_work: bool) -> Workload:
        settings, seed, modules = self.settings, self.seed or 0, [self.trained]
        example = data.take(slice(2)) if isinstance(data, Batch) else None
        if isinstance(data, Loader) and (data.is_ours or is_lazy(self.model)):
            example = data.peek()
        if example and is_lazy(self.model):
            self.reader.initialise_model(example.inputs)
        network = as_network(self.trained) if next(self.model.parameters()).dtype in _NETWORK_DTYPES else None
        for start in range(1, len(fits)):
            drawn = network and torch.from_numpy(network.initial(seed, start)).to(next(self.model.parameters()))
            modules.append(network.module(drawn) if network else reinitialised(self.trained, seed, start))  # type: ignore[arg-type]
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
            module_only=why_module_only(data),
        )

    def tables(self, data: Batch, engine: Engine) -> Tables:
        work = engine.work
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
        return Tables(x, y, torch.zeros(len(work), dtype=torch.int64, device=next(tensors_in(x)).device), weights)

    def validate(self, module: nn.Module, valid: Data, work: Workload) -> list[float]:
        size = 2**62 if self.config.batch_size == "full" else max(256, _VALID_BATCHES * self.config.batch_size)
        return validate(module, valid, size, work, self.settings.metrics)

    def call_back(self, trainer: object, bound: BoundEngine) -> bool:
        """Returns whether a callback, on any rank, asks to stop."""
        bound.write_model()
        answers = [callback(trainer) for callback in self.settings.callbacks]
        bound.read_model()
        stop = any(isinstance(answer, bool | np.bool_ | torch.Tensor) and answer for answer in answers)
        return any(from_all_ranks(stop)) if bound.engine.work.data_parallel else stop

    def copy_of_model(self, device: str | None = None) -> list[Tensor]:
        """device: where the copy is kept, if not beside the model."""
        return [own.detach().to(device or own.device, copy=True) for own in module_tensors(self.model)]

    def diverged(self, before: list[Tensor]) -> UserError:
        """Put the model back as `copy_of_model` found it, and forget the optimiser."""
        for tensor, saved in zip(module_tensors(self.model), before, strict=False):
            tensor.data = saved.to(tensor.device) if tensor.shape != saved.shape else tensor.data.copy_(saved)
        self.bound = None
        lower = "Lower your optimiser's lr" if self.settings.optimizer else f"Lower lr from {self.config.lr:g}"
        missing = "" if self.settings.loss_name else " A NaN in x or y has the same effect."
        return UserError(f"Training diverged, and the model is unchanged. {lower}, or scale the data.{missing}")

    def add_epoch(self, scores: dict[str, float], log: bool = True) -> None:
        scores, count = scores | {"epoch": self.epoch + 1}, len(self.past_epochs["epoch"])
        for name in dict.fromkeys([*self.past_epochs, *scores]):
            if name not in self.past_epochs:
                self.past_epochs[name] = [np.nan] * count
            self.past_epochs[name].append(scores.get(name, np.nan))
        if self.folder and log:
            self.folder.log(self.past_epochs)


def why_module_only(data: Data) -> str | None:
    if isinstance(data, Loader):
        return "it cannot read a Dataset or a DataLoader"
    if data.weights is not None:
        return "it takes no weights for rows"
    is_plain = isinstance(data.inputs, torch.Tensor) and isinstance(data.targets, torch.Tensor)
    return None if is_plain else "it takes only one tensor of inputs and one of targets"
