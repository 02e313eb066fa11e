"""Submit a study as a Slurm array, through submitit."""

import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fa_torch.config.section import ClusterConfig
from fa_torch.config.study import Study
from fa_torch.errors import UserError
from fa_torch.storage.files import interpreting, read_json, write_json
from fa_torch.study import folder as folders
from fa_torch.study.checkpoints import Checkpoints
from fa_torch.study.cluster.jobs import ArrayJob
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.progress import ProgressListener
from fa_torch.study.runner import first_plan, is_done, prepare
from fa_torch.study.stages import Stages
from fa_torch.study.status import DELETE
from fa_torch.study.task import Task

try:
    import submitit
    from submitit.core.utils import FailedJobError
except ImportError:
    raise UserError("submit needs submitit. Install it with: pip install submitit") from None

_MOST_TIMEOUTS = 200


class _Preview(submitit.SlurmExecutor):
    """Writes the script that would be submitted, also where there is no Slurm."""

    @classmethod
    def affinity(cls) -> int:
        return 1

    def script(self, n_jobs: int) -> str:
        self.parameters |= {"map_count": n_jobs} if n_jobs > 1 else {}
        return self._make_submission_file_text(self._submitit_command_str, "")


def minutes(duration: str) -> int:
    """Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, rounded up."""
    days, _, clock = duration.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return -(-(int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))) // 60)


def _parameters(cluster: ClusterConfig, name: str) -> dict[str, Any]:
    limit = minutes(cluster.time)
    if limit == 0:
        raise UserError(f"cluster.time: {cluster.time!r} should be at least a minute.")
    options = {key.lstrip("-"): value for key, value in cluster.options.items() if value is not False}
    if taken := {"array", "signal", "nodes", "ntasks", "time", "output", "error"} & options.keys():
        raise UserError(f"cluster.options: {taken.pop()} is set by fa-torch itself. Remove it.")
    named_values = {"partition": cluster.partition, "account": cluster.account, "mem": cluster.memory}
    for key, value in (named_values | options).items():
        if not f"{key}{value}".isprintable():
            raise UserError(f"cluster: {key}: {value!r} should be one line. Commands go under cluster.setup.")
    return {
        "job_name": "".join(letter if letter.isalnum() else "_" for letter in name),
        "time": limit,
        "cpus_per_task": cluster.cpus,
        "signal_delay_s": min(cluster.warning_seconds, limit * 30),
        "setup": [f"export OMP_NUM_THREADS={cluster.cpus} SRUN_CPUS_PER_TASK={cluster.cpus}", *cluster.setup],
        "stderr_to_stdout": True,
        "array_parallelism": cluster.jobs,
        "wckey": None,
        "additional_parameters": {"requeue": True} | options,
        **({"gres": f"gpu:{cluster.gpus}"} if cluster.gpus else {}),
        **{key: value for key, value in named_values.items() if value is not None},
    }


def _shares(task: Task[Any], folder: Path, most: int) -> list[list[str]]:
    """A started study's unfinished first stacks, divided so that every job has some. With none left, one job merges."""
    task = folders.as_started(folder, task)
    todo = Checkpoints(folder).unfinished(first_plan(task, Stages(task, folder, ProgressListener(), Ranks()), most))
    count = max(1, min(most, len(todo)))
    return [todo[job::count] for job in range(count)]


def _still_queued(folder: Path) -> list[str]:
    if not (path := folder / "cluster" / "jobs.json").is_file():
        return []
    listed = subprocess.run(["squeue", "--noheader", "--array", "--format=%i"], capture_output=True, text=True)
    with interpreting(path, DELETE):
        return [job["id"] for job in read_json(path, remedy=DELETE)["jobs"] if job["id"] in listed.stdout.split()]


def submit(task: Task[Any], make_task: Callable[[Study[Any]], Task[Any]], folder: Path, dry_run: bool) -> str:
    """Returns what to tell the user: with dry_run, the script."""
    cluster, folder = task.config.cluster, folder.absolute()
    parameters = _parameters(cluster, task.study.name)
    if "%" in str(folder):
        raise UserError(f"--out {folder}: Slurm reads % in the path of a log as a pattern. Choose another folder.")
    if task.config.device == "cuda" and not (cluster.gpus or "gpu" in str(cluster.options)):
        raise UserError("device: cuda needs a GPU for each job. Set cluster.gpus: 1.")
    finished = f"{folder} already holds this study, finished."
    if is_done(folder, task):
        return finished
    if dry_run:
        preview = _Preview(folder / "cluster")
        preview.update_parameters(**parameters)
        started = folders.as_started(folder, task)
        if not folders.is_finished(folder) and folders.check_same(folder, started.study, started.fingerprint):
            return preview.script(len(_shares(task, folder, cluster.jobs)))
        return preview.script(1 if task.config.search.minutes else min(cluster.jobs, len(task.plan(cluster.jobs))))
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise UserError("Slurm's sbatch and srun are not on this machine. Submit from a login node, or use train.")
    if queued := _still_queued(folder):
        raise UserError(f"job {queued[0]} is still queued or running for {folder}. Wait for it, or cancel it.")
    with folders.locked(folder):
        if (working := prepare(task, folder, cluster.jobs)) is None:
            return finished
        shares = _shares(task, working, cluster.jobs)
        for old in (folder / "cluster").glob("job*.json"):
            if re.fullmatch(r"jobs|job-\d+", old.stem):
                old.unlink()
        executor = submitit.SlurmExecutor(folder / "cluster", max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(**parameters)
        try:
            memory = cluster.memory_bytes()
            jobs = executor.submit_array([ArrayJob(make_task, folder, *share, memory) for share in enumerate(shares)])
        except FailedJobError as error:
            raise UserError(f"Slurm refused the job. Check the cluster section.\n{str(error).strip()}") from None
        listed = [
            {"id": job.job_id, "stacks": share, "log": job.paths.stdout.name}
            for job, share in zip(jobs, shares, strict=True)
        ]
        write_json(folder / "cluster" / "jobs.json", {"format": 1, "jobs": listed})
    return f"Submitted {task.describe()} as {len(jobs)} Slurm job(s), from {jobs[0].job_id}."
