"""TensorBoard: a run per setting, with the mean of its members' curves, their spread, and its scores.

Events are derived from the stacks' own curves. A resumed study writes them afresh, so none is doubled or lost.
"""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.config import text
from fa_torch.report.tensorboard import Event, EventFile, hyperparameters, image, scalars
from fa_torch.study import curves as regroup
from fa_torch.study.curves import Curves
from fa_torch.study.intervals import Bounds, mean_and_margin, mean_of
from fa_torch.study.task import Task


class CurveWriter:
    def __init__(
        self, folder: Path, task: Task[Any], indices: Iterable[int], worker: int = 0, is_final: bool = True
    ) -> None:
        """indices: the members that this process reports. A setting that others share goes under partial/.

        is_final: false for a stage of a longer study, whose curves are only to be watched while it runs.
        """
        self.is_final = is_final
        self._root, self._task, self._worker = folder / "tensorboard", task, worker
        self._expected = Counter(task.members[index].setting for index in indices)
        self._sizes = Counter(member.setting for member in task.members)
        self._pieces: dict[int, dict[str, tuple[int, Curves]]] = defaultdict(dict)
        self._written: dict[int, dict[str, int]] = defaultdict(dict)
        self._files: dict[Path, EventFile] = {}

    def _folder(self, setting: int) -> Path:
        width = len(str(len(self._task.settings) - 1))
        label = re.sub(r"[^A-Za-z0-9=.,+-]+", "_", self._task.settings[setting].label).strip("_.")[:120]
        return self._root / f"{setting:0{width}}_{label}"

    def _append(self, folder: Path, events: Sequence[Event]) -> None:
        self._files.setdefault(folder, EventFile(folder)).append(events)

    def _hyperparameters(self, setting: int) -> list[Event]:
        swept = self._task.settings[setting].swept or {"setting": "default"}
        values = {name: v if isinstance(v, int | float | str) else text.inline(v) for name, v in swept.items()}
        return [hyperparameters(values, self._folder(setting).name)]

    def observe(self, name: str, indices: Sequence[int], curves: Curves) -> None:
        """Log the points that all of a setting's members have now reached."""
        counts = Counter(self._task.members[index].setting for index in indices)
        for setting, piece in regroup.split(self._task.members, indices, curves).items() if curves else ():
            pieces = self._pieces[setting]
            pieces[name] = counts[setting], piece
            if sum(count for count, _ in pieces.values()) == self._expected[setting]:
                self._log(setting, regroup.join([piece for _, piece in pieces.values()]))

    def forget(self, name: str) -> None:
        for pieces in self._pieces.values():
            pieces.pop(name, None)

    def _log(self, setting: int, curves: Curves, last: Sequence[Event] = ()) -> None:
        points: dict[int, dict[str, float]] = defaultdict(dict)
        written, bounds = self._written[setting], self._task.bounds(setting)
        for tag, (steps, values) in curves.items():
            start, written[tag] = written.get(tag, 0), len(steps)
            fresh = np.where(np.isfinite(values[:, start:]), values[:, start:], np.nan).T
            mean, margin = mean_and_margin(fresh)
            lines = {tag: mean}
            if len(values) > 1:
                lines[f"spread/{tag}"] = np.sqrt(mean_of(np.square(fresh - mean[:, None])))
            if self._task.independent:
                low, high = bounds.get(tag, Bounds()).interval(mean, margin)
                lines |= {f"interval/{tag}/low": low, f"interval/{tag}/high": high}
            for name, line in lines.items():
                for step, value in zip(steps[start:].tolist(), line.tolist(), strict=True):
                    if value == value:
                        points[step][name] = value
        events = [*(scalars(step, points[step]) for step in sorted(points)), *last]
        folder = self._folder(setting)
        if self._expected[setting] < self._sizes[setting]:
            folder = self._root / "partial" / folder.name / str(self._worker)
        elif folder not in self._files:
            events = self._hyperparameters(setting) + events
        if events:
            self._append(folder, events)

    def finish(self, curves: Mapping[int, Curves], scores: Sequence[Mapping[str, float]]) -> None:
        """Log whatever is still missing, and then each setting's scores for the HParams tab."""
        shutil.rmtree(self._root / "partial", ignore_errors=True)
        for setting, values in enumerate(scores):
            if self._expected[setting] < self._sizes[setting]:
                self._expected[setting], self._written[setting] = self._sizes[setting], {}
            finite = {f"score/{name}": value for name, value in values.items() if np.isfinite(value)}
            self._log(setting, curves.get(setting, {}), [scalars(0, finite)])

    def add_figures(self, pictures: Mapping[str, bytes]) -> None:
        self._append(self._root / "figures", [image(f"figures/{name}", png) for name, png in pictures.items()])
