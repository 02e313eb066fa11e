"""Run a study of any task in its folder: plan, train, merge."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fa_torch.devices import choose_device
from fa_torch.errors import UserError
from fa_torch.study import folder as folders
from fa_torch.study import growth, halving
from fa_torch.study.checkpoints import Checkpoints, Plan
from fa_torch.study.cluster.ranks import Ranks, join
from fa_torch.study.folder import Run
from fa_torch.study.merge import NoResult, merge
from fa_torch.study.progress import ProgressListener
from fa_torch.study.stages import Stages
from fa_torch.study.task import Task
from fa_torch.study.time_budget import TimeBudget


def is_done(folder: Path, task: Task[Any]) -> bool:
    """Whether the folder holds this study, finished. It may be read-only by then, so nothing is written."""
    return folders.is_finished(folder) and growth.growth_of(folder, folders.as_started(folder, task)) is None


def prepare(task: Task[Any], folder: Path, workers: int) -> Path | None:
    """Start the study unless it has been started, and return where it trains. None if it is finished.

    The caller holds the folder.
    """
    folders.adopt_growth(folder)
    task, further = folders.as_started(folder, task), dict[str, Any]()
    if folders.is_finished(folder):
        if (grown := growth.growth_of(folder, task)) is None:
            return None
        (task, further), folder = grown, folder / folders.GROWING
        resumes = None
        with suppress(UserError):
            resumes = folders.check_same(folder, task.study, task.fingerprint)
        if not resumes and folder.exists():  # The user has given up one growth for another.
            shutil.rmtree(folder)
    if folders.check_same(folder, task.study, task.fingerprint) is None:
        is_plain = not (further or task.config.search.halving or task.config.search.minutes)
        folders.start(
            folder, task.study, task.fingerprint, {"stacks": task.plan(workers) if is_plain else []} | further
        )
    folders.write_config(folder, task.study)
    return folder


def first_plan(task: Task[Any], stages: Stages, workers: int) -> Plan:
    """The stacks that can be trained before anything is decided. A time budget begins with a decision."""
    return {} if task.config.search.minutes else stages.plan(task, halving.first_stage(task), workers)


@contextmanager
def _saving_or_clearing(folder: Path, stages: Stages, alone: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if alone and (isinstance(error, NoResult) or not Checkpoints(folder).exist()):
            folders.clear(folder)
        raise
    except KeyboardInterrupt:
        stages.scheduler.save()
        raise


def train_and_merge(task: Task[Any], folder: Path, stages: Stages, ranks: Ranks, started: float) -> None:
    """Finish whatever is left of the study, and write the results."""
    with _saving_or_clearing(folder, stages, ranks.size == 1):
        budget = TimeBudget(task, stages, folder, ranks, started) if task.config.search.minutes else None
        result = budget.race() if budget else halving.race(task, stages)
    result.task.data_parallel = False  # Rank 0 does the rest alone.
    remarks = halving.describe(result) + (budget.describe() if budget else [])
    remarks += growth.describe(stages)

    def finish() -> None:
        with _saving_or_clearing(folder, stages, True):
            merge(result, folder, stages, remarks, started)
        folders.adopt_growth(folders.home_folder(folder))

    ranks.from_main(finish)


def _is_data_parallel(task: Task[Any], ranks: Ranks) -> bool:
    if ranks.size > 1 and task.config.parallel == "data" and not task.supports_data_parallel:
        raise UserError("parallel: data needs supervised gradient training. Set parallel: members.")
    wanted = task.config.parallel == "data" or (task.config.parallel == "auto" and len(task.members) == 1)
    return ranks.size > 1 and wanted and task.supports_data_parallel


def run(task: Task[Any], out: Path | None, listener: ProgressListener, started: float) -> Run:
    choose_device(task.config.device)
    ranks = join(task.config.device)
    listener = listener if ranks.is_main else ProgressListener()
    data_parallel = _is_data_parallel(task, ranks)
    workers = 1 if data_parallel else ranks.size
    home = ranks.from_main(lambda: out or folders.default_folder(task))
    if ranks.maximum(ranks.from_main(lambda: task.fingerprint) != task.fingerprint):
        raise UserError("the ranks have read different data. Seed any generator of its own that your code draws from.")
    with ExitStack() as held:

        def open_folder() -> Path | None:
            if is_done(home, task):
                return None
            held.enter_context(folders.locked(home))
            return prepare(task, home, workers)

        if (folder := ranks.from_main(open_folder)) is None:
            listener.note(f"{home} already holds this study, finished.")
            return Run(home)
        task = folders.as_started(folder, task)
        task.data_parallel = data_parallel
        stages = Stages(task, folder, listener, ranks)
        for note in task.notes:
            listener.note(note)
        verb, minutes = "Resuming" if Checkpoints(folder).exist() else "Training", task.config.search.minutes
        listener.note(f"{verb} {f'for about {60 * minutes:,.0f} seconds' if minutes else task.describe()} in {home}")
        if folder != home:
            ranks.from_main(lambda: first_plan(task, stages, workers))
            listener.note(*growth.describe(stages))
        if ranks.size > 1:
            listener.note(f"{ranks.size} ranks share {'each minibatch' if task.data_parallel else 'out the members'}.")
        listener.opened(folder)
        train_and_merge(task, folder, stages, ranks, started)
    return Run(home)
