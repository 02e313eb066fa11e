"""How far a run has come, from its folder alone."""

from pathlib import Path
from typing import Any

from fa_torch.errors import UserError
from fa_torch.storage.files import read_json
from fa_torch.study import folder as folders
from fa_torch.study.checkpoints import Checkpoints, name_stacks

DELETE = "Delete that file: it only records Slurm's jobs."
_STATES = {
    "stopped": "stopped by a signal, with its work saved",
    "requeued": "requeued, with its work saved",
    "failed": "FAILED",
}


def _job_line(folder: Path, index: int, job: dict[str, Any], merging: bool) -> str:
    path, log = folder / "cluster" / f"job-{index}.json", folder / "cluster" / job["log"]
    if not path.is_file():
        state = "starting, or FAILED before fa-torch could start" if log.exists() else "waiting, or cancelled"
    elif (record := read_json(path, remedy=DELETE))["state"] == "running" and not (
        merging or folders.is_held(folder, f"job-{index}")
    ):
        state = "FAILED: killed without warning, perhaps for lack of memory"
    else:
        state = _STATES.get(record["state"], record["state"]) + (f": {record['error']}" if record["error"] else "")
    return f"job {job['id']}: {state}\n    log: {log}"


def status(folder: Path) -> str:
    submitted = folder / "cluster" / "jobs.json"
    jobs = read_json(submitted, remedy=DELETE)["jobs"] if submitted.is_file() else []
    if folders.is_finished(working := folders.working_folder(folder)) and working == folder:
        summary = folders.Run(folder).summary
        value = summary["best"]["metrics"].get(summary["select"])
        found = f"{summary['members']:,} members, {summary['diverged']:,} diverged"
        return f"{folder} is finished: {found}. The best {summary['select']} is {value}."
    busy = folders.is_held(folder, "folder")
    if (working / "study.json").is_file():
        checkpoints = Checkpoints(working)
        plan = name_stacks(folders.read_record(working)[0]["stacks"])
        scope, plan = "" if plan else " of the stages so far", plan or checkpoints.all_plans()
        progress = {name: checkpoints.progress(name) for name in plan}
        share = sum(progress[name] * len(plan[name]) for name in plan) / max(1, sum(map(len, plan.values())))
        done = sum(value == 1 for value in progress.values())
        state = ("running" if busy else "unfinished") + (", as it grows" if working != folder else "")
        first = f"{folder} is {state}: {share:.0%}{scope} saved, {done} of {len(plan)} stacks done."
    elif jobs:
        first = f"{folder} holds no results."
    else:
        raise UserError(f"{folder} is not a run folder.")
    return "\n".join([first, *(_job_line(folder, index, job, busy) for index, job in enumerate(jobs))])
