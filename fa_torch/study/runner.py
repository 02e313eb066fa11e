"""Run a study of any task in its folder: plan, train, merge."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fa_torch.devices import choose_device
from fa_torch.errors import UserError
from fa_torch.study import folder as folders
from fa_torch.study.checkpoints import Checkpoints, Plan, name_stacks
from fa_torch.study.cluster.ranks import Ranks, join
from fa_torch.study.curve_writer import CurveWriter
from fa_torch.study.folder import Run
from fa_torch.study.merge import NoResult, merge
from fa_torch.study.progress import ProgressListener
from fa_torch.study.scheduler import StackScheduler
from fa_torch.study.task import Task


def prepare(task: Task[Any], folder: Path, workers: int) -> Plan | None:
    """The plan, which the first start fixes. None if the study is finished. The caller holds the folder."""
    record = folders.check_same(folder, task.study, task.fingerprint)
    if record is not None and folders.is_finished(folder):
        return None
    if record is None:
        record = {"stacks": task.plan(workers)}
        folders.start(folder, task.study, task.fingerprint, record["stacks"])
    folders.write_config(folder, task.study)
    return name_stacks(record["stacks"])


def unfinished(folder: Path, plan: Plan) -> list[str]:
    checkpoints = Checkpoints(folder)
    return [name for name in plan if checkpoints.progress(name) < 1]


def train_share(
    task: Task[Any], folder: Path, share: Plan, worker: int, listener: ProgressListener, ranks: Ranks
) -> None:
    """Finish some of the stacks, and leave their outcomes in the folder for whoever merges."""
    curve_writer = CurveWriter(folder, task, (index for members in share.values() for index in members), worker)
    scheduler = StackScheduler(task, folder, curve_writer, listener, ranks)
    scheduler.train(share)
    scheduler.save()


def train_and_merge(task: Task[Any], folder: Path, plan: Plan, listener: ProgressListener, started: float) -> None:
    """Finish whatever is left of the plan, and write the results."""
    curve_writer = CurveWriter(folder, task, range(len(task.members)))
    scheduler = StackScheduler(task, folder, curve_writer, listener, Ranks())
    try:
        merge(task, folder, scheduler.train(plan), scheduler, curve_writer, started)
    except UserError as error:
        if isinstance(error, NoResult) or not Checkpoints(folder).exist():
            folders.clear(folder)
        raise
    except KeyboardInterrupt:
        scheduler.save()
        raise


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
    folder = ranks.from_main(lambda: out or folders.default_folder(task))
    task = folders.as_started(folder, task)
    task.data_parallel = data_parallel
    if ranks.maximum(ranks.from_main(lambda: task.fingerprint) != task.fingerprint):
        raise UserError("the ranks have read different data. Seed any generator of its own that your code draws from.")
    with ExitStack() as held:

        def open_folder() -> tuple[Plan | None, list[str]]:
            if folders.is_finished(folder):  # It may be read-only by now.
                return prepare(task, folder, 1), []
            held.enter_context(folders.locked(folder))
            plan = prepare(task, folder, 1 if task.data_parallel else ranks.size)
            return plan, unfinished(folder, plan or {})

        plan, todo = ranks.from_main(open_folder)
        if plan is None:
            listener.note(f"{folder} already holds this study, finished.")
            return Run(folder)
        for note in task.notes:
            listener.note(note)
        verb = "Resuming" if Checkpoints(folder).exist() else "Training"
        listener.note(f"{verb} {task.describe()} in {folder}")
        if ranks.size > 1:
            listener.note(f"{ranks.size} ranks share {'each minibatch' if task.data_parallel else 'out the members'}.")
        listener.opened(folder)
        if ranks.size > 1:
            share = todo if task.data_parallel else todo[ranks.rank :: ranks.size]
            peers = ranks if task.data_parallel else Ranks()
            train_share(task, folder, {name: plan[name] for name in share}, ranks.rank, listener, peers)
            ranks.barrier()
            task.data_parallel = False  # What is left is rank 0's alone.
        ranks.from_main(lambda: train_and_merge(task, folder, plan, listener, started))
    return Run(folder)
