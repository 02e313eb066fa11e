"""A short commented config for one table."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.config import keys, text
from fa_torch.config.study import parse_overrides, read_study
from fa_torch.config.supervised import DataConfig, SupervisedConfig
from fa_torch.data import dataset
from fa_torch.data.dataset import Dataset
from fa_torch.data.missing_codes import find_missing_codes
from fa_torch.data.splits import Splits
from fa_torch.data.tables import Table, read_table
from fa_torch.errors import UserError
from fa_torch.supervised.held_out import read_times, strata_of
from fa_torch.supervised.report.test_scores import RARE
from fa_torch.supervised.starter.columns import Column, named_as_code, named_as_id
from fa_torch.supervised.starter.roles import ColumnRoles, assign_roles, read_columns
from fa_torch.supervised.starter.sweep import grids, level_limits


def _comment(words: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in words)


def _line(name: str, value: Any, reason: str = "") -> str:
    return f"  {name}: {text.inline(value)}" + (f"  {_comment(reason)}" if reason else "")


def _missing_codes(columns: list[Column]) -> dict[str, list[str]]:
    """`data.missing` holds for all columns, so a value that is mostly a real one in the others is left alone."""
    numbers = {column.name: column.values for column in columns if column.kind == "number"}
    found = {}
    for code, names in find_missing_codes(numbers).items():
        value = float(code)
        real_values = sum(
            int((values == value).sum())
            for name, values in numbers.items()
            if name not in names and np.fmin.reduce(values) < value < np.fmax.reduce(values)
        )
        if real_values < sum(int((numbers[name] == value).sum()) for name in names):
            found[code] = names
    return found


def _sizes(data: Dataset) -> tuple[int, float] | None:
    """The folds and the test's share that the groups and times allow, if any."""
    units = len(data) if data.groups is None else len(np.unique(data.groups))
    strata, most = strata_of(data, None, None), min(5 if len(data) < 200_000 else 3, units)
    share = 0.2
    if data.groups is not None and data.times is not None:
        # Only the later rows of some groups are scored. Where groups last throughout, that is the share squared.
        with suppress(UserError):
            if len(Splits.make(strata, None, share, 0).test) < 0.08 * len(data):
                share, most = 0.3, min(most, 3)
    for fraction in (share, 0) if units >= 10 and len(data) >= 100 else (0,):
        for folds in range(most, 1, -1):
            try:
                Splits.make(strata, folds, fraction, 0)
            except UserError:
                continue
            return folds, fraction
    return None


def _validation(roles: ColumnRoles, table: Table, data: Dataset) -> list[str]:
    group, time = roles.group, roles.time
    sizes = None if time is None else _sizes(replace(data, times=read_times(table, time, data.rows)))
    if sizes is None:
        sizes, time = _sizes(data) or (2, 0), None
    lines = ["validation:", _line("folds", sizes[0])]
    if sizes[1]:
        lines.append(_line("test_fraction", sizes[1], "Untouched until the winner is chosen."))
    elif len(data) >= 100 or len(data) < 10:
        lines.append(_line("test_fraction", 0, "Too few to set any aside."))
    if group and time:
        lines.append(
            f"  {_comment(f'Scores are for a new {group} at a later time. Remove group to score known ones.')}"
        )
    if group:
        lines.append(_line("group", group, f"{roles.group_reason}, so they stay together in every split."))
    if time:
        lines.append(_line("time", time, "Train on the past and score on the future. Remove it to shuffle."))
    elif roles.time:
        lines.append(f"  {_comment(f'There are too few groups to validate in the order of {roles.time} too.')}")
    return lines


def starter(path: Path, targets: list[str], overrides: Sequence[str]) -> str:
    changes = dict(parse_overrides(overrides))
    task = changes.pop("task", None)
    if task not in (None, "regression", "classification") or any(not name.startswith("data.") for name in changes):
        raise UserError("init takes task=regression, task=classification and keys of data, such as data.missing=-200.")
    own = keys.unflatten(SupervisedConfig, keys.flatten(SupervisedConfig, changes)).get("data", {})
    given = {"path": os.path.abspath(path.expanduser()), "target": targets[0] if len(targets) == 1 else targets} | own
    options, reasons = keys.validate(DataConfig, given), {}
    table = read_table(path, options)
    outputs, columns = read_columns(table, targets)
    measured = [column for column in columns if not (named_as_id(column.name) or named_as_code(column.name))]
    if own.get("missing") != [] and (codes := _missing_codes([*outputs, *measured])):
        given["missing"] = [text.parse(code) for code in codes] + options.missing
        names = list(dict.fromkeys(name for found in codes.values() for name in found))
        reasons["missing"] = f"Frequent, and far outside the rest of {', '.join(names[:3])}."
        table.options = options = keys.validate(DataConfig, given)
        outputs, columns = read_columns(table, targets)

    roles = assign_roles(table, outputs, columns, task)
    if own.get("drop") == []:
        roles.hints += [f"{name} is kept as asked, but would be dropped: {why}." for name, why in roles.dropped.items()]
        roles.codes += [column.name for column in columns if column.must_declare and column.name in roles.dropped]
        roles.dropped = {}
    if roles.codes:
        given["types"] = options.types | dict.fromkeys(roles.codes, "category")
        reasons["types"] = "Codes, whose order means nothing."
    table.options = options = keys.validate(DataConfig, given | {"drop": list(roles.dropped)})
    data = dataset.from_table(table, targets, roles.classify, positive=options.positive, group=roles.group)
    if not own.keys() & {"max_categories", "min_category_rows"}:
        given |= (limits := level_limits(data, options))
        reasons |= dict.fromkeys(limits, "So that few levels are pooled.")
    if len(data.classes) == 2 and options.positive is None:
        given["positive"], reasons["positive"] = data.classes[1], f"The rarer class: {data.y.mean():.1%} of the rows."

    lines = [
        _comment(f"{path.name}: {len(data):,} rows and {len(data.inputs.specs):,} inputs. Run it with fa-torch train.")
    ]
    lines += [*map(_comment, roles.hints), f"task: {'classification' if roles.classify else 'regression'}", "data:"]
    lines += [_line(name, value, reasons.get(name, "")) for name, value in given.items() if name != "drop"]
    if roles.dropped:
        lines += ["  drop:", *(f"    - {text.inline(name)}  {_comment(why)}" for name, why in roles.dropped.items())]
    if len(data.classes) == 2 and data.y.mean() < RARE:
        lines.append("threshold: auto  # At 0.5, a rare class would hardly ever be predicted.")
    fit, sweep = grids(data, keys.validate(DataConfig, given))
    lines += [*_validation(roles, table, data), f"fit: {text.inline(fit)}  # For gradient descent.", "sweep:"]
    for remark, grid in sweep:
        lines.append(f"  {_comment(remark)}")
        lines += [
            f"  {' ' if at else '-'} {name}: {text.inline(values)}" for at, (name, values) in enumerate(grid.items())
        ]
    config = "\n".join(lines) + "\n"
    read_study(text.parse(config))
    return config
