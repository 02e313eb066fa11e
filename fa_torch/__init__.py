"""Function approximation in PyTorch: a whole study trains at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fa_torch.api import load as load
    from fa_torch.api import train as train
    from fa_torch.bandits.live import Bandit as Bandit
    from fa_torch.models.networks import MLP as MLP
    from fa_torch.models.networks import Linear as Linear
    from fa_torch.models.networks import Polynomial as Polynomial
    from fa_torch.supervised.sklearn import Classifier as Classifier
    from fa_torch.supervised.sklearn import Regressor as Regressor
    from fa_torch.training.trainer.trainer import Trainer as Trainer

__version__ = "0.1.0"

# Names load on first use, so that `--help` and config errors never wait for torch.
_HOMES = {
    "load": "api",
    "train": "api",
    "Linear": "models.networks",
    "Polynomial": "models.networks",
    "MLP": "models.networks",
    "Trainer": "training.trainer.trainer",
    "Regressor": "supervised.sklearn",
    "Classifier": "supervised.sklearn",
    "Bandit": "bandits.live",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fa_torch' has no attribute {name!r}")
    return getattr(import_module(f"fa_torch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
