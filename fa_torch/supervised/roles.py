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
_QUANTITIES = {"x", "t", "time", "year", "month", "week", "day", "hour", "minute", "second", "step", "age", "dose"}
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


def _likeness(x: Array, y: Array, numeric: bool, classify: bool) -> tuple[bool, float]:
    """Whether a column restates the target in other units or other words, and its rank correlation with it."""
    if not numeric:  # An empty cell can give the target away as well as a word can.
        x = np.nan_to_num(x, nan=-1)
    both = np.flatnonzero(~np.isnan(x) & ~np.isnan(y))
    x, y = (values[both[:: 1 + len(both) // _SAMPLE]] for values in (x, y))
    n_x, n_y = len(np.unique(x)), len(np.unique(y))
    if min(n_x, n_y) < 2 or len(x) < 10:
        return False, 0.0
    if n_x <= min(2 * n_y, len(x) / 5) and len(np.unique(x + 1j * y)) == n_x:
        return True, 0.0
    if classify or not numeric:
        return False, 0.0
    logs = [(np.log(a), b) for a, b in ((x, y), (y, x)) if a.min() > 0]
    straight = _correlation(x, y) > 1 - 1e-5 or any(_correlation(*pair) > 1 - 1e-6 for pair in logs)
    return straight, _correlation(_ranks(x), _ranks(y))


def _correlation(x: Array, y: Array) -> float:
    return float(abs(np.corrcoef(x, y)[0, 1]))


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
    counts_rows = counts_rows and not _QUANTITIES & {word.removesuffix("s") for word in _words(name)}
    return "an ID" if whole and (unnamed or counts_rows or _named_as_id(name)) else None


def _judge_column(roles: Roles, table: Table, name: str, targets: dict[str, Array], n_inputs: int) -> Array | None:
    """Record what the column is for. Returns its values if it is an input of numbers."""
    try:
        kind, x, levels = _values(table, name)
    except UserError:
        if not _named_as_id(name):
            raise
        kind, x, levels = "category", table.columns([name], {name: "category"}).codes[:, 0].astype(float), ("",)
    filled, labelled = x[~np.isnan(x)], ~np.isnan(next(iter(targets.values())))
    count = len(np.unique(filled))
    coded = len(levels) >= 20 and all(re.fullmatch(r"[A-Za-z]+[-_]?\d{2,}", level) for level in levels[:200])
    is_id = kind != "date" and (filled % 1 == 0).all() and (_named_as_id(name) or coded)
    of_people = any(person in name.lower() for person in _PEOPLE)
    alike = {target: _likeness(x, y, kind != "category", roles.classify) for target, y in targets.items()}
    target = max(alike, key=alike.__getitem__)
    straight, rank = alike[target]
    if is_id and (3 if of_people else 10) <= count < len(filled) and n_inputs > 1:
        roles.repeating[name] = count
    elif is_id and count > max(10, len(filled) / 2):
        roles.dropped[name] = "an ID"
    elif straight or (rank > 1 - 1e-9 and n_inputs > 2):  # Beside few others, it may be a smooth curve's input.
        roles.dropped[name] = f"a copy of {target}"
    elif reason := _reason_to_drop(name, kind, x, levels, name in table.unnamed):
        roles.dropped[name] = reason
    elif kind == "date":
        roles.dates[name] = count >= 12 and not np.isnan(x[labelled]).any()
    elif is_id:
        roles.hints.append(f"{name} is an input. If new rows will have new values of it, make it validation.group.")
    elif rank > 0.97:
        roles.hints.append(f"{name} follows {target} closely (r = {rank:.3f}). Drop it if it is not known in advance.")
    return x if kind == "number" and name not in roles.dropped else None


def judge(table: Table, targets: list[str], task: str | None) -> Roles:
    table.require(targets, "--target")
    kinds, values, _ = zip(*(_values(table, name) for name in targets), strict=True)
    y, single = values[0], len(targets) == 1
    roles = Roles(task == "classification" if task else single and _is_label(targets[0], kinds[0], y))
    if not roles.classify and single and (count := len(np.unique(y[~np.isnan(y)]))) <= 20:
        roles.hints.append(f"{targets[0]} has {count} values. If they are labels, run init with task=classification.")
    inputs, suspects = table.inputs(targets), {_sentinel(y) if kinds[0] == "number" else None}
    for name in inputs:
        x = _judge_column(roles, table, name, dict(zip(targets, values, strict=True)), len(inputs))
        suspects.add(None if x is None else _sentinel(x))
    if inputs and len(roles.dropped) + len(roles.repeating) == len(inputs):  # Something must be left to learn from.
        last = max(roles.dropped or inputs, key=lambda name: roles.dropped.get(name, "").startswith("a copy"))
        roles.repeating.pop(last, None)
        roles.hints.append(f"{last} looks like {roles.dropped.pop(last, 'an ID')}, but no other input is left.")
    for value in sorted(suspects - {None}, key=str):
        roles.hints.append(f"{value} looks like a code for missing. If it is, add `missing: [{value}]` under data.")
    return roles
