"""Judge what each column of a new table is for: an input, a code, the group, the time, or nothing."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.copies import copies_among
from fa_torch.data.tables import Table
from fa_torch.data.tables.faults import FaultyCells
from fa_torch.errors import UserError
from fa_torch.supervised.starter.anova import one_row_each, standard_scores
from fa_torch.supervised.starter.columns import Column, named_as_code, named_as_id, words
from fa_torch.supervised.starter.entities import find_entities, is_code, is_nested
from fa_torch.supervised.starter.leakage import correlation, find_leaks, restates

_LABEL_WORDS = {"class", "label", "type", "species", "category", "digit", "cluster", "variety", "kind", "group"}
_BIRTH_WORDS = {"birth", "dob", "born", "birthday", "birthdate"}
_TIME_WORDS = {"timestamp", "time", "date", "datetime", "ts", "epoch", "unix", "created", "at"}
_FEWEST_TIMES = 6
_QUANTITIES = {"x", "t", "time", "year", "month", "week", "day", "hour", "minute", "second", "step", "age", "dose"}


@dataclass
class ColumnRoles:
    classify: bool
    dropped: dict[str, str] = field(default_factory=dict)  # Each with the reason.
    codes: list[str] = field(default_factory=list)  # Inputs that must be declared as categories.
    group: str | None = None
    group_reason: str = ""
    time: str | None = None
    hints: list[str] = field(default_factory=list)


def _holds_classes(target: Column) -> bool:
    coded = target.kind == "number" and target.is_whole and target.n_distinct <= len(target.values) / 4
    most = 50 if _LABEL_WORDS & set(words(target.name)) else 3
    return target.kind == "category" or target.n_distinct <= 2 or (coded and target.n_distinct <= most)


def _reason_to_drop(column: Column, unnamed: bool) -> str | None:
    """Why a column is useless as an input, whatever the target."""
    filled, distinct = column.filled, column.n_distinct
    if distinct == 0 or (distinct == 1 and len(filled) == len(column.values)):
        return "empty" if distinct == 0 else "the same in every row"
    mostly_unique = distinct > len(filled) / 2 and column.sizes[column.sizes >= 5].sum() < len(filled) / 4
    if column.kind == "category" and distinct > 15 and mostly_unique:
        return "free text" if sum(" " in level for level in column.levels) > distinct / 2 else "an ID, or nearly one"
    if not column.is_whole:
        return None
    if named_as_id(column.name) and distinct > 10 and mostly_unique:
        return "an ID"
    if distinct < len(filled):
        return None
    is_quantity = column.kind != "number" or _QUANTITIES & {word.removesuffix("s") for word in words(column.name)}
    counts_rows = distinct > 20 and filled[0] in (0, 1) and (np.diff(filled) == 1).all()
    return "an ID" if unnamed or named_as_id(column.name) or (counts_rows and not is_quantity) else None


def _ids_of_copies(columns: list[Column], targets: list[Column]) -> list[Column]:
    """Whole numbers that differ in every row, if they alone tell copies apart."""
    ids = [column for column in columns if column.is_whole and column.n_distinct == len(column.values)]
    others = [column.values for column in columns if column.name not in {own.name for own in ids}]
    return ids if ids and others and copies_among([*(y.values for y in targets), *others]) is not None else []


def _holds_times(column: Column) -> bool:
    """Dates other than birthdays, Unix times, or the years by which the rows are listed."""
    own = set(words(column.name))
    if column.kind == "category" or column.n_distinct < _FEWEST_TIMES or own & _BIRTH_WORDS:
        return False
    if column.kind == "date":
        return True
    low, high = column.filled.min(), column.filled.max()
    if own == {"year"}:
        steps = np.diff(column.codes)
        return bool(low >= 1800 and high <= 2100 and max(np.isin(steps, (0, way)).mean() for way in (1, -1)) > 0.8)
    return bool(own & _TIME_WORDS) and any(low > 5e8 * unit and high < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def _time_column(columns: list[Column], group: Column | None) -> Column | None:
    """The fullest time, preferring one that changes within a group, as a visit's does and an enrolment's does not."""

    def preference(time: Column) -> tuple[bool, float, bool]:
        changes = group is None or not is_nested(group, time)
        return changes, round(len(time.filled) / len(time.values), 1), time.kind == "date"

    times = [column for column in columns if len(column.filled) >= len(column.values) / 2 and _holds_times(column)]
    return max(times, key=preference, default=None)


def _units(group: Column | None, columns: list[Column]) -> Array:
    """Equal for the rows of one group, or else for rows that are copies in these columns."""
    if group is not None:
        return np.where(group.codes < 0, group.n_distinct + np.arange(len(group.codes)), group.codes)
    copies = copies_among([column.values for column in columns])
    return np.arange(len(columns[0].values)) if copies is None else copies


def _choose_group(roles: ColumnRoles, table: Table, columns: list[Column], targets: list[Column]) -> Column | None:
    """A column that is dropped may still be the group. One declared as a category is meant as an input."""
    candidates = [column for column in columns if column.name not in table.options.types and not _holds_times(column)]
    informative = [column for column in columns if column.name not in roles.dropped]
    entities = find_entities(candidates, targets, one_row_each(_units(None, [*targets, *informative])))
    if not entities or not {column.name for column in informative} - {entities[0].column.name}:
        return None
    group, roles.group_reason, _ = entities[0]
    roles.group = group.name
    for other in (entity.column for entity in entities[1:]):
        if is_nested(other, group):
            roles.dropped.setdefault(other.name, f"an ID within {group.name}")
        elif not is_nested(group, other) and other.name not in roles.dropped:
            roles.hints.append(f"{other.name} cuts across {group.name}, so the scores are for its known values.")
    return group


def _drop_leaks(roles: ColumnRoles, columns: list[Column], targets: list[Column], units: Array) -> None:
    if roles.classify:
        leaks, valid = find_leaks(columns, targets[0], units)
        roles.dropped |= leaks
        roles.hints += [f"{name} separates the classes. Drop it if it is not known in advance." for name in valid]
        return
    for column in columns:
        if copied := [target for target in targets if restates(column, target, len(columns))]:
            roles.dropped[column.name] = f"a copy of {copied[0].name}"
        elif column.kind == "number":
            rank, name = max((correlation(column.ranks, target.ranks), target.name) for target in targets)
            if rank > 0.97:
                roles.hints.append(
                    f"{column.name} follows {name} closely (r = {rank:.3f}). Drop it if it is not known in advance."
                )


def read_columns(table: Table, targets: list[str]) -> tuple[list[Column], list[Column]]:
    """The targets, and the other columns, with those under `drop` if they can be read."""
    table.require(targets, "--target")
    names = table.inputs(targets)
    try:
        outputs, columns = ([Column.read(table, name) for name in own] for own in (targets, names))
    except FaultyCells:  # Read together, the columns are refused with all of their faults.
        table.columns([*targets, *(name for name in names if not (named_as_id(name) or named_as_code(name)))])
        raise
    for name in table.options.drop:
        with suppress(UserError):
            columns += [] if name in targets else [Column.read(table, name)]
    return outputs, columns


def assign_roles(table: Table, targets: list[Column], columns: list[Column], task: str | None) -> ColumnRoles:
    labelled = ~np.any([np.isnan(target.values) for target in targets], axis=0)
    if labelled.any() and not labelled.all():
        targets, columns = ([column.take(labelled) for column in own] for own in (targets, columns))
    first, single = targets[0], len(targets) == 1
    roles = ColumnRoles(task == "classification" if task else single and _holds_classes(first))
    if not labelled.any():
        return roles
    if roles.classify:
        targets = [Column(first.name, "category", first.values)]
    elif single and first.n_distinct <= 20:
        roles.hints.append(
            f"{first.name} has {first.n_distinct} values. If they are labels, run init with task=classification."
        )
    roles.dropped = dict.fromkeys(table.options.drop, "as asked")
    for column in columns:
        if reason := _reason_to_drop(column, column.name in table.unnamed):
            roles.dropped.setdefault(column.name, reason)

    for column in _ids_of_copies([column for column in columns if column.name not in roles.dropped], targets):
        roles.dropped[column.name] = "an ID, in which alone some rows differ"

    group = _choose_group(roles, table, columns, targets)
    kept = [column for column in columns if column.name not in roles.dropped and column is not group]
    units = _units(group, [*targets, *kept])
    _drop_leaks(roles, kept, targets, units)
    for column in kept:  # Once its gaps are filled with its mean.
        if column.n_distinct == 1 and column.kind != "category":
            roles.dropped.setdefault(column.name, "the same in every row")
    inputs = [column.name for column in kept or columns if column.name not in table.options.drop]
    if inputs and all(name in roles.dropped for name in inputs):  # Something must be left to learn from.
        roles.hints.append(
            f"{inputs[0]} would be dropped ({roles.dropped.pop(inputs[0])}), but no other input is left."
        )

    kept = [column for column in kept if column.name not in roles.dropped]
    if time := _time_column(kept, group):
        roles.time = time.name
        units = time.codes if group is None else units
    target = standard_scores(targets)
    for column in columns:
        if column is not group and column.name not in {*roles.dropped, *table.options.types, roles.time}:
            roles.codes += [column.name] if column.must_declare or is_code(column, target, units) else []
    return roles
