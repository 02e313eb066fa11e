"""What every engine offers: to train and evaluate a stack of M models of one shape, in tensors on its device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fa_torch.devices import real_type
from fa_torch.models.description import Network
from fa_torch.models.layout import Layout, module_layout, module_tensors
from fa_torch.training.losses import RowLoss
from fa_torch.training.optimizers import OptimizerSpec, OptimizerState

StateDict = dict[str, Tensor]  # Each has the members along axis 0.


@dataclass(frozen=True)
class Workload:
    """What an engine is asked to train: built-in networks, or a module for each member. A module may be both."""

    loss: RowLoss
    optimizer: OptimizerSpec
    device: torch.device
    precision: str = "float32"
    network: Network | None = None
    initial_weights: Tensor | None = None  # (M, P), of networks that are not given as modules.
    modules: Sequence[nn.Module] = ()
    example: Tensor | None = None  # A few rows of input, to try modules on.
    seeds: Sequence[int] = ()  # Each member's, for modules that draw random numbers.
    data_parallel: bool = False  # torchrun's ranks share each batch.

    def __len__(self) -> int:
        return len(self.optimizer.hyperparameters)

    @cached_property
    def layout(self) -> Layout:
        return self.network.layout if self.network else module_layout(self.modules[0])

    def weights(self) -> Tensor:
        """(M, P), a copy."""
        real = real_type(self.precision)
        if self.initial_weights is not None:
            return self.initial_weights.to(self.device, real, copy=True)
        return torch.stack([self.layout.pack(module_tensors(module), real, self.device) for module in self.modules])

    def seed(self, member: int) -> int:
        return self.seeds[member] if self.seeds else 0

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

    x: Tensor  # (G, N, ...)
    y: Tensor  # (G, N, K)
    source: Tensor  # (M,) the table that each member reads.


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
        self.work, self.device, self.dtype = work, work.device, real_type(work.precision)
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


@contextmanager
def autocast(precision: str, device: torch.device) -> Iterator[None]:
    """Run matrix products in a lower precision, if one is named."""
    with ExitStack() as stack:
        if precision == "bfloat16":
            stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
        elif precision == "tf32":
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
        yield
