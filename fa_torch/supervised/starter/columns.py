"""One column's values, and what its name suggests. Names count only where values are ambiguous."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.tables import Table
from fa_torch.errors import UserError

_ID_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "identifier", "ref", "serial", "unnamed"}
_PEOPLE = {"patient", "subject", "participant", "customer", "client", "user", "person", "student", "account"}
_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "postal", "postalcode", "pincode", "plz", "fips", "sku"}


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", name)]


def named_as_id(name: str) -> bool:
    own = words(name)
    numbered = len(own) == 2 and own[0] in _PEOPLE | {"row", "order", "case", "sample", "record"}
    return bool(own) and (
        "id" in (own[0], own[-1])
        or (len(own) == 1 and own[0] in _ID_WORDS | _PEOPLE | {"no", "nr", "#", "row"})
        or own[-1] in ("uuid", "guid", "identifier")
        or (numbered and own[1] in ("no", "nr", "num", "number", "#", "code", "key", "name"))
        or "".join(own).removesuffix("id") in _PEOPLE
    )


def named_as_person(name: str) -> bool:
    return named_as_id(name) and any(person in name.lower() for person in _PEOPLE)


def named_as_code(name: str) -> bool:
    own = words(name)
    return bool(own) and own[-1] in _CODE_WORDS and "of" not in own and not named_as_person(name)


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # number, category or date.
    values: Array  # Numbers, or places in `levels`. NaN where missing.
    levels: tuple[str, ...] = ()
    must_declare: bool = False  # Codes of mostly digits, which undeclared would be refused as faulty numbers.

    @classmethod
    def read(cls, table: Table, name: str) -> "Column":
        must_declare = False
        try:
            found = table.columns([name])
        except UserError:
            if not (named_as_id(name) or named_as_code(name)):
                raise
            found, must_declare = table.columns([name], {name: "category"}), True
        if found.levels:
            values = np.where(found.codes[:, 0] < 0, np.nan, found.codes[:, 0])
            return cls(name, "category", values, found.levels[0], must_declare)
        return cls(name, found.specs[0].kind, found.numbers[:, 0])

    def take(self, rows: Array) -> "Column":
        return replace(self, values=self.values[rows])

    @cached_property
    def filled(self) -> Array:
        filled: Array = self.values[~np.isnan(self.values)]
        return filled

    @cached_property
    def codes(self) -> Array:
        """Each row's place among the sorted distinct values, or -1."""
        codes = np.full(len(self.values), -1)
        codes[~np.isnan(self.values)] = np.unique(self.filled, return_inverse=True)[1]
        return codes

    @cached_property
    def sizes(self) -> Array:
        """How many rows have each distinct value."""
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def n_distinct(self) -> int:
        return len(self.sizes)

    @property
    def typical_size(self) -> float:
        """How many rows have a typical row's value."""
        return float(np.square(self.sizes).sum() / max(1, len(self.filled)))

    @cached_property
    def is_whole(self) -> bool:
        """Whether its values could be labels: words, or whole numbers."""
        return self.kind != "date" and bool((self.filled % 1 == 0).all())

    @cached_property
    def ranks(self) -> Array:
        """Ties share their middle rank. NaN where missing."""
        ranks: Array = np.append(np.cumsum(self.sizes) - self.sizes / 2, np.nan)[self.codes]
        return ranks
