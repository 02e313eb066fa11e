"""Pick the fastest engine that supports a piece of work."""

from fa_torch.errors import UserError
from fa_torch.training.engines.base import Engine, Workload
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.engines.numba.engine import NumbaEngine
from fa_torch.training.engines.stacked import StackedNetworks
from fa_torch.training.engines.stacked_modules import StackedModules

FASTEST_FIRST: tuple[type[Engine], ...] = (NumbaEngine, StackedNetworks, StackedModules, ModuleEngine)


def select_engine(work: Workload, wanted: str = "auto") -> type[Engine]:
    """wanted: auto, or an engine's name."""
    refusal = None
    for engine in FASTEST_FIRST:
        too_few = engine is StackedModules and len(work) == 1  # vmap costs more than it saves.
        if engine.name == wanted or (wanted == "auto" and not too_few):
            if support := engine.supports(work):
                return engine
            refusal = support.refusal
    raise UserError(f"engine: {wanted} cannot train this, because {refusal}. Set engine to auto.")


def make_engine(work: Workload, wanted: str = "auto") -> Engine:
    return select_engine(work, wanted)(work)
