"""One file per stack under checkpoints/: its state while it trains, then its outcome."""

import json
import shutil
from pathlib import Path
from typing import Any

from fa_torch.arrays import State, nest, unnest
from fa_torch.storage.files import check_format, interpreting, read_arrays, read_json, write_arrays, write_text
from fa_torch.study.results import Curve, StackResult
from fa_torch.study.task import Stack

FORMAT = 2  # The stacks that laid out their state otherwise in format 1 migrate it as they restore it.
_REMEDY = "Delete that file and train again: only the members that it held start anew."
Plan = dict[str, list[int]]  # The members of each stack, by its name.


def name_stacks(stacks: list[list[int]], stage: str = "stack") -> Plan:
    return {f"{stage}-{index}": members for index, members in enumerate(stacks)}


def as_arrays(stack: StackResult) -> tuple[State, dict[str, Any]]:
    """With a header."""
    arrays = nest("outcome", stack.outcome)
    for tag, curve in stack.curves.items():
        arrays |= {f"steps/{tag}": curve.steps, f"values/{tag}": curve.values}
    return arrays, {
        "members": stack.members,
        "device": stack.device,
        "tags": list(stack.curves),
        "engine": stack.engine,
    }


def from_arrays(arrays: State, header: dict[str, Any]) -> StackResult:
    curves = {tag: Curve(arrays[f"steps/{tag}"], arrays[f"values/{tag}"]) for tag in header["tags"]}
    engine = header.get("engine", "unrecorded")  # Format 1 lacks it.
    return StackResult(header["members"], unnest("outcome", arrays), curves, header["device"], engine)


def halves(name: str, members: list[int]) -> list[tuple[str, list[int]]]:
    middle = len(members) // 2
    return [(f"{name}a", members[:middle]), (f"{name}b", members[middle:])]


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"

    def _path(self, name: str, kind: str) -> Path:
        return self._folder / f"{name}.{kind}"

    def _read(self, path: Path, only_header: bool = False) -> tuple[State, dict[str, Any]]:
        arrays, header = read_arrays(path, only_header, _REMEDY)
        check_format(path, header.get("format"), FORMAT, _REMEDY)
        return arrays, header

    def plan(self, stage: str) -> Plan | None:
        if not (path := self._path(stage, "plan")).is_file():
            return None
        with interpreting(path, _REMEDY):
            return name_stacks(read_json(path, FORMAT, _REMEDY)["stacks"], stage)

    def save_plan(self, stage: str, stacks: list[list[int]]) -> Plan:
        write_text(self._path(stage, "plan"), json.dumps({"format": FORMAT, "stacks": stacks}))
        return name_stacks(stacks, stage)

    def all_plans(self) -> Plan:
        plans = (self.plan(path.stem) or {} for path in self._folder.glob("*.plan"))
        return {name: members for plan in plans for name, members in plan.items()}

    def save_state(self, name: str, state: State, progress: float) -> None:
        write_arrays(self._path(name, "state"), state, {"format": FORMAT, "progress": progress})

    def restore(self, name: str, stack: Stack) -> None:
        """Bring a new stack to its last saved state, if it has one."""
        if (path := self._path(name, "state")).is_file():
            with interpreting(path, _REMEDY):
                stack.restore(self._read(path)[0])

    def save_finished(self, name: str, stack: StackResult) -> None:
        arrays, header = as_arrays(stack)
        write_arrays(self._path(name, "done"), arrays, {"format": FORMAT} | header)
        self._path(name, "state").unlink(missing_ok=True)

    def finished(self, name: str) -> StackResult | None:
        if not (path := self._path(name, "done")).is_file():
            return None
        arrays, header = self._read(path)
        with interpreting(path, _REMEDY):
            return from_arrays(arrays, header)

    def split(self, name: str) -> None:
        """Record that a stack did not fit in memory, and goes on as two halves."""
        write_text(self._path(name, "split"), "")
        self._path(name, "state").unlink(missing_ok=True)

    def was_split(self, name: str) -> bool:
        return self._path(name, "split").is_file()

    def progress(self, name: str) -> float:
        """As last saved. It is 1 only for a stack whose outcome is saved."""
        if self.was_split(name):
            return sum(self.progress(half) for half, _ in halves(name, [])) / 2
        if (path := self._path(name, "done")).is_file():
            self._read(path, only_header=True)
            return 1.0
        with interpreting(path := self._path(name, "state"), _REMEDY):
            return min(0.999, float(self._read(path, only_header=True)[1]["progress"])) if path.is_file() else 0.0

    def unfinished(self, plan: Plan) -> list[str]:
        return [name for name in plan if self.progress(name) < 1]

    def exist(self) -> bool:
        """Whether any work has been saved."""
        return any(path.suffix in (".state", ".done", ".split") for path in self._folder.glob("*"))

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
