"""From finished stacks to a finished run folder."""

import platform
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fa_torch import __version__
from fa_torch.config import text
from fa_torch.errors import UserError
from fa_torch.report.elements import Page
from fa_torch.storage.files import write_json, write_text
from fa_torch.study import curves as regroup
from fa_torch.study import kept, overview, ranking
from fa_torch.study.checkpoints import Checkpoints
from fa_torch.study.curve_writer import CurveWriter
from fa_torch.study.folder import FORMAT, record_allowed
from fa_torch.study.halving import RaceResult
from fa_torch.study.intervals import with_interval
from fa_torch.study.stages import Stages
from fa_torch.study.task import StudyResults


class NoResult(UserError):
    """The study ran, and nothing of it is worth keeping."""


def merge(result: RaceResult, folder: Path, stages: Stages, remarks: list[str], started: float) -> None:
    """remarks: on how the study was searched, for the headline."""
    task, finished, scheduler = result.task.only(sorted(result.wanted)), result.stacks, stages.scheduler
    if (curve_writer := stages.curve_writer) is None:
        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        curve_writer = CurveWriter(folder, task, range(len(task.members)))
    scores = replace(task.score(finished), stopped_at=result.stopped_at)
    if scores.diverged.all() and (remedy := task.remedy(finished)):
        raise NoResult(f"Every member diverged. {remedy}")
    order = ranking.rank(task, scores)
    select, best = task.study.select, scores.settings[order[0]]
    if len(order) > 1 and not scores.diverged.all() and (select not in best or np.isnan(best[select].value)):
        raise NoResult(f"select: {select} is undefined for every setting on these rows. Select by another metric.")
    grown = "grown_from" in stages.record
    conclusion = task.conclude(StudyResults(order[0], scores, finished, folder, scheduler.train_extra, grown))
    comparison = ranking.compare_with_winner(task, scores, order, task.paired_scores(finished, scores))
    conclusion.headline += comparison.headline + remarks
    ranking.write_tables(task, scores, order, comparison, conclusion.metrics, folder)
    kept.write(stages.trained, task, order[0], folder)

    curves = regroup.by_setting(task, finished)
    table = ranking.ranked_table(task, scores, order, comparison, conclusion.shown)
    logged = [name for name in table.header if name in task.config.metrics()]
    curve_writer.finish(curves, [{name: own[name].value for name in logged if name in own} for own in scores.settings])
    if count := int(scores.diverged.sum()):
        conclusion.headline.append(f"{count:,} of {len(task.members):,} members diverged; their settings rank last.")
    general = overview.learning_curves(task, curves, order) + overview.parameter_studies(task, scores, order)
    page = Page(
        title=task.study.name,
        headline=conclusion.headline,
        notes=task.notes,
        ranking=table,
        exhibits=[*general, *conclusion.elements],
        config=text.dump(task.study.resolved),
    )
    write_text(folder / "report.json", page.model_dump_json())
    if task.config.report:
        from fa_torch.report.html import write_report

        curve_writer.add_figures(write_report(page, folder))

    metrics: dict[str, float] = {}
    for name, found in best.items():
        metrics |= with_interval(name, found)
    metrics = {name: value for name, value in (metrics | conclusion.metrics).items() if value == value}
    trained_on = sorted({stack.device for stack in finished})
    versions = {"fa_torch": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
    summary = {
        "format": FORMAT,
        "task": task.config.task,
        "select": select,
        "best": {"setting": task.settings[order[0]].swept, "index": order[0], "metrics": metrics},
        "tied": comparison.tied,
        "settings": len(task.settings),
        "members": len(task.members),
        "diverged": count,
        **conclusion.summary,
        "device": ", ".join(sorted({device.partition(" ")[0] for device in trained_on})),
        "devices": {"training": ", ".join(trained_on), **scheduler.devices},
        "engine": ", ".join(sorted({stack.engine for stack in finished})),
        "threads": torch.get_num_threads(),
        "seconds": round(time.monotonic() - started, 3),
        "versions": versions | {"python": platform.python_version()},
    }
    if stages.study.config.search.minutes:
        record_allowed(folder, task.study)
    write_json(folder / "summary.json", summary)
    Checkpoints(folder).remove()
