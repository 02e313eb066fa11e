"""A table whose cells are as the source holds them, until columns are asked for."""

import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.config.table import TableConfig
from fa_torch.data.columns import Columns, ColumnSpec
from fa_torch.data.tables import faults, numbers
from fa_torch.data.tables.cells import CellError, Cells, TypedColumn, as_text, is_text, trim
from fa_torch.data.tables.kinds import ColumnRequest, Kind, WholeColumn, read_column, store
from fa_torch.errors import UserError, suggest

ONE_COLUMN = "\x1f"  # The separator of a file that needs none.
_THREADED_ROWS = 20_000
_MARKS = {"point": ".", "comma": ","}


def normalized_name(name: str) -> str:
    """What `Sale Price` and `sale_price` share."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(eq=False, repr=False)
class Table:
    source: str  # For messages.
    names: list[str]
    cells: list[Cells]  # One entry per name.
    rows: Array  # Each row's line or sheet row in the source, from 1.
    options: TableConfig
    section: str = "data"
    separator: str | None = None  # Of a text file.
    decimal: str | None = None  # The mark of columns that were parsed as numbers already.
    index: frozenset[str] = frozenset()  # Columns that are a saved index, and so no inputs.
    notes: list[str] = field(default_factory=list)  # What reading left out or changed, in sentences for the user.
    unnamed: frozenset[str] = frozenset()  # Columns whose names were made up.
    whole: "Table | None" = None  # The table that this one is a chunk of.

    def __len__(self) -> int:
        return len(self.rows)

    def require(self, names: Iterable[str], key: str) -> None:
        """Refuse a name, given under the config key, that is no column."""
        for name in [names] if isinstance(names, str) else names:
            if name not in self._places:
                raise UserError(f"{key}: {self._lacks(name)}")

    def inputs(self, exclude: Iterable[str]) -> list[str]:
        """All columns but the excluded ones, those under `drop`, and a saved index."""
        self.require(self.options.drop, f"{self.section}.drop")
        self.require(self.options.types, f"{self.section}.types")
        left_out = {*exclude, *self.options.drop, *(self.index - set(self.options.types))}
        return [name for name in self.names if name not in left_out]

    def columns(self, names: Sequence[str], kinds: Mapping[str, Kind] | None = None) -> Columns:
        """The named columns, typed. `kinds` forces some, unless the config's `types` does."""
        options, forced = self.options, {**(kinds or {}), **self.options.types}
        places = [self._place(name) for name in names]
        given = _MARKS.get(options.decimal or "")
        mark = given or self.decimal or self._shown_mark(range(len(self.names))) or self._usual_mark
        shared = (tuple(options.missing), mark, self.separator, "", options.date_order)
        requests = [
            ColumnRequest(
                ColumnSpec(name, forced.get(name, "number"), *shared),
                forced=name in forced,
                declared=name in options.types,
                guessed=not given,
            )
            for name in names
        ]
        columns, constants = self._read(places, requests).measured()
        self._note(f"{name} varies only by rounding, and is read as constant." for name in constants)
        return columns

    def read_as(self, specs: Sequence[ColumnSpec]) -> Columns:
        """The columns that a model was trained on, read as they were then."""
        table = self.whole or self
        if (specs := tuple(specs)) not in table._plans:
            table._plans[specs] = table._plan(specs)
        try:
            return replace(self._read(*table._plans[specs]), specs=specs)
        except faults.FaultyCells:
            if len(self) < len(table):
                table.read_as(specs)  # Its error lists the faults of the later chunks too.
            raise

    def chunks(self, n_rows: int) -> Iterator["Table"]:
        for start in range(0, max(len(self), 1), n_rows):
            part = slice(start, start + n_rows)
            cells = [column[part] for column in self.cells]
            yield replace(self, cells=cells, rows=self.rows[part], whole=self.whole or self)

    @cached_property
    def _plans(self) -> dict[tuple[ColumnSpec, ...], tuple[list[int], list[ColumnRequest]]]:
        return {}

    def _plan(self, specs: tuple[ColumnSpec, ...]) -> tuple[list[int], list[ColumnRequest]]:
        """Settle conventions once for all chunks. What this table proves outranks what training showed."""
        places = self.match([spec.name for spec in specs])
        numeric = [(at, spec) for at, spec in zip(places, specs, strict=True) if spec.kind == "number"]
        mixed = len({spec.decimal for _, spec in numeric} - {None}) > 1
        shown = None if mixed else self._shown_mark(at for at, _ in numeric)
        requests = []
        for at, spec in zip(places, specs, strict=True):
            if is_text(self.cells[at]):
                spec = replace(spec, decimal=shown or self._trusted_mark(self.cells[at], spec))
            whole = WholeColumn(self.cells[at], spec.missing)
            requests.append(ColumnRequest(spec, forced=True, guessed=not self.options.decimal, whole=whole))
        return places, requests

    def _trusted_mark(self, cells: Cells, spec: ColumnSpec) -> str | None:
        """How far training's decimal mark holds for a table that shows none."""
        if self.separator in (spec.separator, ONE_COLUMN) and spec.decimal:
            return spec.decimal
        if self._usual_mark or spec.decimal is None or (self.separator, spec.decimal) == (";", "."):
            return self._usual_mark
        other = "," if spec.decimal == "." else "."  # In another kind of file, it need not mark thousands.
        return None if pc.any(pc.match_substring(as_text(cells), other)).as_py() else spec.decimal

    @property
    def _usual_mark(self) -> str | None:
        return "." if self.separator in (",", " ") else None

    def _shown_mark(self, places: Iterable[int]) -> str | None:
        """The decimal mark that the first rows of these columns prove."""
        text = list(islice(filter(is_text, map(self.cells.__getitem__, places)), 200))
        sample = [as_text(column[: 5000 // len(text)]) for column in text]
        chunks = [chunk for column in sample for chunk in getattr(column, "chunks", [column])]
        if not chunks:
            return None
        return numbers.shown_mark(numbers.split_unit(trim(pa.concat_arrays(chunks)))[0])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def _lacks(self, name: str, taken: Container[str] = ()) -> str:
        others = [other for other in self.names if other not in taken]
        alike = [other for other in others if normalized_name(other) == normalized_name(name)]
        hint = f"Did you mean {alike[0]}?" if alike else suggest(name, others) if others else ""
        if self.separator and len(self.names) == 1 and name in self.names[0]:
            hint = f"It was read as one column, {self.names[0][:60]}: check {self.section}.separator."
        return f"{self.source} has no column {name}. {hint}".strip()

    def _place(self, name: str) -> int:
        if name not in self._places:
            raise UserError(self._lacks(name))
        place = self._places[name]
        if len(self._places) < len(self.names) and (first := self.names.index(name)) != place:
            raise UserError(
                f"{self.source}: columns {first + 1} and {place + 1} are both called {name}. "
                f"Rename one, or list the name under {self.section}.drop."
            )
        return place

    def match(self, names: list[str]) -> list[int]:
        """Where the names are, allowing another letter case or spacing where only one column fits."""
        if all(name in self._places for name in names):
            return [self._place(name) for name in names]
        taken = {*names, *self.options.drop, *targets(self.options)}
        spare: dict[str, list[str]] = {}
        for name in self.names:
            if name not in taken:
                spare.setdefault(normalized_name(name), []).append(name)
        places = []
        for name in names:
            found = [name] if name in self._places else spare.pop(normalized_name(name), [])
            if len(found) != 1:
                lacks = self._lacks(name, taken).replace("Choose from", "Its other columns are")
                raise UserError(f"The model needs a column that is missing: {lacks}")
            places.append(self._place(found[0]))
        return places

    def _note(self, notes: Iterable[str]) -> None:
        self.notes[:] = dict.fromkeys([*self.notes, *notes])

    def _read(self, places: list[int], requests: list[ColumnRequest]) -> Columns:
        # Each column has a row of `block`, and the numbers close up afterwards. Untouched rows cost nothing.
        slots = list(accumulate(int(ask.spec.kind != "category") for ask in requests))
        block = np.empty((slots[-1] if requests else 0, len(self)))

        problems: dict[int, dict[str, Array]] = {}

        def read(at: int) -> TypedColumn:
            try:
                found = read_column(self.cells[places[at]], requests[at])
                if found.spec.kind == "category":
                    return found
                store(found.values, found.spec, block[slots[at] - 1])
                return TypedColumn(found.spec, None)
            except CellError as error:
                problems[at] = error.places
                return TypedColumn(requests[at].spec, None)

        if len(self) >= _THREADED_ROWS:
            with ThreadPoolExecutor(pa.cpu_count()) as pool:
                typed = list(pool.map(read, range(len(places))))
        else:
            typed = [read(at) for at in range(len(places))]
        if problems:
            lines = [
                faults.describe(
                    typed[at].spec.name, self.cells[places[at]], self.rows, own, problem.format(section=self.section)
                )
                for at in sorted(problems)
                for problem, own in problems[at].items()
            ]
            raise faults.refusal(self.source, lines)
        self._note(note for found in typed for note in found.notes)
        kept = [slots[at] - 1 for at, found in enumerate(typed) if found.values is None]
        for to, slot in enumerate(kept):
            if to != slot:
                block[to] = block[slot]
        coded = [(found.values, found.levels) for found in typed if found.values is not None]
        return Columns(
            tuple(found.spec for found in typed),
            block[: len(kept)].T,
            np.array([codes for codes, _ in coded], dtype=np.int32).reshape(len(coded), len(self)).T,
            tuple(levels for _, levels in coded),
        )


def targets(options: TableConfig) -> list[str]:
    """The target columns, if the options are those of a task that has any."""
    target = getattr(options, "target", None) or []
    return [target] if isinstance(target, str) else list(target)
