"""What one job of a Slurm array does on its compute node."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fa_torch.config.study import Study, read_study
from fa_torch.devices import choose_device
from fa_torch.errors import Interrupted, UserError
from fa_torch.memory import job_memory
from fa_torch.storage.files import write_json
from fa_torch.study import folder as folders
from fa_torch.study.checkpoints import Checkpoints
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.halving import first_stage
from fa_torch.study.progress import ProgressListener
from fa_torch.study.runner import first_plan, train_and_merge
from fa_torch.study.stages import Stages
from fa_torch.study.task import Task


@dataclass(frozen=True)
class ArrayJob:
    """Trains its stacks of the first stage. If they were the last, it trains any further stages and merges."""

    make_task: Callable[[Study[Any]], Task[Any]]
    folder: Path
    index: int
    stacks: list[str]
    memory: int | None = None  # In bytes. Not every cluster enforces it through a cgroup.

    def _record(self, state: str, error: str = "") -> None:
        write_json(self.folder / "cluster" / f"job-{self.index}.json", {"format": 1, "state": state, "error": error})

    def _work(self) -> None:
        started = time.monotonic()
        with folders.locked(self.folder, self.index):
            folders.adopt_growth(self.folder)
            if folders.is_finished(folder := folders.working_folder(self.folder)):
                return
            self._record("running")
            task = folders.as_started(folder, self.make_task(read_study(folder / "config.yaml")))
            choose_device(task.config.device)
            if folders.check_same(folder, task.study, task.fingerprint) is None:
                raise UserError(f"{self.folder} no longer holds the study.")
            stages = Stages(task, folder, ProgressListener(), Ranks())
            plan = first_plan(task, stages, task.config.cluster.jobs)
            stages.train_share(task, first_stage(task), {name: plan[name] for name in self.stacks}, self.index, Ranks())
        if not Checkpoints(folder).unfinished(plan):
            with suppress(folders.FolderLocked), folders.locked(self.folder, wait=True):  # If busy, another job merges.
                if not folders.is_finished(folders.working_folder(self.folder)):
                    train_and_merge(task, folder, stages, Ranks(), started)

    def __call__(self) -> None:
        try:
            with job_memory(self.memory, runs_here=True):
                self._work()
        except Interrupted as stop:
            self._record("stopped")
            if stop.number != signal.SIGTERM:  # After a pre-emption's SIGTERM, Slurm requeues the job itself.
                signal.raise_signal(signal.SIGUSR2)  # submitit's handler is back in place, and requeues it.
            raise SystemExit(128 + stop.number) from None
        except Exception as error:
            self._record("failed", str(error) if isinstance(error, UserError) else repr(error))
            raise
        self._record("done")

    def checkpoint(self) -> Any:
        """submitit asks what to requeue. The work is in the run folder, so it is this same job."""
        from submitit.helpers import DelayedSubmission

        self._record("requeued")
        return DelayedSubmission(self)
