"""Choose between the CPU and a GPU."""

import os

import torch

from fa_torch.errors import UserError
from fa_torch.memory import free_host_bytes, limit_name

_GPU_START_SECONDS = 2.0  # Creating a CUDA context and loading its libraries.
_GPU_STEP_SECONDS = 1e-4  # A replayed step, however small.


def choose_device(wanted: str | torch.device, cpu_seconds: float = 0.0, steps: float = 0.0) -> torch.device:
    """The device to compute on.

    auto takes a GPU when the CPU's estimated time exceeds what a GPU needs just to start and to launch
    that many steps one after another.
    """
    if wanted == "auto":
        gains = cpu_seconds > _GPU_START_SECONDS + steps * _GPU_STEP_SECONDS
        wanted = "cuda" if gains and torch.cuda.is_available() else "cpu"
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"device: {wanted!r} should be auto, cpu or cuda.")
    device = torch.device(wanted)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise UserError("device: cuda, but torch finds no GPU on this machine. Set device to cpu or auto.")
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return device


def real_type(precision: str) -> torch.dtype:
    """The dtype of the weights. Lower precisions apply to matrix products alone."""
    return torch.float64 if precision == "float64" else torch.float32


def describe(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def free_bytes(device: torch.device) -> int:
    """Memory that a study may plan to use."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def require_memory(n_bytes: float, what: str, fix: str) -> None:
    """Refuse work that cannot fit, before any of it is allocated."""
    if n_bytes > 2**24 and n_bytes > (free := free_host_bytes()):
        raise UserError(
            f"{what} needs about {n_bytes / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are free{limit_name()}. {fix}"
        )
