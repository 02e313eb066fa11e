"""Categories, with one level for each thing meant, however it was typed or stored."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa

from fa_torch.arrays import Array
from fa_torch.data.columns import ColumnSpec
from fa_torch.data.tables import numbers
from fa_torch.data.tables.cells import MISSING, Cells, cell_text, factorize

_FEW = 1000  # More levels than this are IDs or free text, whose spellings are left alone.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_CODE = re.compile(r"0\d")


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


def _match(words: list[str], levels: tuple[str, ...]) -> list[str]:
    """New words as the known levels that they spell. A spreadsheet drops a code's leading zeros."""

    def key(word: str) -> str:
        word = _number_level(word)
        return word.lstrip("0") if word.isdigit() else _meaning(word)

    known = set(levels)
    if known.issuperset(words):
        return words
    times = Counter(map(key, levels))
    by_key = {key(level): level for level in levels if times[key(level)] == 1}
    return [word if word in known or not word else by_key.get(key(word), word) for word in words]


def read_categories(
    cells: Cells, spec: ColumnSpec, mark: str | None, *, trained: bool, merge: bool
) -> tuple[ColumnSpec, Array, tuple[str, ...]]:
    """The completed spec, each cell's place among the levels or -1, and the sorted levels.

    trained: the spec is complete already. merge: rarer spellings of a word join its commonest one.
    """
    values, places = factorize(cells)
    words: list[str] = [_plain(word) for word in values.to_pylist()]
    absent = {*MISSING, *map(_plain, spec.missing)}
    others = set(words) - absent
    regions = 1 < len(others) <= _FEW and all(re.fullmatch("[A-Z]{2}", word) for word in others)
    if ("NA" in spec.levels if trained else regions) and "NA" not in spec.missing:
        absent.remove("NA")  # North America, or Namibia.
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

    if trained:
        words = _match(words, spec.levels) if spec.levels else words
    elif merge and len(words) <= _FEW:
        counts: Counter[str] = Counter()
        for word, count in zip(words, np.bincount(places, minlength=len(words)), strict=True):
            counts[word] += count
        commonest = {_meaning(word): word for word in sorted(counts, key=lambda word: (counts[word], word))}
        words = [commonest[_meaning(word)] for word in words]

    levels = tuple(sorted(set(words) - {""}))
    if not trained and len(levels) <= _FEW:
        spec = replace(spec, levels=levels)
    code = {level: place for place, level in enumerate(levels)}
    return spec, np.array([code.get(word, -1) for word in words], dtype=np.int32)[places], levels
