"""members.safetensors: what a finished run keeps of its members, for it to grow from.

It repeats nothing large: curves that curves.parquet has, and weights that the saved model has, are read from there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.storage.files import check_format, damaged, interpreting, read_arrays, write_arrays
from fa_torch.study.checkpoints import as_arrays, from_arrays
from fa_torch.study.curves import read_parquet
from fa_torch.study.member import Lineage
from fa_torch.study.task import Task
from fa_torch.study.trained import Trained, TrainedStack, take_rows

FORMAT = 1
_NAME = "members.safetensors"
_REMEDY = f"Delete {_NAME} and train again: the members that it held are then trained anew."


def _parts(task: Task[Any], stack: TrainedStack, winners: set[Lineage]) -> Iterator[TrainedStack]:
    """The stack, split so that only the winner's first seed keeps the `winner_only` arrays."""
    extra = task.winner_only
    if not any(name.startswith(extra) for name in stack.result.outcome):
        yield stack
        return
    wins = [lineage in winners and lineage.seed == task.config.seed and not stack.stop for lineage in stack.lineages]
    for flag in dict.fromkeys(wins):
        rows = [row for row, own in enumerate(wins) if own == flag]
        result = take_rows(task, stack.result, rows)
        outcome = {name: values for name, values in result.outcome.items() if flag or not name.startswith(extra)}
        lineages, lengths = [stack.lineages[row] for row in rows], [stack.lengths[row] for row in rows]
        states = {name: values[rows] for name, values in stack.states.items()}
        yield TrainedStack(replace(result, outcome=outcome), lineages, lengths, stack.stop, states)


def _as_arrays(stack: TrainedStack) -> tuple[State, dict[str, Any]]:
    arrays, header = as_arrays(replace(stack.result, members=[]))
    settings: dict[tuple[str, tuple[int, ...]], int] = {}
    members = [
        (settings.setdefault((setting, length), len(settings)), seed, -1 if fold is None else fold)
        for (setting, seed, fold), length in zip(stack.lineages, stack.lengths, strict=True)
    ]
    arrays |= nest("state", stack.states) | {"members": np.array(members)}
    return arrays, header | {"settings": list(settings), "stop": stack.stop}


def _from_arrays(arrays: State, header: dict[str, Any]) -> TrainedStack:
    members, settings = arrays["members"].tolist(), header["settings"]
    lineages = [Lineage(settings[setting][0], seed, None if fold < 0 else fold) for setting, seed, fold in members]
    lengths = [tuple(settings[setting][1]) for setting, _, _ in members]
    result = replace(from_arrays(arrays, header), members=list(range(len(members))))
    return TrainedStack(result, lineages, lengths, header["stop"], unnest("state", arrays))


def write(trained: Trained, task: Task[Any], best: int, folder: Path) -> None:
    """After the task has concluded. task: with the members that were trained. best: the winning setting."""
    winners = {task.lineages[index] for index in task.members_by_setting()[best]}
    settings = {(task.lineages[i], task.lengths[own.setting]): own.setting for i, own in enumerate(task.members)}
    arrays, headers, room = State(), list[dict[str, Any]](), task.state_bytes
    for stack in reversed(trained.of_study(task)):  # Within the size limit, the latest states come first.
        room -= sum(values.nbytes for values in stack.states.values())
        for part in _parts(task, stack if room >= 0 else stack._replace(states={}), winners):
            own, header = _as_arrays(part)
            rows = [settings.get(key) for key in zip(part.lineages, part.lengths, strict=True)]
            if (folder / "curves.parquet").is_file() and None not in rows:
                elsewhere = ("values/", *(f"outcome/{name}" for name in task.in_saved_model))
                own = {name: values for name, values in own.items() if not name.startswith(elsewhere)}
                own["rows_of_results"] = np.array(rows)
            arrays |= nest(str(len(headers)), own)
            headers.append(header)
    if headers:
        write_arrays(folder / _NAME, arrays, {"format": FORMAT, "stacks": headers})


def read(task: Task[Any], folder: Path) -> Iterator[TrainedStack]:
    """What the finished run in this folder has kept, if anything."""
    if not (path := folder / _NAME).is_file():
        return
    arrays, header = read_arrays(path, remedy=_REMEDY)
    check_format(path, header.get("format"), FORMAT, _REMEDY)
    by_stack: dict[str, State] = defaultdict(dict)
    for name, values in arrays.items():
        by_stack[name.partition("/")[0]][name.partition("/")[2]] = values
    curves: Callable[[], dict[tuple[int, int, str], Array]] = cache(lambda: read_parquet(folder / "curves.parquet"))
    try:
        with interpreting(folder, _REMEDY):
            for number, stack in enumerate(header["stacks"]):
                if "rows_of_results" in (own := by_stack[str(number)]):
                    members = list(zip(own["rows_of_results"].tolist(), own["members"][:, 1].tolist(), strict=True))
                    own |= {
                        f"values/{tag}": np.array([curves()[*key, tag] for key in members]) for tag in stack["tags"]
                    }
                    own |= nest("outcome", task.from_saved_model(folder, unnest("outcome", own), members))
                yield _from_arrays(own, stack)
    except OSError as error:
        raise damaged(folder / "curves.parquet", error, _REMEDY) from None
