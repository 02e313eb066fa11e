"""Choose between the CPU and a GPU."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fa_torch.errors import UserError
from fa_torch.memory import free_host_bytes, limit_name

_GPU_MARGIN = 1.5  # Estimates are rough, so a GPU needs this speed-up.
_GPU_START_SECONDS = 2.0  # Creating a CUDA context and loading its libraries.
_GPU_STEP_SECONDS = 1.5e-4  # A replayed step, however small.
_GPU_EAGER_STEP_SECONDS = 1e-3  # A step of a user's module, which may not be captured.
_CPU_EAGER_STEP_SECONDS = 3e-4
_STEP_BYTES_PER_WEIGHT = 140  # What a step reads and writes on a GPU, where no cache holds a stack.
_EXCHANGE_SECONDS = 4e-4  # Copying to the GPU, an eager forward pass, and waiting for its result.
_HOST_MEMBER_SECONDS = 3e-6  # One core runs a member's environment and policy in each exchange,
_HOST_ROW_SECONDS = 2e-7  # and draws, gathers and sends each row that it replays.
_THREAD_SECONDS = 1e-4  # The least part of a step that is worth a thread of its own.


class Card(NamedTuple):
    """What a kind of GPU sustains. Arithmetic is counted in CPU cores."""

    float32_cores: float
    float64_cores: float
    bytes_per_second: float


DATA_CENTRE_CARD = Card(100, 60, 1.5e12)
OTHER_CARD = Card(50, 3, 3e11)


class Work(NamedTuple):
    """The size of one stack's training, or of an exact fit."""

    core_seconds: float  # One core's time for the arithmetic of all members.
    n_members: int = 1
    n_weights: int = 0  # Of a member.
    steps: float = 1  # Updates, one after another.
    exchanges: float = 0  # How often the host waits for results, as an agent does for its actions.
    replayed_rows: float = 0  # That the host sends for each member, in all.
    is_module: bool = False  # A user's own.
    float64: bool = False

    def cpu_seconds(self, n_cores: int) -> float:
        busy_cores = max(self.n_members, self.core_seconds / max(self.steps, 1) / _THREAD_SECONDS)
        return self.core_seconds / min(n_cores, busy_cores) + self.is_module * self.steps * _CPU_EAGER_STEP_SECONDS

    def gpu_seconds(self, card: Card) -> float:
        """Without starting the GPU."""
        arithmetic = self.core_seconds / (card.float64_cores if self.float64 else card.float32_cores)
        step_bytes = self.n_members * self.n_weights * _STEP_BYTES_PER_WEIGHT * (1 + self.float64)
        launches = _GPU_EAGER_STEP_SECONDS if self.is_module else _GPU_STEP_SECONDS
        host = self.n_members * (self.exchanges * _HOST_MEMBER_SECONDS + self.replayed_rows * _HOST_ROW_SECONDS)
        waits = self.exchanges * _EXCHANGE_SECONDS
        return arithmetic + self.steps * (launches + step_bytes / card.bytes_per_second) + waits + host


def exact_fit_work(n_rows: int, n_inputs: int, n_factorisations: int = 1) -> Work:
    return Work(n_factorisations * n_rows * n_inputs * min(n_rows, n_inputs) / 1e10, float64=True)


def present_card() -> Card:
    """The cards with fast memory and float64 are those of compute capability 6.0 to 10.0, as the A100 and H100."""
    major, minor = torch.cuda.get_device_capability()
    return DATA_CENTRE_CARD if minor == 0 and major <= 10 else OTHER_CARD


def gpu_is_faster(work: Sequence[Work]) -> bool:
    cpu_seconds = sum(part.cpu_seconds(torch.get_num_threads()) for part in work)
    if cpu_seconds < _GPU_MARGIN * _GPU_START_SECONDS or not torch.cuda.is_available():
        return False
    card = present_card()
    gpu_seconds = ranks_per_gpu() * sum(part.gpu_seconds(card) for part in work)
    return cpu_seconds > _GPU_MARGIN * (_GPU_START_SECONDS + gpu_seconds)


def own_gpu() -> torch.device:
    """torchrun's ranks on a node take its cards in turn."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def ranks_per_gpu() -> int:
    return -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // max(1, torch.cuda.device_count()))


def choose_device(wanted: str | torch.device, *work: Work) -> torch.device:
    """The device to compute on. auto takes a GPU only if it would clearly end all this work sooner."""
    if wanted == "auto":
        wanted = "cuda" if gpu_is_faster(work) else "cpu"
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"device: {wanted!r} should be auto, cpu or cuda.")
    device = torch.device(wanted)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise UserError("device: cuda, but torch finds no GPU on this machine. Set device to cpu or auto.")
        if device.index is None:
            device = own_gpu()
    return device


def real_type(precision: str) -> torch.dtype:
    """The dtype of the weights. Lower precisions apply to matrix products alone."""
    return torch.float64 if precision == "float64" else torch.float32


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"cuda ({torch.cuda.get_device_name(device)})"


def free_bytes(device: torch.device) -> int:
    """Memory that a study may plan to use."""
    if device.type == "cpu":
        return free_host_bytes()
    return torch.cuda.mem_get_info(device)[0] // ranks_per_gpu()


def require_memory(n_bytes: float, what: str, fix: str) -> None:
    """Refuse work that cannot fit, before any of it is allocated."""
    if n_bytes > 2**24 and n_bytes > (free := free_host_bytes()):
        raise UserError(
            f"{what} needs about {n_bytes / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are free{limit_name()}. {fix}"
        )
