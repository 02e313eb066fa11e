"""What every engine offers: to train and evaluate a stack of M models of one shape, in tensors on its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fa_torch.devices import real_type
from fa_torch.models.description import Network
from fa_torch.models.layout import Layout, module_layout, module_tensors
from fa_torch.models.probing import smallest_batch
from fa_torch.training.inputs import Batch, Inputs, call, tensors_in, to_device
from fa_torch.training.losses import Loss
from fa_torch.training.optimizers import OptimizerSpec, OptimizerState

EVALUATED_ROWS = 2048  # That pass through a user's module together.
StateDict = dict[str, Tensor]  # Each has the members along axis 0.


@dataclass(frozen=True)
class Workload:
    """What an engine is asked to train: built-in networks, or a module for each member. A module may be both."""

    loss: Loss
    optimizer: OptimizerSpec
    device: torch.device
    precision: str = "float32"
    network: Network | None = None
    initial_weights: Tensor | None = None  # (M, P), of networks that are not given as modules.
    modules: Sequence[nn.Module] = ()
    example: Batch | None = None  # A few rows, to try modules and losses on.
    seeds: Sequence[int] = ()  # Each member's, for random draws. If empty, torch's default generator is used.
    data_parallel: bool = False  # torchrun's ranks share each batch.
    accumulated_rows: int | None = None  # A step's rows go through a module in batches of this many.
    module_only: str | None = None  # Why only the `module` engine can read the data, if that is so.

    def __len__(self) -> int:
        return len(self.optimizer.hyperparameters)

    @cached_property
    def layout(self) -> Layout:
        return self.network.layout if self.network else module_layout(self.modules[0])

    def weights(self) -> Tensor:
        """(M, P), a copy."""
        if self.initial_weights is not None:
            return self.initial_weights.to(self.device, self.dtype, copy=True)
        return torch.stack(
            [self.layout.pack(module_tensors(module), self.dtype, self.device) for module in self.modules]
        )

    @property
    def dtype(self) -> torch.dtype:
        return real_type(self.precision)

    @property
    def needs_module_engine(self) -> str | None:
        """The reason, if no faster engine may take this work whatever its model."""
        if self.data_parallel:
            return "it does not share batches among ranks"
        if self.optimizer.own is not None:
            return "it takes no optimiser or scheduler of yours"
        return "it does not scale gradients for float16" if self.precision == "float16" else self.module_only

    @cached_property
    def fewest_rows(self) -> int:
        return 1 if self.network or self.example is None else smallest_batch(self.modules[0], self._try_module)

    def _try_module(self) -> None:
        assert self.example is not None
        call(self.modules[0], to_device(self.example.inputs, next(self.modules[0].parameters()).device))

    @cached_property
    def module_row_seconds(self) -> float:
        """A guess at one core's time to train on a row. Convolutions and recurrences use each weight many times."""
        row = next(tensors_in(self.example.inputs))[0] if self.example else torch.empty(0)
        uses = max(1, row.numel() // 8) if row.ndim > 1 or not row.is_floating_point() else 1
        return 1e-7 + 6 * uses * self.layout.size / 5e10

    @cached_property
    def _autocast(self) -> AbstractContextManager[object]:
        return autocast(self.precision, self.device)

    def outputs(self, module: nn.Module, batch: Batch) -> Any:
        with self._autocast:
            return call(module, to_device(batch.inputs, self.device))

    def batch_loss(self, outputs: Any, batch: Batch) -> Tensor:
        weights = batch.weights if batch.weights is None else batch.weights.to(self.device)
        with self._autocast:
            return self.loss.of_batch(outputs, to_device(batch.targets, self.device), weights)

    def loss_on(self, module: nn.Module, batch: Batch) -> Tensor:
        x, y = batch.inputs, batch.targets
        if self._is_plain_cpu and type(x) is type(y) is Tensor and x.is_cpu and y.is_cpu and batch.weights is None:
            return self.loss.of_batch(module(x), y)  # Skipping the conversions makes a small step 3% faster.
        return self.batch_loss(self.outputs(module, batch), batch)

    @cached_property
    def _is_plain_cpu(self) -> bool:
        return self.device.type == "cpu" and isinstance(self._autocast, nullcontext)

    def subset(self, members: Sequence[int]) -> Self:
        return replace(
            self,
            optimizer=self.optimizer._replace(hyperparameters=[self.optimizer.hyperparameters[m] for m in members]),
            initial_weights=None if self.initial_weights is None else self.initial_weights[list(members)],
            modules=self.modules and [self.modules[m] for m in members],
            seeds=self.seeds and [self.seeds[m] for m in members],
        )


class Tables(NamedTuple):
    """The rows that a stack learns from. Members of one fold share a table."""

    x: Inputs  # (G, N, ...)
    y: Inputs  # (G, N, K)
    source: Tensor  # (M,) the table that each member reads.
    # Only the `module` engine reads the following, or an x or y that is not one tensor.
    row_weights: Tensor | None = None  # (G, N)
    read_inputs: Callable[[int, Tensor], Inputs] | None = None  # Rereads a training batch's inputs.


@dataclass(frozen=True)
class Support:
    """True if an engine can do a piece of work, and otherwise the reason."""

    refusal: str | None = None

    def __bool__(self) -> bool:
        return self.refusal is None


class Engine(ABC):
    """Members never affect one another.

    `rows` are int32 row numbers in each member's table, with -1 after the last row of a short batch. A member
    whose batch is empty takes no step.
    """

    name: ClassVar[str]

    def __init__(self, work: Workload) -> None:
        self.work, self.device, self.dtype = work, work.device, work.dtype
        self.steps = torch.zeros(len(work), dtype=torch.int64, device=self.device)
        # Of the rows trained on since `take_training_loss`.
        self.loss_sum = torch.zeros(len(work), dtype=torch.float64, device=self.device)
        self.row_count = torch.zeros_like(self.loss_sum)

    def __len__(self) -> int:
        return len(self.work)

    @classmethod
    @abstractmethod
    def supports(cls, work: Workload) -> Support: ...

    @abstractmethod
    def step_seconds(self, batch_size: int) -> float:
        """A guess at the time of one step of the whole stack, on one core."""

    @abstractmethod
    def train(self, tables: Tables, rows: Tensor, lr: Tensor) -> None:
        """Take S steps. rows: (M, S, B), and lr: (M, S) float64."""

    @abstractmethod
    def predict(self, tables: Tables, rows: Tensor) -> Tensor:
        """(M, n) -> (M, n, K) outputs, which mean nothing where the row is -1."""

    @abstractmethod
    def evaluate(self, tables: Tables, rows: Tensor) -> Tensor:
        """(M, n) -> (M,) float64 mean loss, without penalties. NaN for a member with no rows."""

    @abstractmethod
    def gradient(self, tables: Tables, rows: Tensor) -> Tensor:
        """(M, n) -> (M, P) gradient of the mean loss, without penalties."""

    @abstractmethod
    def get_weights(self) -> Tensor:
        """(M, P) parameters and buffers, as `work.layout` places them.

        For work without modules this is the engine's own memory: copy it to keep it, or change it in place.
        """

    @abstractmethod
    def set_weights(self, weights: Tensor) -> None: ...

    def take_training_loss(self) -> Tensor:
        """(M,) mean loss of the batches trained on since the last call. NaN where there were none."""
        losses = self.loss_sum / self.row_count
        self.loss_sum.zero_()
        self.row_count.zero_()
        return losses

    def state_dict(self) -> StateDict:
        """Any engine that supports the work can load it."""
        counters = {"steps": self.steps, "loss_sum": self.loss_sum, "row_count": self.row_count}
        return {"weights": self.get_weights(), **counters}

    def load_state_dict(self, state: StateDict) -> None:
        self.set_weights(state["weights"])
        for name in ("steps", "loss_sum", "row_count"):
            getattr(self, name).copy_(state[name])


class FlatEngine(Engine):
    """An engine that keeps all members' weights in one (M, P) tensor, and their moments likewise."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.weights = work.weights()
        self.optimizer = OptimizerState(torch.zeros_like(self.weights), torch.zeros_like(self.weights), self.steps)
        self.penalised = torch.from_numpy(work.layout.penalised).to(self.weights)

    def get_weights(self) -> Tensor:
        return self.weights

    def set_weights(self, weights: Tensor) -> None:
        self.weights.copy_(weights)

    def state_dict(self) -> StateDict:
        return super().state_dict() | self.optimizer._asdict()

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.optimizer.first_moment.copy_(state["first_moment"])
        self.optimizer.second_moment.copy_(state["second_moment"])


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """For forward passes. The weight cache is off, as a CUDA graph cannot capture it."""
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """For whole steps."""
    if precision != "tf32":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
