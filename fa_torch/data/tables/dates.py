"""Dates, with or without a time of day, as days since 1970 in UTC."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fa_torch.arrays import Array
from fa_torch.data.tables.cells import Arrow, Distinct, matches

_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    "|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_PARTS = (
    r"^(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?(?P<day>\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{4}-\d\d"
    rf"|\d{{1,4}}(?:st|nd|rd|th|\.)?[- /]?{_MONTH}[.,]?[- /]?\d{{2,4}}"
    rf"|{_MONTH}\.?[- ](?:\d{{1,2}}(?:st|nd|rd|th)?,?[- ]\d{{2,4}}|\d{{4}}))"
    r"(?:(?:T|,? +)(?P<hour>[01]?\d|2[0-3])[:.](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_PLAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%Y %m", "%b %Y")
_ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_SPREADSHEET_1970 = 25569


def _days(dates: Arrow, formats: tuple[str, ...]) -> Array:
    import pandas as pd

    encoded = pc.dictionary_encode(dates.fill_null(""))
    words = encoded.dictionary
    for pattern, plain in (
        (r"(\d)(st|nd|rd|th)\b", r"\1"),
        (r"([A-Za-z]{3})[A-Za-z]*", r" \1 "),
        (r"\W+", " "),
    ):
        words = pc.replace_substring_regex(words, pattern, plain)
    text = pc.utf8_trim_whitespace(words).to_numpy(zero_copy_only=False)
    days = np.full(len(text), np.nan)
    for form in formats:
        if (left := np.isnan(days) & (text != "")).any():
            days[left] = days_of(pd.to_datetime(text[left], format=form, errors="coerce").to_numpy())
    return np.asarray(days[encoded.indices.to_numpy()])


def days_of(moments: Array) -> Array:
    """NumPy datetimes as days; whole days are exact in any unit."""
    dates = moments.astype("datetime64[D]")
    day = np.timedelta64(1, "D")
    return np.asarray((dates - np.datetime64(0, "D")) / day + (moments - dates) / day)


def readings(values: Arrow) -> dict[str, Array]:
    """What the values are under each order of day, month and year; NaN where they are no date."""
    found = pc.extract_regex(values, _PARTS)
    if found.null_count == len(found):
        return dict.fromkeys(_ORDERS, np.full(len(values), np.nan))
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def number(name: str) -> Array:
        part = pc.if_else(pc.equal(parts[name], ""), "0", parts[name])
        return np.asarray(part.cast(pa.float64()).to_numpy(zero_copy_only=False))

    hour = number("hour")
    hour = np.where(matches(parts["half"], ".+"), hour % 12 + 12 * matches(parts["half"], "[Pp]."), hour)
    zone = np.where(matches(parts["sign"], "-"), -1, 1) * (60 * number("zone") + number("zone_minute"))
    time = ((60 * hour + number("minute") - zone) * 60 + number("second")) / 86400
    plain = _days(parts["day"], _PLAIN)
    rest = pc.if_else(np.isnan(plain), parts["day"], None)
    return {order: np.fmin(plain, _days(rest, formats)) + time for order, formats in _ORDERS.items()}


@dataclass(frozen=True)
class DateEvidence:
    """What a column's own cells say about the order of day, month and year."""

    orders: list[str]  # Those that explain the most cells. Empty if the order makes no difference.
    mark: str  # What lies between day and month.

    @classmethod
    def by(cls, column: Distinct, days: dict[str, Array]) -> "DateEvidence":
        if all(np.array_equal(days["dmy"], other, equal_nan=True) for other in days.values()):
            return cls([], "")
        shares = {order: column.share(~np.isnan(read)) for order, read in days.items()}
        mark = max("/-.", key=lambda mark: column.share(matches(column.values, rf"\d\d?[{mark}].*")))
        return cls([order for order, share in shares.items() if share == max(shares.values())], mark)

    def possible_orders(self, known: str | None, known_mark: str) -> list[str]:
        """The orders that are left by what is known, or else by custom."""
        if known in self.orders and known_mark in ("", self.mark):
            return [known]
        if self.mark == "." and "dmy" in self.orders:
            return ["dmy"]  # Dates written with points never start with the month.
        # A two-digit year comes first only in dates written with dashes.
        return [order for order in self.orders if order != "ymd" or self.mark == "-"] or self.orders


def from_numbers(values: Array) -> Array:
    """Dates kept as numbers: 20240131, or a spreadsheet's day count. NaN for any other."""
    compact = (values >= 1e7) & (values < 1e8) & (values == np.floor(values))
    days = np.where((values >= 10_000) & (values < 100_000), values - _SPREADSHEET_1970, np.nan)
    if compact.any():
        days[compact] = _days(pa.array(values[compact].astype(np.int64)).cast(pa.string()), ("%Y%m%d",))
    return days
