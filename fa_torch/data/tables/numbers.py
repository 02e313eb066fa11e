"""Numbers as people write them: either decimal mark, thousands, a currency or a unit."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables.cells import MISSING, Arrow, matches, trim

CURRENCY = r"(?:US|R|A|C)?\p{Sc}"
_SHORT_UNITS = "[mck]?m[23]?|[mk]?g|m?l|lbs?|oz|ft|kWh?|°[CF]?"
_LETTERS = "A-Za-zÀ-ÿΑ-я"  # All of Unicode's take long to compile.
_PARTS = (
    rf"^(?P<sign>[-+]?)(?P<before>{CURRENCY}|(?:USD|EUR|GBP|CHF) )? ?(?P<digits>[-+]?[.,]?\d(?:[\d.,' ]*\d)?\.?"
    rf"(?:[eE][-+]?\d+)?)(?P<after> ?(?:%|{CURRENCY}|{_SHORT_UNITS})| [{_LETTERS}°][{_LETTERS}/]{{0,7}}[23]?)?$"
)
INFINITE = r"(?i)[-+]?(inf|infinity|∞)"
AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # Such as 1,234, where the mark may be decimal or for thousands.


def _pattern(mark: str) -> str:
    group = "[,' ]" if mark == "." else "[.' ]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+"
    if mark == ".":
        whole += r"|[1-9]\d?(,\d\d)+,\d{3}"  # Lakhs and crores.
    return rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"


def split_unit(text: Arrow) -> tuple[Arrow, Arrow]:
    """Each cell's signed digits and its unit, both null where the cell is no number."""
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    text = pc.utf8_normalize(text, "NFKC")  # Full-width digits, and no-break spaces between thousands.
    for pattern, plain in ("[−–]", "-"), ("’", "'"), (r"^\(([^-+]+)\)$|^([^-+]+)-$", r"-\1\2"):
        text = pc.replace_substring_regex(text, pattern, plain)
    sign, before, digits, after = pc.extract_regex(text, _PARTS).flatten()
    unit = trim(pc.binary_join_element_wise(before, after, ""))
    singular = pc.replace_substring_regex(unit, r"([a-z]{2})s$", r"\1")
    return pc.binary_join_element_wise(sign, digits, ""), singular


def fits(digits: Arrow) -> dict[str, Array]:
    """Which cells are numbers under each decimal mark."""
    return {mark: matches(digits, _pattern(mark)) for mark in ".,"}


def shown_mark(digits: Arrow) -> str | None:
    """The decimal mark that cells prove, if nearly all that prove one agree."""
    fit = fits(digits)
    points, commas = (fit["."] & ~fit[","]).sum(), (fit[","] & ~fit["."]).sum()
    return "." if points > 20 * commas else "," if commas > 20 * points else None


def parse(digits: Arrow, mark: str) -> Array:
    """Correctly rounded values, NaN where a cell is no number under this mark."""
    plain = pc.if_else(matches(digits, _pattern(mark)), digits, None)
    plain = pc.replace_substring_regex(plain, "[,' ]" if mark == "." else "[.' ]", "")
    return np.array(pc.replace_substring(plain, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False))


def parse_plain(text: Arrow, mark: str | None) -> tuple[Arrow, Arrow] | None:
    """The quick way: values and trimmed text of bare numbers and gaps. None if there is anything else."""
    if mark != "." and pc.any(pc.match_substring(text, ".")).as_py():
        return None
    if mark == ",":
        text = pc.replace_substring(text, ",", ".")
    for tidy in _as_typed, _without_gaps:
        with suppress(pa.ArrowInvalid):
            tidy(text[:1000]).cast(pa.float64())  # A cast that fails still visits every cell.
            plain = tidy(text)
            return plain.cast(pa.float64()), plain
    return None


def are_codes(text: Arrow) -> bool:
    """Whether trimmed cells are whole numbers, some with leading zeros."""
    if any("." in cell or "," in cell for cell in text[:16].drop_null().to_pylist()):
        return False
    padded = text.filter(pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1)))
    return bool(matches(padded, r"0\d+").any() and not matches(text, r".*[.,].*").any())


def look_grouped(text: Arrow) -> Array:
    """Cells such as 1,360 beside 955, in a column that never has one or two digits after a comma."""
    short = matches(text[:1000], r"\d{3}")
    if not short.any() or not matches(text[:1000].drop_null(), rf"-?\d{{0,3}}|{AMBIGUOUS}").all():
        return np.zeros(0, dtype=bool)
    return matches(text[:1000], r"-?\d+,\d\d0")


def _as_typed(text: Arrow) -> Arrow:
    return text


def _without_gaps(text: Arrow) -> Arrow:
    text = pc.ascii_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(list(MISSING))), None, text)


@cache
def sentinels(missing: Sequence[str]) -> list[float]:
    """Those of the user's missing values that are numbers."""
    values = parse(pa.array([word.replace(",", ".") for word in missing], pa.string()), ".")
    infinite = [float(word) for word in missing if word.lower().lstrip("+-") in ("inf", "infinity")]
    return [*values[~np.isnan(values)], *infinite]
