"""What the API calls for regression and classification."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa_torch.config.study import Study
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.errors import UserError
from fa_torch.supervised.predictor import Predictor

if TYPE_CHECKING:
    import pandas as pd

    from fa_torch.supervised.task import SupervisedTask


def make_task(study: Study[SupervisedConfig], frame: "pd.DataFrame | None") -> "SupervisedTask":
    from fa_torch.supervised.task import SupervisedTask

    return SupervisedTask(study, frame)


def load(folder: Path, **choices: Any) -> Predictor:
    if choices:
        raise UserError(f"A supervised run saves only its best setting, so load takes no {next(iter(choices))}.")
    return Predictor.load(folder / "model")
