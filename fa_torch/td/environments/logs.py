"""A table of logged transitions, as an environment that replays them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.config.td import FeaturesConfig, TDEnvConfig
from fa_torch.data.constancy import is_constant
from fa_torch.data.tables import Table, read_table
from fa_torch.errors import UserError
from fa_torch.features.bases import AUTO_LOGGED_STATES, AUTO_STATES
from fa_torch.features.space import StateVariable
from fa_torch.td.environments.description import EnvDescription
from fa_torch.td.environments.dynamics import log_env

if TYPE_CHECKING:
    import pandas as pd

_FLAGS = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], 1.0)
_FLAGS |= dict.fromkeys(["0", "0.0", "false", "f", "no", "n"], 0.0)
_SAMPLE = 2000
_FEW_STATES = 20  # So few numbers are taken for IDs even if they do not recur.


def _refuse(table: Table, name: str, wrong: Array, problem: str) -> None:
    if wrong.any():
        raise UserError(f"{table.source}, row {table.rows[wrong.argmax()]}, column {name}: {problem}.")


def _numbers(table: Table, name: str, key: str) -> Array:
    table.require(name, key)
    column = table.columns([name], {name: "number"})
    if not column.number_names:
        raise UserError(f"{key}: {name} must hold numbers. Remove it from env.types.")
    _refuse(table, name, ~np.isfinite(column.numbers[:, 0]), "a number is needed here")
    return column.numbers[:, 0]


def _labels(table: Table, name: str) -> tuple[Array, tuple[str, ...]]:
    column = table.columns([name], {name: "category"})
    if not column.category_names:
        raise UserError(f"env.types: {name} must be read as a category here. Remove it.")
    return column.codes[:, 0], column.levels[0]


def _terminal(table: Table, name: str | None) -> Array:
    if name is None:
        return np.zeros(len(table), dtype=bool)
    table.require(name, "env.terminal")
    column = table.columns([name])
    if column.number_names:
        flags = column.numbers[:, 0]
    else:
        meanings = [_FLAGS.get(level.lower(), np.nan) for level in column.levels[0]]
        flags = np.array([*meanings, np.nan])[column.codes[:, 0]]
    _refuse(table, name, (flags != 0) & (flags != 1), "the flag should be true or false, or 1 or 0")
    return np.asarray(flags == 1)


def _column_pairs(table: Table, config: TDEnvConfig) -> list[tuple[str, str]]:
    usable = table.inputs([])
    names = config.state or [name for name in usable if f"next_{name}" in usable]
    if not names:
        raise UserError(
            f"{table.source} has no columns named like x and next_x. List the state's columns under env.state, "
            "and the next state's under env.next_state."
        )
    following = config.next_state or [f"next_{name}" for name in names]
    if len(following) != len(names):
        raise UserError(f"env.next_state: {following} should name one column for each of {names}.")
    table.require(names, "env.state")
    table.require(following, "env.next_state")
    return list(zip(names, following, strict=True))


def _variable(table: Table, name: str, next_name: str, terminal: Array) -> tuple[StateVariable, Array, Array]:
    """A state variable, and its values before and after each step. A terminal state's cell is ignored."""
    column = table.columns([name])
    if column.number_names:
        now, later = column.numbers[:, 0], np.full(len(table), np.nan)
        going = np.flatnonzero(~terminal)
        if len(going):
            later[going] = _rows(table, going).read_as([replace(column.specs[0], name=next_name)]).numbers[:, 0]
        levels: list[str] = []
    else:
        (codes, own), (next_codes, others) = _labels(table, name), _labels(table, next_name)
        levels = sorted({*own, *(others[code] for code in np.unique(next_codes[~terminal]) if code >= 0)})
        places = {level: float(place) for place, level in enumerate(levels)}
        now = np.array([*(places[level] for level in own), np.nan])[codes]
        later = np.array([*(places.get(level, np.nan) for level in others), np.nan])[next_codes]
    later = np.where(terminal, now, later)
    _refuse(table, name, ~np.isfinite(now), "the state is missing")
    _refuse(table, next_name, ~np.isfinite(later), "the next state is missing, though the row is not terminal")
    low, high = float(min(now.min(), later.min())), float(max(now.max(), later.max()))
    if levels:
        return StateVariable(name, low, high, whole=True, nominal=True, levels=levels), now, later
    whole = bool((now % 1 == 0).all() and (later % 1 == 0).all())
    spread = 0.0 if is_constant(now.std(), now.mean()) else float(now.std())
    return StateVariable(name, low, high, whole=whole, moments=(float(now.mean()), spread)), now, later


def _holds_ids(own: StateVariable, now: Array, features: FeaturesConfig) -> bool:
    """Whether a log's only state column holds numbers too far apart for a table to have a place for each between."""
    if own.levels or not own.whole or (features.low, features.high) != (None, None):
        return False
    if features.name != "auto":
        return features.name == "tabular" and own.count > limits.FEATURES
    distinct = len(np.unique(now))
    return own.count > AUTO_LOGGED_STATES and distinct <= min(AUTO_STATES, max(_FEW_STATES, len(now) / 2))


def _as_ids(own: StateVariable, now: Array, later: Array) -> tuple[StateVariable, Array, Array]:
    ids = np.union1d(now, later)
    if np.abs(ids).max() >= 2**53:
        raise UserError(f"{own.name} holds IDs too long to be read as numbers. Make it a category in env.types.")
    levels = [str(int(number)) for number in ids]
    named = StateVariable(own.name, 0, len(ids) - 1, whole=True, nominal=True, levels=levels)
    return named, np.searchsorted(ids, now).astype(float), np.searchsorted(ids, later).astype(float)


def _rows(table: Table, rows: Array) -> Table:
    return replace(table, cells=[column.take(rows) for column in table.cells], rows=table.rows[rows])


def read_log(config: TDEnvConfig, features: FeaturesConfig, frame: "pd.DataFrame | None") -> EnvDescription:
    if frame is None and config.path is None:
        raise UserError("env.name: table needs env.path, a table of logged transitions.")
    table = read_table(frame if frame is not None else str(config.path), config, section="env")
    if not len(table):
        raise UserError(f"{table.source} has no rows.")
    terminal, reward = _terminal(table, config.terminal), _numbers(table, config.reward, "env.reward")
    ratio = np.ones(len(table))
    if config.ratio is not None:
        ratio = _numbers(table, config.ratio, "env.ratio")
        _refuse(table, config.ratio, ratio < 0, "an importance ratio cannot be negative")
    columns, notes = [_variable(table, *pair, terminal) for pair in _column_pairs(table, config)], table.notes
    if len(columns) == 1 and _holds_ids(*columns[0][:2], features):
        columns = [_as_ids(*columns[0])]
        notes = [*notes, f"{columns[0][0].name} is read as IDs. If it is a measurement, set features.name: raw."]
    space, now, later = zip(*columns, strict=True)
    states, next_states = np.column_stack(now), np.column_stack(later)
    # An episode goes on only while each row starts where the last one ended.
    cut = np.append((next_states[:-1] != states[1:]).any(axis=1), True) & ~terminal
    log = np.column_stack([reward, terminal, cut, ratio, states, next_states])
    env = log_env(log, config.shuffle)
    sample = states[:: -(-len(states) // _SAMPLE)].copy()
    note = (
        f"{len(log):,} transitions in {len(env.starts):,} episodes, of which {int(terminal.sum()):,} end in a "
        f"terminal state. The state is {', '.join(own.name for own in space)}."
    )
    # Stored runs hold this hash, so its text keeps the name that the class had in format 1.
    fingerprint = xxhash.xxh3_128_hexdigest(log.tobytes() + repr(space).replace("StateVariable(", "Input(").encode())
    return EnvDescription(space, env, sample=lambda: sample, fingerprint=fingerprint, notes=(*notes, note))
