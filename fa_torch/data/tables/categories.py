"""Categories, with one level for each thing meant, however it was typed or stored."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pyarrow as pa

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables import numbers
from fa_torch.data.tables.cells import MISSING, CellError, Cells, TypedColumn, cell_text, factorize, is_number

_FEW = 1000  # More levels than this are IDs or free text, whose spellings are left alone.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_CODE = re.compile(r"0\d")
_WHOLE = re.compile(r"([-+]?\d+)([.,]00?)?", re.ASCII)
_FLAGS = (("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f"), ("1", "0"))
_EITHER_LEVEL = "is stored as a number, which could be more than one of the model's levels. Store the column as text"


def _plain(word: str) -> str:
    return word.lower() if word.lower() in ("true", "false") else unicodedata.normalize("NFC", word)


def _number_level(word: str) -> str:
    if not _NUMBER.fullmatch(word) or _CODE.match(word):
        return word
    exact = Decimal(word)  # A float would merge long IDs.
    return str(int(exact)) if exact == exact.to_integral_value() else cell_text(float(exact))


def _meaning(word: str) -> str:
    """What spellings of one word share. Letter case tells short codes apart, such as Aa and AA."""
    word = " ".join(unicodedata.normalize("NFKC", word).replace("’", "'").split())
    usual = word in (word.lower(), word.upper(), word.title(), word.capitalize())
    is_word = sum(map(str.isalpha, word)) > 2 or word.lower() == "no"
    return word.casefold().removesuffix(".") if usual and is_word else word


def _text_key(word: str) -> str:
    """What a new cell shares with its level. A spreadsheet drops a code's leading zeros, and pandas adds .0."""
    if whole := _WHOLE.fullmatch(word):
        return str(Decimal(whole[1]))
    pointed = word.replace(",", ".")
    return pointed if _NUMBER.fullmatch(pointed) else _meaning(word).casefold()


def _value_key(word: str) -> str:
    """For cells stored as numbers, in which 3.10 has become 3.1."""
    return _number_level(_text_key(word))


@lru_cache(256)
def _levels_by_key(levels: tuple[str, ...], key: Callable[[str], str]) -> dict[str, list[str]]:
    """The levels that a new cell with each key may stand for. Any spelling of a flag stands for any other."""
    found = defaultdict(list)
    for level in levels:
        found[key(level)].append(level)
    answers = {own for own, alike in found.items() if not MISSING.issuperset(alike)}
    for pair in _FLAGS:
        if answers <= set(pair):
            flags = {other[side]: found[own] for side, own in enumerate(pair) if own in answers for other in _FLAGS}
            return flags | found
    return dict(found)


def _match(words: list[str], places: Array, spec: ColumnSpec, by_value: bool) -> list[str]:
    """New words as the known levels that they spell. by_value: the cells were stored as numbers."""
    known = {*spec.levels, ""}
    if known.issuperset(words) and not by_value:
        return words
    key = _value_key if by_value else _text_key
    by_key = _levels_by_key(spec.levels, key)
    choices = [by_key.get(key(word), []) for word in words]
    if by_value and (several := np.array([len(own) > 1 for own in choices])).any():
        raise CellError({_EITHER_LEVEL: several[places]})
    return [
        word if word in known else own[0] if len(own) == 1 else "" if word in MISSING else word
        for word, own in zip(words, choices, strict=True)
    ]


def _counts(words: list[str], places: Array) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in zip(words, np.bincount(places, minlength=len(words)).tolist(), strict=True):
        counts[word] += count
    return counts


def _are_codes(counts: Counter[str], absent: set[str]) -> bool:
    """Whether most cells are short codes in capitals, among which NA is North America or Namibia."""
    filled = {word: count for word, count in counts.items() if word not in absent}
    codes = {word: count for word, count in filled.items() if re.fullmatch("[A-Z]{2,5}", word)}
    return not codes.keys() <= {"YES", "NO"} and 2 * sum(codes.values()) > sum(filled.values())


def _as_typed(spellings: list[str], spec: ColumnSpec, trained: bool) -> tuple[ColumnSpec, list[str]]:
    """Only an empty cell, or a value that the user listed, is missing."""
    gone = set(map(_text_key, filter(_WHOLE.fullmatch, spec.missing)))
    words = [
        "" if word in spec.missing or (gone and _text_key(word) in gone) else unicodedata.normalize("NFC", word)
        for word in spellings
    ]
    return spec if trained else replace(spec, numeric=all(map(_NUMBER.fullmatch, filter(None, words)))), words


def _normalize_spellings(
    spellings: list[str], places: Array, spec: ColumnSpec, mark: str | None, trained: bool
) -> tuple[ColumnSpec, list[str]]:
    """Words for missing become empty, and each number and each truth value takes one spelling."""
    words = list(map(_plain, spellings))
    absent = {*MISSING, *map(_plain, spec.missing)}
    others = set(words) - absent
    if (
        "NA" in words
        and "NA" not in spec.missing
        and ("NA" in spec.levels if trained else _are_codes(_counts(words, places), absent))
    ):
        absent.remove("NA")
    words = ["" if word in absent else word for word in words]
    if spec.numeric or not trained:
        pointed = words
        if mark == "," or (mark is None and any("," in word for word in words)):
            read = numbers.parse(pa.array(words, pa.string()), ",")
            pointed = [
                cell_text(value) if value == value and not word.isdigit() and (mark or "," in word) else word
                for word, value in zip(words, read.tolist(), strict=True)
            ]
        if trained or (others and all(_NUMBER.fullmatch(word) for word in pointed if word)):
            gone = set(map(_number_level, spec.missing))
            words = ["" if level in gone else level for level in map(_number_level, pointed)]
            spec = replace(spec, numeric=True)
    return spec, words


def _commonest_spellings(words: list[str], places: Array) -> list[str]:
    counts = _counts(words, places)
    commonest = {_meaning(word): word for word in sorted(counts, key=lambda word: (counts[word], word))}
    return [commonest[_meaning(word)] for word in words]


def _merges(spellings: list[str], words: list[str], spec: ColumnSpec) -> list[str]:
    """Sentences on the spellings that became one level, and on an NA that was kept."""
    alike: dict[str, set[str]] = defaultdict(set)
    changed = {word for spelling, word in zip(spellings, words, strict=True) if spelling != word}
    for spelling, word in zip(spellings, words, strict=True):
        if word in changed and spelling not in spec.missing:
            alike[word].add(spelling)
    merged = [
        f"{', '.join(map(repr, sorted(own - {word})[:5]))} as {repr(word) if word else 'an empty cell'}"
        for word, own in sorted(alike.items())
        if len(own) > 1
    ]
    notes = []
    if merged:
        listed = "; ".join(merged[:10]) + (f"; and {len(merged) - 10:,} more" if len(merged) > 10 else "")
        notes.append(f"In {spec.name}, read {listed}. To keep them apart, list it as a category under types.")
    if "NA" in words:
        notes.append(f"In {spec.name}, NA is a code like the others, and not a missing value.")
    return notes


def read_categories(cells: Cells, spec: ColumnSpec, mark: str | None, *, trained: bool) -> TypedColumn:
    """trained: the spec is complete already, and cells are matched to its levels."""
    values, places = factorize(cells)
    spellings: list[str] = values.to_pylist()
    if spec.verbatim:
        spec, words = _as_typed(spellings, spec, trained)
    else:
        spec, words = _normalize_spellings(spellings, places, spec, mark, trained)
    notes = []
    if trained:
        words = _match(words, places, spec, is_number(cells)) if spec.levels else words
    elif not spec.verbatim:
        words = _commonest_spellings(words, places) if len(words) <= _FEW else words
        notes = _merges(spellings, words, spec)

    levels = tuple(sorted(set(words) - {""}))
    if not trained and len(levels) <= max(limits.CATEGORIES, len(places) / 2):
        spec = replace(spec, levels=levels)
    code = {level: place for place, level in enumerate(levels)}
    return TypedColumn(spec, np.array([code.get(word, -1) for word in words], dtype=np.int32)[places], levels, notes)
