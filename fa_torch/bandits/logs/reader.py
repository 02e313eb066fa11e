"""Read a table of logged rounds, for off-policy evaluation or for a live bandit to start from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.inputs import ContextInput, check_magnitudes
from fa_torch.bandits.logs import cells
from fa_torch.bandits.logs.cells import TEXT_KEYS, canonical_name, cell_error, distinct_cells, key_of
from fa_torch.config.offpolicy import LogConfig
from fa_torch.data.columns import Columns
from fa_torch.data.tables import Table, read_table
from fa_torch.data.tables.cells import is_number
from fa_torch.data.tables.table import normalized_name
from fa_torch.errors import UserError

OWN_COLUMNS = ("decision_id", "decision_time", "action", "reward", "propensity", "offered", TEXT_KEYS)  # Of an export.
_PROPENSITY_NAMES = re.compile(
    r".*propensit.*|pscores?|(log|logged|logging|behaviou?r|policy|action|arm|chosen|choice|selection|sampling|"
    r"treatment|assignment)*(p|ps|pi|probs?|proba|probability)(of)?(action|arm|chosen|logged|logging|score)*"
)


@dataclass(frozen=True)
class LoggedRounds:
    table: Table
    columns: Columns  # The contexts.
    arms: list[str]  # Those that were taken, and any others that were on offer.
    actions: Array  # (N,) places in `arms`.
    rewards: Array
    propensities: Array
    offers: Array | None  # (sets, A) bool, if the log says what was on offer,
    offer: Array  # and (N,) the set of each row.

    def contexts(self) -> Iterator[dict[str, str | float]]:
        """Each row as a live bandit would have been given it."""
        columns = self.columns
        numbers, categories = ([key_of(name) for name in own] for own in (columns.number_names, columns.category_names))
        for values, codes in zip(columns.numbers, columns.codes, strict=True):
            context: dict[str, str | float] = {k: v for k, v in zip(numbers, values.tolist(), strict=True) if v == v}
            found = zip(categories, columns.levels, codes.tolist(), strict=True)
            yield context | {key: levels[code] for key, levels, code in found if code >= 0}

    @cached_property
    def ids(self) -> list[str]:
        """Each row's decision_id, or "" for none."""
        column = _id_column(self.table)
        words, places = distinct_cells(self.table, column) if column else ([""], np.zeros(len(self.table), np.int64))
        return [canonical_name(words[place]) for place in places.tolist()]

    @cached_property
    def fingerprint(self) -> str:
        columns, taken = self.columns, [self.arms[arm] for arm in np.unique(self.actions)]
        digest = xxhash.xxh3_128(ascii((columns.number_names, columns.category_names, columns.levels, taken)).encode())
        for values in (columns.numbers, columns.codes, self.actions, self.rewards, self.propensities, self.offer):
            digest.update(values.tobytes())
        digest.update(b"" if self.offers is None else self.offers.tobytes())
        return digest.hexdigest()


def place_names(words: Sequence[str], arms: list[str]) -> Array:
    """Each name's place in `arms`, to which new ones are added."""
    places = {canonical_name(arm): place for place, arm in enumerate(arms)}
    places |= {arm: place for place, arm in enumerate(arms)}
    for word in words:
        if word not in places:
            places[word] = places.setdefault(canonical_name(word), len(arms))
            if places[word] == len(arms):
                arms.append(canonical_name(word))
    if len(arms) > limits.ARMS:
        raise UserError(f"There are {len(arms):,} distinct actions; the limit is {limits.ARMS:,}. Check data.action.")
    return np.array([places[word] for word in words], dtype=np.int64)


def read_actions(table: Table, column: str, key: str, arms: list[str]) -> Array:
    """(N,) places in `arms`, to which new names are added. Any text is a name, even None or NA."""
    table.require(column, key)
    words, places = distinct_cells(table, column)
    if (empty := np.array([not word.strip() for word in words])[places]).any():
        raise cell_error(table, empty.argmax(), column, "the action is missing")
    used = sorted(np.unique(places).tolist(), key=words.__getitem__)
    found = np.zeros(len(words), dtype=np.int64)
    found[used] = place_names([words[at] for at in used], arms)
    actions: Array = found[places]
    return actions


def _read_numbers(table: Table, column: str, key: str) -> Array:
    table.require(column, key)
    has_text = key == "data.reward" and not is_number(table.cells[table.match([column])[0]])
    words, places = distinct_cells(table, column) if has_text else ([], np.empty(0, np.int64))
    if words and {word.lower() for word in words} <= {"true", "false"}:
        return np.array([word.lower() == "true" for word in words], dtype=np.float64)[places]
    found = table.columns([column], {column: "number"})
    if found.specs[0].kind != "number":
        raise UserError(f"{key}: {column} should hold numbers. Remove it from data.types.")
    values = found.numbers[:, 0] / (100 if found.specs[0].unit == "%" and key == "data.propensity" else 1)
    if np.isnan(values).any():
        hint = ". If no click means 0, write 0" if key == "data.reward" else ""
        raise cell_error(table, np.isnan(values).argmax(), column, f"the {key.removeprefix('data.')} is missing{hint}")
    return values


def _read_offers(table: Table, column: str, arms: list[str]) -> tuple[list[Array], Array]:
    table.require(column, "data.offered")
    listed, offer = cells.read_lists(table, column, "actions", 1)
    distinct = list(dict.fromkeys(name for names in listed for name in names))
    found = dict(zip(distinct, place_names(distinct, arms), strict=True))
    return [np.array([found[name] for name in names]) for names in listed], offer


def _id_column(table: Table) -> str | None:
    return next((name for name in table.inputs([]) if normalized_name(name) == "decisionid"), None)


def reused_id(table: Table, row: int, decision_id: str) -> UserError:
    problem = f"{decision_id[:60]!r} was already used for another action. Correct it, or drop the column"
    return cell_error(table, row, _id_column(table) or "", problem)


def _without_repeats(table: Table, config: LogConfig, default_reward: float) -> Table:
    """Keep one row for each decision_id: the last whose reward is not the default, which a late reward replaces."""
    if not (column := _id_column(table)):
        return table
    words, ids = distinct_cells(table, column)
    if np.bincount(ids).max() == 1:
        return table
    rows = np.arange(len(table))
    ids = np.where(np.array([not word.strip() for word in words])[ids], len(words) + rows, ids)
    actions = read_actions(table, config.action, "data.action", [])
    order = np.lexsort((rows, _read_numbers(table, config.reward, "data.reward") != default_reward, ids))
    repeated = ids[order[:-1]] == ids[order[1:]]
    for row in order[1:][repeated & (actions[order[:-1]] != actions[order[1:]])][:1]:
        raise reused_id(table, row, words[ids[row]])
    kept = np.sort(order[np.append(~repeated, True)])
    notes = [f"Left out {repeated.sum():,} rows that repeat a {column}."] if repeated.any() else []
    columns = [own.take(kept) for own in table.cells]
    return replace(table, cells=columns, rows=table.rows[kept], notes=table.notes + notes)


def _propensity_columns(table: Table, names: list[str], inputs: Sequence[ContextInput]) -> list[str]:
    """Columns with a propensity's name and values, unless they are known to be part of the context."""
    if TEXT_KEYS in table.names:  # An export: all but its own columns came from contexts.
        return [name for name in names if name == "propensity"]
    known, found = {entry.key for entry in inputs} | table.options.types.keys(), []
    for name in names:
        if name not in known and _PROPENSITY_NAMES.fullmatch(re.sub(r"\W", "", normalized_name(name))):
            column = table.columns([name])
            values = column.numbers / (100 if column.specs[0].unit == "%" else 1)
            if "propensit" in normalized_name(name) or (values.size and not ((values <= 0) | (values > 1)).any()):
                found.append(name)
    return found


def read_logged(
    source: Any,
    config: LogConfig,
    inputs: Sequence[ContextInput] = (),
    arms: Sequence[str] = (),
    *,
    weighted: bool = True,
    excluded: Sequence[str] = (),
    default_reward: float = 0.0,
) -> LoggedRounds:
    """inputs and arms: those of an agent, whose kinds and spellings the table is read with.

    weighted: whether propensities and offers are needed. excluded: further columns that are no context.
    """
    table, known = read_table(source, config), list(arms)
    if not len(table):
        raise UserError(f"{table.source} has no rows. An export leaves out decisions that are inside reward_window.")
    table = _without_repeats(table, config, default_reward)
    column = config.offered or ("offered" if "offered" in table.names else None)
    listed, offer = _read_offers(table, column, known) if column and weighted else ([], np.zeros(len(table), np.int64))
    actions = read_actions(table, config.action, "data.action", known)
    rewards = _read_numbers(table, config.reward, "data.reward")
    check_magnitudes(rewards[:, None], [config.reward], table.source, table.rows)
    propensities = _read_numbers(table, config.propensity, "data.propensity") if weighted else np.ones(len(table))
    for row in np.flatnonzero((propensities < 1 / limits.MAGNITUDE) | (propensities > 1))[:1]:
        problem = f"{propensities[row]:g} cannot be the probability of an action that was taken"
        raise cell_error(table, row, config.propensity, f"{problem}, which is above 0 and at most 1")
    offers = None
    if listed:
        offers = np.zeros((len(listed), len(known)), dtype=bool)
        for own, places in zip(offers, listed, strict=True):
            own[places] = True
        for row in np.flatnonzero(~offers[offer, actions])[:1]:
            raise cell_error(table, row, config.action, f"{known[actions[row]]!r} is not among that row's {column}")
    own_columns = config.action, config.reward, config.propensity, column or "", *OWN_COLUMNS[:2], TEXT_KEYS
    names = table.inputs([*own_columns, _id_column(table) or "", *excluded])
    for name in _propensity_columns(table, names, inputs):
        names.remove(name)
        table.notes.append(f"{name} looks like a propensity, so it is no input. List it under data.types if it is one.")
    contexts = cells.read_contexts(table, names, inputs)
    return LoggedRounds(table, contexts, known, actions, rewards, propensities, offers, offer)
