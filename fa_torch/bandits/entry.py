"""What `fa_torch.train` and `fa_torch.load` call for the tasks bandit and offpolicy."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa_torch.config.study import Study

if TYPE_CHECKING:
    import pandas as pd

    from fa_torch.bandits.live import Bandit
    from fa_torch.study.task import Task


def make_task(study: Study[Any], frame: "pd.DataFrame | None") -> "Task[Any]":
    if study.config.task == "offpolicy":
        from fa_torch.bandits.offpolicy.task import OffPolicyTask

        return OffPolicyTask(study, frame)
    from fa_torch.bandits.task import BanditTask

    return BanditTask(study, frame)


def load(folder: Path, **choices: Any) -> "Bandit":
    """A live bandit that starts from the run's best agent. `choices` are keywords of `Bandit`."""
    from fa_torch.bandits.live import Bandit

    return Bandit.from_run(folder, **choices)
