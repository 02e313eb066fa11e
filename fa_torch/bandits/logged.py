"""Read a table of logged rounds, for off-policy evaluation or for a live bandit to start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.inputs import Input
from fa_torch.bandits.logged_cells import TEXT_KEYS, key_of, meant, read_contexts, read_lists, refuse, spellings
from fa_torch.bandits.vectors import check_magnitudes
from fa_torch.config.offpolicy import LogConfig
from fa_torch.data.columns import Columns
from fa_torch.data.tables import Table, read_table
from fa_torch.data.tables.cells import is_number
from fa_torch.errors import UserError

OWN_COLUMNS = ("decision_id", "decision_time", "action", "reward", "propensity", "offered", TEXT_KEYS)  # Of an export.


@dataclass(frozen=True)
class Logged:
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
    def fingerprint(self) -> str:
        columns, taken = self.columns, [self.arms[arm] for arm in np.unique(self.actions)]
        digest = xxhash.xxh3_128(ascii((columns.number_names, columns.category_names, columns.levels, taken)).encode())
        for values in (columns.numbers, columns.codes, self.actions, self.rewards, self.propensities, self.offer):
            digest.update(values.tobytes())
        digest.update(b"" if self.offers is None else self.offers.tobytes())
        return digest.hexdigest()


def place_names(words: Sequence[str], arms: list[str]) -> Array:
    """Each name's place in `arms`, to which new ones are added."""
    places = {meant(arm): place for place, arm in enumerate(arms)} | {arm: place for place, arm in enumerate(arms)}
    for word in words:
        if word not in places:
            places[word] = places.setdefault(meant(word), len(arms))
            if places[word] == len(arms):
                arms.append(meant(word))
    if len(arms) > limits.ARMS:
        raise UserError(f"There are {len(arms):,} distinct actions; the limit is {limits.ARMS:,}. Check data.action.")
    return np.array([places[word] for word in words], dtype=np.int64)


def read_actions(table: Table, column: str, key: str, arms: list[str]) -> Array:
    """(N,) places in `arms`, to which new names are added. Any text is a name, even None or NA."""
    table.require(column, key)
    words, places = spellings(table, column)
    if (empty := np.array([not word.strip() for word in words])[places]).any():
        raise refuse(table, empty.argmax(), column, "the action is missing")
    used = sorted(np.unique(places).tolist(), key=words.__getitem__)
    found = np.zeros(len(words), dtype=np.int64)
    found[used] = place_names([words[at] for at in used], arms)
    actions: Array = found[places]
    return actions


def _read_numbers(table: Table, column: str, key: str) -> Array:
    table.require(column, key)
    wordy = key == "data.reward" and not is_number(table.cells[table.match([column])[0]])
    words, places = spellings(table, column) if wordy else ([], np.empty(0, np.int64))
    if words and {word.lower() for word in words} <= {"true", "false"}:
        return np.array([word.lower() == "true" for word in words], dtype=np.float64)[places]
    found = table.columns([column], {column: "number"})
    if found.specs[0].kind != "number":
        raise UserError(f"{key}: {column} should hold numbers. Remove it from data.types.")
    values = found.numbers[:, 0] / (100 if found.specs[0].unit == "%" and key == "data.propensity" else 1)
    if np.isnan(values).any():
        hint = ". If no click means 0, write 0" if key == "data.reward" else ""
        raise refuse(table, np.isnan(values).argmax(), column, f"the {key.removeprefix('data.')} is missing{hint}")
    return values


def _read_offers(table: Table, column: str, arms: list[str]) -> tuple[list[Array], Array]:
    table.require(column, "data.offered")
    listed, offer = read_lists(table, column, "actions", 1)
    distinct = list(dict.fromkeys(name for names in listed for name in names))
    found = dict(zip(distinct, place_names(distinct, arms), strict=True))
    return [np.array([found[name] for name in names]) for names in listed], offer


def read_logged(
    source: Any,
    config: LogConfig,
    inputs: Sequence[Input] = (),
    arms: Sequence[str] = (),
    *,
    weighted: bool = True,
    besides: Sequence[str] = (),
) -> Logged:
    """inputs and arms: those of an agent, whose kinds and spellings the table is read with.

    weighted: whether propensities and offers are needed. besides: further columns that are no context.
    """
    table, known = read_table(source, config), list(arms)
    if not len(table):
        raise UserError(f"{table.source} has no rows. An export leaves out decisions that are inside reward_window.")
    column = config.offered or ("offered" if "offered" in table.names else None)
    listed, offer = _read_offers(table, column, known) if column and weighted else ([], np.zeros(len(table), np.int64))
    actions = read_actions(table, config.action, "data.action", known)
    rewards = _read_numbers(table, config.reward, "data.reward")
    check_magnitudes(rewards[:, None], [config.reward], table.source, table.rows)
    propensities = _read_numbers(table, config.propensity, "data.propensity") if weighted else np.ones(len(table))
    for row in np.flatnonzero((propensities < 1 / limits.MAGNITUDE) | (propensities > 1))[:1]:
        problem = f"{propensities[row]:g} cannot be the probability of an action that was taken"
        raise refuse(table, row, config.propensity, f"{problem}, which is above 0 and at most 1")
    offers = None
    if listed:
        offers = np.zeros((len(listed), len(known)), dtype=bool)
        for own, places in zip(offers, listed, strict=True):
            own[places] = True
        for row in np.flatnonzero(~offers[offer, actions])[:1]:
            raise refuse(table, row, config.action, f"{known[actions[row]]!r} is not among that row's {column}")
    own_columns = config.action, config.reward, config.propensity, column or "", *OWN_COLUMNS[:2], TEXT_KEYS
    names = table.inputs([*own_columns, *besides])
    return Logged(table, read_contexts(table, names, inputs), known, actions, rewards, propensities, offers, offer)
