"""Read a log's cells: names, lists of names, and contexts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.inputs import ContextInput, check_magnitudes
from fa_torch.data.columns import Columns, ColumnSpec
from fa_torch.data.tables import Table
from fa_torch.data.tables.cells import factorize
from fa_torch.data.tables.kinds import Kind
from fa_torch.errors import UserError

PREFIX = "context."  # Of a context's key that would be taken for one of an export's own columns.
TEXT_KEYS = "text_keys"  # An export's list of the columns in which a row holds a string, which CSV cannot show.


def key_of(column: str) -> str:
    return column.removeprefix(PREFIX)


def cell_error(table: Table, row: int | np.integer[Any], column: str, problem: str) -> UserError:
    return UserError(f"{table.source}, row {table.rows[row]}, column {column}: {problem}.")


def distinct_cells(table: Table, column: str) -> tuple[list[str], Array]:
    """A column's distinct cells, and each row's place among them."""
    values, places = factorize(table.cells[table.match([column])[0]])
    return [word or "" for word in values.to_pylist()], places


def _unescaped(word: str) -> str:
    return word[1:] if word[:2] in ("'=", "'+", "'-", "'@") else word


def canonical_name(word: str) -> str:
    """Undo what a spreadsheet does to a name: 3.0 is 3, and '@a is @a."""
    word = _unescaped(word.strip())
    return word[:-2] if word.endswith(".0") and word[:-2].lstrip("-").isdigit() else word


def read_lists(table: Table, column: str, what: str, fewest: int) -> tuple[list[list[str]], Array]:
    """A column's distinct JSON lists of names, and each row's place among them."""
    words, places = distinct_cells(table, column)
    used, first, own = np.unique(places, return_index=True, return_inverse=True)
    listed = []
    for at, row in zip(used, first, strict=True):
        try:
            names = json.loads(words[at])
        except ValueError:
            names = None
        if not (isinstance(names, list) and len(names) >= fewest and all(type(name) in (str, int) for name in names)):
            raise cell_error(table, row, column, f'{words[at][:60]!r} should be a list of {what}, such as ["a", "b"]')
        listed.append([str(name) for name in names])
    return listed, own


def _text_rows(table: Table, names: list[str]) -> dict[str, Array]:
    """For each column in which an export held strings, (N,) whether a row did."""
    if TEXT_KEYS not in table.inputs([]):
        return {}
    listed, own = read_lists(table, TEXT_KEYS, "columns", 0)
    sets = [set(found) for found in listed]
    marked = set().union(*sets) - table.options.types.keys()
    return {name: np.array([name in found for found in sets])[own] for name in names if name in marked}


def _with_text(columns: Columns, table: Table, name: str, text: Array) -> Columns:
    """Add a column whose `text` rows are categories, whatever they look like. Any other cell is a number."""
    words, places = distinct_cells(table, name)
    specs, numbers = [ColumnSpec(name, "category")], []
    if len(rows := np.flatnonzero(~text & np.array([bool(word) for word in words])[places])):
        part = replace(table, cells=[cells.take(rows) for cells in table.cells], rows=table.rows[rows])
        specs, numbers = [*specs, ColumnSpec(name, "number")], [np.full(len(table), np.nan)]
        numbers[0][rows] = part.columns([name], {name: "number"}).numbers[:, 0]
    return Columns(
        (*columns.specs, *specs),
        np.column_stack([columns.numbers, *numbers]),
        np.column_stack([columns.codes, np.where(text, places, -1)]),
        (*columns.levels, tuple(words)),
    )


def read_contexts(table: Table, names: list[str], inputs: Sequence[ContextInput]) -> Columns:
    """A key that an agent knows only as a category is read as one, in the agent's own spellings."""
    known: dict[str, list[str]] = {}
    for entry in inputs:
        if entry.kind == "level":
            known.setdefault(entry.key, []).append(entry.level)
    marked, labels = _text_rows(table, names), known.keys() - {entry.key for entry in inputs if entry.is_number}
    kinds: dict[str, Kind] = {name: "category" for name in names if key_of(name) in labels}
    columns = table.columns([name for name in names if name not in marked], kinds)
    for name, text in marked.items():
        columns = _with_text(columns, table, name, text)
    check_magnitudes(columns.numbers, columns.number_names, table.source, table.rows)
    codes, levels = columns.codes.astype(np.int32), []
    for name, own, words in zip(columns.category_names, codes.T, columns.levels, strict=True):
        agent_levels = known.get(key_of(name), [])
        exact, alike = set(agent_levels), {canonical_name(level): level for level in agent_levels}
        spell = _unescaped if name in marked else canonical_name
        words = tuple(word if word in exact else alike.get(canonical_name(word), spell(word)) for word in words)
        levels.append(tuple(sorted({words[code] for code in np.unique(own[own >= 0]).tolist()})))
        places = {level: place for place, level in enumerate(levels[-1])}
        own[:] = np.array([*(places.get(word, -1) for word in words), -1])[own]
    return replace(columns, codes=codes, levels=tuple(levels))
