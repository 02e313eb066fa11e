"""Growing: a finished run takes a larger study, with more seeds, samples, sweep values, or epochs, rounds or steps.

The larger study is trained as a run of its own in a subfolder, from the members that the finished one has kept. Only
when it is finished do its files take the place of the old ones.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from fa_torch.config import keys, text
from fa_torch.config.keys import Flat
from fa_torch.config.study import Setting, Study, read_study
from fa_torch.errors import UserError
from fa_torch.study import folder as folders
from fa_torch.study.stages import Stages
from fa_torch.study.task import Task

_ADVICE = "A finished study may only gain seeds, samples, sweep values, epochs, rounds or steps."


def _is_within(before: Any, now: Any) -> bool:
    """Whether a count has stayed or risen."""
    return bool(before == now or (before is not None and now is not None and before < now))


def _check_shared_keys(folder: Path, before: Flat, now: Flat, counts: tuple[str, ...]) -> None:
    for name in (name for name in now if name in before and name not in ("sweep", "search.samples")):
        allowed = _is_within(before[name], now[name]) if name in counts else before[name] == now[name]
        if not allowed:
            raise folders.another_study(folder, name, before[name], now[name], _ADVICE)


def _match_settings(
    folder: Path, earlier: Study[Any], task: Task[Any], names: list[str], moved: dict[str, str]
) -> list[Setting[Any]]:
    """For each of the earlier study's settings, the one that it has become. names: the keys that must be equal."""

    def form(values: Flat) -> str:
        return repr([values.get(name) for name in names])

    candidates = defaultdict(list)
    for setting in task.study.settings:
        values = folders.renamed(setting.values(), moved)
        candidates[form(values)].append((setting, values))
    matched = []
    for old in earlier.settings:
        before = old.values()
        found = [
            setting
            for setting, now in candidates[form(before)]
            if all(_is_within(before[name], now[name]) for name in task.length_keys)
        ]
        if not found:
            name = "sweep" if earlier.identity.get("sweep") != task.study.identity.get("sweep") else "search.samples"
            advice = f"That leaves out the setting {old.label}. {_ADVICE}"
            raise folders.another_study(folder, name, earlier.identity.get(name), task.study.identity.get(name), advice)
        matched.append(max(found, key=lambda setting: setting.swept == old.swept))  # They may differ in a file.
    return matched


def _earlier_study(folder: Path, study: Study[Any]) -> Study[Any] | None:
    """From the record, since config.yaml may have been edited. The keys that may change are those of `study`."""
    record, identity = folders.read_record(folder)
    tree = {name: value for name, value in study.resolved.items() if name != "sweep"}
    free = {name: v for name, v in keys.flatten(type(study.config), tree).items() if name not in study.identity}
    try:
        return read_study(free | (text.parse(record["allowed"]) if "allowed" in record else identity))
    except UserError:
        return None


def _grown(folder: Path, task: Task[Any], earlier: Study[Any]) -> tuple[Task[Any], dict[str, Any]] | None:
    """The larger study's task, on the finished one's splits, and what its record must say. None if it is the same."""
    record, frozen = folders.read_record(folder)[0], task.frozen_keys(earlier)
    task = task.with_keys(frozen)
    moved = folders.moved_modules(earlier.identity, task.study, task.fingerprint)
    before, now = earlier.identity | frozen, folders.renamed(task.study.identity, moved)
    known = {*record["keys"], "search.halving", "sweep"} - {"search.minutes"}
    before, now = ({name: value for name, value in own.items() if name in known} for own in (before, now))
    if task.config.search.minutes:
        advice = "A time budget cannot grow a finished study. Give search.samples in its place."
        raise folders.another_study(folder, "search.minutes", None, task.config.search.minutes, advice)
    counts = ("seeds", *task.length_keys)
    _check_shared_keys(folder, before, now, counts)
    names = [name for name in record["keys"] if name not in (*counts, *frozen) and not name.startswith("search.")]
    matched = _match_settings(folder, earlier, task, names, moved)
    if record["data"] not in ("", task.fingerprint):  # The added settings may read further data or code.
        same_size = task.remade(replace(task.study, settings=matched))
        if record["data"] != same_size.fingerprint:
            raise folders.changed_data(folder)
        if not task.has_splits_of(same_size):
            raise UserError(
                f"the added settings' columns make further rows copies of one another, which the splits of {folder} "
                "keep apart. Choose another --out."
            )
    if not (changed := [name for name in before | now if text.inline(before.get(name)) != text.inline(now.get(name))]):
        return None
    pairs = [(old.values(), new.values()) for old, new in zip(earlier.settings, matched, strict=True)]
    if len(task.study.settings) == len(pairs) and all(old[name] == new[name] for old, new in pairs for name in counts):
        raise folders.another_study(folder, changed[0], before.get(changed[0]), now.get(changed[0]), _ADVICE)
    members = folders.Run(folder).summary["members"]
    return task, {"keys": record["keys"], "frozen": record.get("frozen", {}) | frozen, "grown_from": members}


def growth_of(folder: Path, task: Task[Any]) -> tuple[Task[Any], dict[str, Any]] | None:
    """For a finished folder: None if it holds this study, and otherwise as `_grown`. Any other study is refused."""
    try:
        folders.check_same(folder, task.study, task.fingerprint)
    except folders.AnotherStudy:
        if (earlier := _earlier_study(folder, task.study)) is None or earlier.config.task != task.config.task:
            raise
        return _grown(folder, task, earlier)
    return None


def describe(stages: Stages) -> list[str]:
    """For the start and for the headline, once a stage has been planned."""
    if not (before := stages.record.get("grown_from")):
        return []
    again = min(before, max(0, before - len(stages.trained.kept)) + len(stages.restarted))
    line = f"The study has grown from {before:,} members"
    if not again:
        return [f"{line}, and only what was missing is trained."]
    why = "their results or states were not kept, or depend on the size of the study or the end of their training"
    return [f"{line}. {again:,} of them train again, because {why}."]
