"""Judge what each column of a new table is for: an input, an ID, free text, or a copy of the target."""

import re
from dataclasses import dataclass, field

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.tables import Table
from fa_torch.errors import UserError

_SAMPLE = 20_000
_ID_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "identifier", "ref", "serial", "unnamed"}
_PEOPLE = {"patient", "subject", "participant", "customer", "client", "user", "person", "student", "account"}
_LABEL_WORDS = {"class", "label", "type", "species", "category", "digit", "cluster", "variety", "kind", "group"}
_SENTINELS = (-9999, -999, -200, -99, 999, 9999, 99999)


@dataclass
class Roles:
    classify: bool
    dropped: dict[str, str] = field(default_factory=dict)  # Each with the reason.
    repeating: dict[str, int] = field(default_factory=dict)  # IDs that repeat, with how many there are.
    dates: dict[str, bool] = field(default_factory=dict)  # Each with whether it can order every row.
    hints: list[str] = field(default_factory=list)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", name)]


def _named_as_id(name: str) -> bool:
    words = _words(name)
    numbered = len(words) == 2 and words[0] in _PEOPLE | {"row", "order", "case", "sample", "record"}
    return bool(words) and (
        "id" in (words[0], words[-1])
        or (len(words) == 1 and words[0] in _ID_WORDS | _PEOPLE | {"no", "nr", "#", "row"})
        or words[-1] in ("uuid", "guid", "identifier")
        or (numbered and words[1] in ("no", "nr", "num", "number", "#", "code", "key", "name"))
        or "".join(words).removesuffix("id") in _PEOPLE
    )


def _values(table: Table, name: str) -> tuple[str, Array, tuple[str, ...]]:
    """A column's kind, its numbers or codes with NaN for missing, and its levels."""
    found = table.columns([name])
    if found.levels:
        return "category", np.where(found.codes[:, 0] < 0, np.nan, found.codes[:, 0]), found.levels[0]
    return found.specs[0].kind, found.numbers[:, 0], ()


def _ranks(values: Array) -> Array:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(counts) - counts / 2)[places]
    return ranks


def _likeness(x: Array, y: Array, numeric: bool, classify: bool) -> float:
    """1 for a column that restates the target, in other units or other words."""
    both = np.flatnonzero(~np.isnan(x) & ~np.isnan(y))
    x, y = (values[both[:: 1 + len(both) // _SAMPLE]] for values in (x, y))
    n_x, n_y = len(np.unique(x)), len(np.unique(y))
    if min(n_x, n_y) < 2 or len(x) < 10:
        return 0.0
    if n_x <= min(2 * n_y, len(x) / 5) and len(np.unique(x + 1j * y)) == n_x:
        return 1.0
    if classify or not numeric:
        return 0.0
    return float(max(abs(np.corrcoef(x, y)[0, 1]), abs(np.corrcoef(_ranks(x), _ranks(y))[0, 1])))


def _sentinel(values: Array) -> int | None:
    for value in _SENTINELS:
        others = values[(values != value) & ~np.isnan(values)]
        if (
            (values == value).sum() > 2
            and len(others)
            and (value < others.min() - 100 or value > 3 * abs(others).max())
        ):
            return value
    return None


def _is_label(name: str, kind: str, y: Array) -> bool:
    distinct = np.unique(y[~np.isnan(y)])
    coded = kind == "number" and (distinct % 1 == 0).all() and len(distinct) <= len(y) / 4
    named = bool(_LABEL_WORDS & set(_words(name)))
    return kind == "category" or len(distinct) <= 2 or bool(coded and len(distinct) <= (50 if named else 3))


def _reason_to_drop(name: str, kind: str, x: Array, levels: tuple[str, ...], unnamed: bool) -> str | None:
    filled = x[~np.isnan(x)]
    distinct = len(np.unique(filled))
    if distinct == 0 or (distinct == 1 and (kind != "category" or len(filled) == len(x))):
        return "empty" if distinct == 0 else "the same in every row"
    if kind == "category" and distinct > max(15, len(filled) / 2):
        return "free text" if sum(" " in level for level in levels) > distinct / 2 else "an ID, or nearly one"
    whole = kind != "date" and (filled % 1 == 0).all() and distinct == len(filled)
    counts_rows = kind == "number" and len(x) > 20 and filled[0] in (0, 1) and (np.diff(filled) == 1).all()
    return "an ID" if whole and (unnamed or counts_rows or _named_as_id(name)) else None


def judge(table: Table, targets: list[str], task: str | None) -> Roles:
    table.require(targets, "--target")
    kind, y, _ = _values(table, targets[0])
    roles = Roles(task == "classification" if task else len(targets) == 1 and _is_label(targets[0], kind, y))
    if not roles.classify and len(distinct := np.unique(y[~np.isnan(y)])) <= 20 and len(targets) == 1:
        roles.hints.append(
            f"{targets[0]} has {len(distinct)} values. If they are labels, run init with task=classification."
        )
    suspects = [_sentinel(y)] if kind == "number" else []
    inputs = table.inputs(targets)
    for name in inputs:
        try:
            kind, x, levels = _values(table, name)
        except UserError:
            if not _named_as_id(name):
                raise
            kind, x, levels = "category", table.columns([name], {name: "category"}).codes[:, 0].astype(float), ("",)
        filled = x[~np.isnan(x)]
        count, complete = len(np.unique(filled)), not (np.isnan(x) & ~np.isnan(y)).any()
        coded = len(levels) >= 20 and all(re.fullmatch(r"[A-Za-z]+[-_ ]?\d{2,}", level) for level in levels[:200])
        is_id = kind != "date" and (filled % 1 == 0).all() and (_named_as_id(name) or coded)
        likeness = _likeness(x, y, kind != "category", roles.classify) if len(inputs) > 1 else 0.0
        if likeness > 0.9999:
            roles.dropped[name] = f"a copy of {targets[0]}"
        elif is_id and 10 <= count < len(filled) and complete:
            roles.repeating[name] = count
        elif is_id and count > max(10, len(filled) / 2):
            roles.dropped[name] = "an ID"
        elif len(inputs) > 1 and (reason := _reason_to_drop(name, kind, x, levels, name in table.unnamed)):
            roles.dropped[name] = reason
        elif kind == "date":
            roles.dates[name] = complete and count >= 12
        elif likeness > 0.97:
            roles.hints.append(
                f"{name} follows the target closely (r = {likeness:.3f}). Drop it if it is not known in advance."
            )
        suspects += [_sentinel(x)] if kind == "number" and name not in roles.dropped else []
    for value in sorted(set(suspects) - {None}, key=str):
        roles.hints.append(f"{value} looks like a code for missing. If it is, add `missing: [{value}]` under data.")
    return roles
