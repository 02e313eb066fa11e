"""Pick the fastest engine that supports a piece of work, and that works on this machine."""

import warnings

from fa_torch.errors import UserError
from fa_torch.training.engines.base import Engine, Workload
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.engines.numba.check import numba_failure
from fa_torch.training.engines.numba.engine import NumbaEngine
from fa_torch.training.engines.stacked import StackedNetworks
from fa_torch.training.engines.stacked_modules import StackedModules
from fa_torch.training.engines.triton.check import triton_failure
from fa_torch.training.engines.triton.engine import TritonEngine

# Whether `engine: auto` takes triton on a GPU. Set it once scripts/gpu-check has passed on a real card.
TRITON_PASSED_GPU_CHECK = False
FASTEST_FIRST: tuple[type[Engine], ...] = (TritonEngine, NumbaEngine, StackedNetworks, StackedModules, ModuleEngine)


def _suits_auto(engine: type[Engine], work: Workload) -> bool:
    if engine is TritonEngine:
        return TRITON_PASSED_GPU_CHECK and work.device.type == "cuda"
    return engine is not StackedModules or len(work) > 1  # For one member, vmap costs more than it saves.


def _failure(engine: type[Engine], work: Workload) -> str | None:
    if engine is TritonEngine:
        return triton_failure(work)
    return numba_failure(work.dtype) if engine is NumbaEngine else None


def select_engine(work: Workload, wanted: str = "auto") -> type[Engine]:
    """wanted: auto, or an engine's name. If that engine's compiler fails, the next engine runs, with a warning."""
    refusal = None
    failures: list[str] = []
    for engine in FASTEST_FIRST:
        if engine.name == wanted or ((wanted == "auto" or failures) and _suits_auto(engine, work)):
            if not (support := engine.supports(work)):
                refusal = support.refusal
            elif failure := _failure(engine, work):
                failures.append(f"The {engine.name} engine is not used, because {failure}.")
            else:
                if failures:
                    warnings.warn(f"{' '.join(failures)} The {engine.name} engine runs instead.", stacklevel=1)
                return engine
    raise UserError(f"engine: {wanted} cannot train this, because {refusal}. Set engine to auto.")


def make_engine(work: Workload, wanted: str = "auto") -> Engine:
    return select_engine(work, wanted)(work)
