"""train and load: the one place that maps a task's name to its code."""

import os
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from fa_torch.config.study import Source, Study, read_study
from fa_torch.errors import UserError
from fa_torch.study.progress import ProgressListener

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


def _read_trusted(config: Source, overrides: Sequence[str], trust: bool, submitting: bool = False) -> Study[Any]:
    """To train a config is to trust the code that it names, unless the config came inside a run folder."""
    study = read_study(config, overrides)
    from fa_torch.study.trust import check_config, is_runs_config, remember_study

    if not (trust or isinstance(config, Mapping)) and is_runs_config(Path(config)):
        check_config(Path(config), read_study(config) if overrides else study, submitting)
    remember_study(study, submitting)
    return study


def train(
    config: Source,
    out: Place | None = None,
    *,
    overrides: Sequence[str] = (),
    data: "pd.DataFrame | None" = None,
    listener: ProgressListener | None = None,
    trust: bool = False,
) -> "Run":
    """Train the study that a YAML file or a dict describes, or resume it if `out` holds part of it.

    overrides: KEY=VALUE, as on the command line. data: a DataFrame that stands in for the table's path.
    trust: run the code that `config` names even if it is the config.yaml of a run from elsewhere.
    """
    started = time.monotonic()
    if isinstance(config, Mapping):
        for name, section in config.items():
            if isinstance(section, Mapping) and hasattr(section.get("path"), "iloc"):
                data, config = section["path"], {**config, name: {**section, "path": None}}
    study = _read_trusted(config, overrides, trust)
    from fa_torch.study.runner import run

    return run(
        make_task(study, data), None if out is None else Path(out).expanduser(), listener or ProgressListener(), started
    )


def submit(
    config: Source, out: Place, *, overrides: Sequence[str] = (), dry_run: bool = False, trust: bool = False
) -> str:
    """Check the config and the data here, and hand the study to Slurm. Returns what was done."""
    study = _read_trusted(config, overrides, trust, submitting=True)
    from fa_torch.memory import job_memory
    from fa_torch.study.cluster import slurm

    with job_memory(study.config.cluster.memory_bytes(), runs_here=False):
        return slurm.submit(make_task(study), make_task, Path(out).expanduser(), dry_run)


def load(run: Place, *, trust: bool = False, **choices: Any) -> Any:
    """What a finished run learned: a predictor for a supervised task, and otherwise an agent.

    trust: run the code that the run names even if it comes from elsewhere. This is remembered.
    """
    from fa_torch.storage.files import interpreting
    from fa_torch.study.folder import Run
    from fa_torch.study.trust import model_factory

    finished = Run(Path(run).expanduser())
    entry = import_module(f"fa_torch.{_MODULES[finished.summary['task']]}")
    signature(entry.load).bind(finished.path, **choices)  # A wrong keyword is no sign of a damaged file.
    with interpreting(finished.path / "model"):
        model_factory(finished.path, trust)
        return entry.load(finished.path, **choices)


def predict(run: Place, table: Place, out: Path | BinaryIO, *, trust: bool = False) -> int:
    """Write the table's own columns and then the predictions, as CSV. Returns the number of rows."""
    from fa_torch.study.folder import Run
    from fa_torch.study.outputs import check_predictions_path
    from fa_torch.supervised.predictor import Predictor

    if not isinstance(model := load(run, trust=trust), Predictor):
        raise UserError(f"{run} is not a regression or classification run. Use fa_torch.load to get its agent.")
    if isinstance(out, Path):
        inputs, targets = ([column.name for column in own] for own in (model.inputs, model.targets))
        check_predictions_path(out := out.expanduser(), inputs, targets)
    # A table that the run read may end in a column called prediction.
    if isinstance(out, Path) and out.exists() and out.resolve() in Run(Path(run).expanduser()).tables():
        raise UserError(f"--out {out} is part of this run's data. Choose another file.")
    return model.write(table, out)


def starter_config(table: Place, targets: Sequence[str], overrides: Sequence[str] = ()) -> str:
    """A short commented config that suits the table."""
    from fa_torch.supervised.starter.config import starter

    return starter(Path(table), list(targets), overrides)
