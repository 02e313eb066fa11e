"""What the public API calls."""

from typing import TYPE_CHECKING

from fa_torch.config.study import Study
from fa_torch.config.td import TDConfig
from fa_torch.td.policy import load as load
from fa_torch.td.task import TDTask

if TYPE_CHECKING:
    import pandas as pd


def make_task(study: Study[TDConfig], frame: "pd.DataFrame | None" = None) -> TDTask:
    return TDTask(study, frame)
