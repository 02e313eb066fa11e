"""train and load: the one place that maps a task's name to its code."""

import os
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa_torch.config.study import Source, Study, read_study
from fa_torch.study.watcher import Watcher

if TYPE_CHECKING:
    import pandas as pd

    from fa_torch.study.folder import Run
    from fa_torch.study.task import Task

Place = str | os.PathLike[str]

# Each module has make_task(study, frame) and load(folder, **choices).
_MODULES = {
    "regression": "supervised.entry",
    "classification": "supervised.entry",
    "bandit": "bandits.entry",
    "offpolicy": "bandits.entry",
    "td": "td.entry",
}


def make_task(study: Study[Any], frame: "pd.DataFrame | None" = None) -> "Task[Any]":
    task: Task[Any] = import_module(f"fa_torch.{_MODULES[study.config.task]}").make_task(study, frame)
    return task


def train(
    config: Source,
    out: Place | None = None,
    *,
    overrides: Sequence[str] = (),
    data: "pd.DataFrame | None" = None,
    watcher: Watcher | None = None,
) -> "Run":
    """Train the study that a YAML file or a dict describes, or resume it if `out` holds part of it.

    overrides: KEY=VALUE, as on the command line. data: a DataFrame that stands in for the table's path.
    """
    started = time.monotonic()
    if isinstance(config, Mapping):
        for name, section in config.items():
            if isinstance(section, Mapping) and hasattr(section.get("path"), "iloc"):
                data, config = section["path"], {**config, name: {**section, "path": None}}
    study = read_study(config, overrides)
    from fa_torch.study.runner import run

    return run(make_task(study, data), None if out is None else Path(out).expanduser(), watcher or Watcher(), started)


def load(run: Place, **choices: Any) -> Any:
    """What a finished run learned: a predictor for a supervised task, and otherwise an agent."""
    from fa_torch.study.folder import Run

    finished = Run(Path(run).expanduser())
    return import_module(f"fa_torch.{_MODULES[finished.summary['task']]}").load(finished.path, **choices)
