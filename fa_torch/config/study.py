"""From a file or a dict, with overrides, to a study's checked settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from fa_torch import limits
from fa_torch.config import keys, text
from fa_torch.config.keys import Flat
from fa_torch.config.section import TaskConfig, field_metadata
from fa_torch.config.sweep import Grid, is_sampled, points, read_grids
from fa_torch.config.tasks import schema_of
from fa_torch.errors import UserError

C = TypeVar("C", bound=TaskConfig)
Source = str | os.PathLike[str] | Mapping[str, Any]
_MAY_CHANGE = ("device", "engine", "cluster", "report", "checkpoint_seconds", "parallel")


@cache
def may_change(schema: type[TaskConfig], name: str) -> bool:
    field = keys.fields(schema).get(name)
    return name.partition(".")[0] in _MAY_CHANGE or (field is not None and field_metadata(field, "refers") == "file")


def import_keys(schema: type[TaskConfig]) -> list[str]:
    return [name for name, field in keys.fields(schema).items() if field_metadata(field, "refers") == "import"]


def _decisive(schema: type[TaskConfig], flat: Flat) -> Flat:
    """What a resumed run may not change. Files count by their contents, not by their paths."""
    return {name: value for name, value in flat.items() if not may_change(schema, name)}


@dataclass(frozen=True)
class Setting(Generic[C]):
    swept: dict[str, Any]  # The swept keys that apply to this setting.
    config: C

    def values(self) -> Flat:
        """The keys that decide this setting's results."""
        return _decisive(type(self.config), keys.values(self.config))

    def shown(self, name: str) -> str:
        """A swept value, briefly."""
        value = self.swept.get(name, "")
        if name.startswith(("fit.", "data")):  # The folder of a user's code would fill a plot's legend.
            if isinstance(value, dict) and value.get("factory"):
                value = value | {"factory": Path(value["factory"]).name}
            elif value and name.endswith(".factory"):
                value = Path(value).name
        return value if isinstance(value, str) else f"{value:.4g}" if isinstance(value, float) else text.inline(value)

    @cached_property
    def label(self) -> str:
        return " ".join(f"{name}={self.shown(name)}" for name in self.swept) or "default"


@dataclass(frozen=True)
class Study(Generic[C]):
    name: str
    settings: list[Setting[C]]
    resolved: dict[str, Any]  # As config.yaml holds it.
    identity: Flat  # The part of it that a resumed run may not change.

    @property
    def config(self) -> C:
        """The first setting's, for the keys that all settings share."""
        return self.settings[0].config

    @property
    def select(self) -> str:
        return str(self.config.select)


def parse_overrides(overrides: Sequence[str]) -> list[tuple[str, Any]]:
    parsed = []
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals or not name.strip():
            raise UserError(f"{override!r} should be KEY=VALUE, such as fit.lr=0.01.")
        try:
            parsed.append((name.strip(), text.parse(value)))
        except UserError as error:
            raise UserError(f"{name}={value}: {error}") from None
    return parsed


def _override(
    schema: type[TaskConfig], base: Flat, grids: list[Grid], name: str, value: Any
) -> tuple[Flat, list[Grid]]:
    if name == "sweep":
        return base, read_grids(schema, value, Path.cwd())
    if name.startswith("sweep."):
        [added] = read_grids(schema, {name.removeprefix("sweep."): value}, Path.cwd())
        return base, [grid | added for grid in grids or [{}]]
    # An override holds for every setting, so it replaces the sweep of its key too.
    grids = [{key: choices for key, choices in grid.items() if not keys.within(key, name)} for grid in grids]
    for key, choices in (item for grid in grids for item in grid.items()):
        if any(keys.within(leaf, name) for choice in choices for leaf in keys.flatten(schema, {key: choice})):
            raise UserError(f"{name} is set by the sweep over {key}. Override {key} or sweep.{key} instead.")
    rival = None if value is None else schema.rivals.get(name)
    base = {key: old for key, old in base.items() if not keys.within(key, name) and (key != rival or old is None)}
    return base | keys.flatten(schema, {name: keys.with_absolute_paths(schema, name, value, Path.cwd())}), grids


def _expand(schema: type[C], base: Flat, grids: list[Grid]) -> tuple[list[Setting[C]], Flat]:
    """The distinct settings, and the keys that have one value wherever they apply and are not swept."""
    settings: dict[str, Setting[C]] = {}
    shared: dict[str, list[Any]] = {}
    wasted: dict[str, UserError | None] = {}
    for point in points(schema, grids, base, lambda: len(settings)):
        parts = {name: keys.flatten(schema, {name: choice}) for name, choice in point.items()}
        swept = {leaf: value for name in sorted(parts, key=len) for leaf, value in parts[name].items()}
        config, idle = keys.apply_defaults(schema, base | swept, schema.defaults, schema.unused)
        config.check()
        config = config.model_copy(update={"select": config.select or next(iter(config.metrics()))})
        for name, value in (base | swept).items():
            reason = idle.get(keys.owner(schema, name))
            if reason is None or value is None:
                wasted[name] = None
            else:
                wasted.setdefault(name, keys.unused_key(name, value, reason))
        used = {name: value for name, value in keys.values(config).items() if name not in idle}
        for name in used.keys() - swept.keys():
            partly_swept = any(keys.within(leaf, name) for leaf in swept)
            shared.setdefault(name, []).append(base.get(name, {}) if partly_swept else used[name])
        applied = {name: used.get(name, choice) for name, choice in point.items() if name not in idle}
        settings.setdefault(repr(used), Setting(applied, config))
    if error := next((error for error in wasted.values() if error), None):
        raise error
    common = {name: found[0] for name, found in shared.items() if all(value == found[0] for value in found)}
    entries = {name: value for name, value in base.items() if keys.owner(schema, name) != name}
    return list(settings.values()), {name: common[name] for name in keys.leaves(schema) if name in common} | entries


def _read(tree: Any, folder: Path, overrides: Sequence[str], name: str) -> Study[Any]:
    if not isinstance(tree, dict):
        raise UserError("a config should be keys and values, starting with one such as `task: regression`.")
    changes = parse_overrides(overrides)
    schema = schema_of(dict(changes).get("task", tree.get("task")))
    grids = read_grids(schema, tree.pop("sweep", None), folder)
    base = {
        key: keys.with_absolute_paths(schema, key, value, folder) for key, value in keys.flatten(schema, tree).items()
    }
    for key, value in changes:
        was_sampled = any(map(is_sampled, grids))
        base, grids = _override(schema, base, grids, key, value)
        if was_sampled and not any(map(is_sampled, grids)):
            base.pop("search.samples", None)
    grids = grids if any(grids) else []
    if grids and not all(grids):
        raise UserError("these overrides leave one grid of the sweep empty. Override `sweep` as a whole.")
    settings, common = _expand(schema, base, grids)
    config = settings[0].config
    if not all(config.select in s.config.metrics() for s in settings):
        raise UserError(f"select: {config.select!r} is not a metric here. Choose from {', '.join(config.metrics())}.")
    check_members(len(settings) * config.seeds)
    sweep = {"sweep": grids[0] if len(grids) == 1 else grids} if grids else {}
    identity = _decisive(schema, common | sweep)
    if not any(key.startswith("cluster.") for key in base):
        common = {key: value for key, value in common.items() if not key.startswith("cluster.")}
    return Study(name, settings, keys.unflatten(schema, common) | sweep, identity)


def check_members(count: int) -> None:
    if count > limits.MEMBERS:
        raise UserError(
            f"sweep, seeds and folds together make {count:,} members; the limit is {limits.MEMBERS:,}. "
            "Use fewer, or split the study."
        )


def read_study(source: Source, overrides: Sequence[str] = ()) -> Study[Any]:
    """Check a whole study, before any work starts."""
    if isinstance(source, Mapping):
        return _read(text.plain(source), Path.cwd(), overrides, str(source.get("task")))
    path = Path(source)
    try:
        return _read(text.read(path), path.absolute().parent, overrides, path.stem)
    except UserError as error:
        hint = " If this run's config is damaged, use the config that the run was trained from."
        of_run = path.name == "config.yaml" and not overrides and path.with_name("study.json").is_file()
        raise UserError(f"{path}: {error}{hint if of_run else ''}") from None
