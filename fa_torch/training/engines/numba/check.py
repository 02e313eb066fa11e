"""The kernel's vector products use Numba's internals, so a new Numba may be unable to compile it."""

from functools import cache

import numba
import torch

from fa_torch.config.fit import FitConfig
from fa_torch.models.description import Network
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.numba.engine import NumbaEngine
from fa_torch.training.losses import RowLoss, squared
from fa_torch.training.optimizers import OptimizerSpec


@cache
def numba_failure(dtype: torch.dtype) -> str | None:
    """Why the kernel does not compile, or None. All networks share the compilation that this makes or loads."""
    network, optimizer, precision = Network((1, 1)), OptimizerSpec.of([FitConfig()]), str(dtype).removeprefix("torch.")
    with torch.device("cpu") as cpu:
        work = Workload(RowLoss(squared), optimizer, cpu, precision, network, torch.zeros(1, network.layout.size))
        x = torch.zeros(1, 1, 1, dtype=dtype)
        try:
            NumbaEngine(work).evaluate(Tables(x, x, torch.tensor([0])), torch.tensor([[0]], dtype=torch.int32))
        except Exception as error:  # Missing internals raise AttributeError, Numba its own, and LLVM RuntimeError.
            return f"Numba {numba.__version__} cannot compile its kernel ({str(error)[:300]!r})"
    return None
