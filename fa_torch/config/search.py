"""A sweep's ranges of numbers, and the quasi-random points at which a search samples them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import ceil, floor, log10
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from fa_torch import limits
from fa_torch.config import keys, text
from fa_torch.config.section import Section, subsection
from fa_torch.errors import UserError

_EDGE = 1e-9  # A range's ends are checked this far inside, since no sample lies on them.


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    def _at(self, share: float, padding: float = 0) -> float:
        low, high = self.low - padding, self.high + padding
        return float(low * (high / low) ** share if self.log else low + (high - low) * share)

    def spaced(self, n: int) -> list[float]:
        """Evenly spaced values, ends included."""
        # Rounding gives 0.01 and not 0.010000000000000002.
        values = [float(f"{self._at(i / max(n - 1, 1)):.12g}") for i in range(n)]
        return list(dict.fromkeys(map(round, values))) if self.whole else values

    def quantile(self, share: float) -> float:
        """The value at a share in [0, 1) of the range, rounded to about a thousandth of it, so that it can be typed."""
        if self.whole:  # Each integer covers half a unit on either side.
            return min(max(round(self._at(share, padding=0.5)), int(self.low)), int(self.high))
        digits = 4 + max(0, floor(log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        rounded = float(f"{(value := self._at(share)):.{digits}g}")
        return rounded if self.low < rounded < self.high else value


@cache
def _validator(schema: type[Section], name: str) -> TypeAdapter[Any]:
    field = keys.fields(schema)[name]
    annotation: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotation)


def _is_whole(schema: type[Section], name: str, ends: list[float]) -> bool:
    if keys.owner(schema, name) != name:  # A keyword of the user's own code has no known type.
        return all(type(end) is int for end in ends) and abs(ends[1] - ends[0]) > 1
    if not subsection(keys.fields(schema)[name]):
        document = _validator(schema, name).json_schema()
        kinds = {option.get("items", option).get("type") for option in document.get("anyOf", [document])}
        if kinds & {"number", "integer"}:
            return "number" not in kinds
    raise UserError(f"sweep: {name} does not take a number, so it cannot have a range. List its values.")


def read_range(schema: type[Section], name: str, spec: dict[str, Any]) -> Range:
    """Check {log: [low, high]} or {uniform: [low, high]}, with or without a count."""
    where, scales, n = f"sweep: {name}: {text.inline(spec)}", spec.keys() - {"count"}, spec.get("count", 1)
    ends = spec.get("log", spec.get("uniform"))
    if scales not in ({"log"}, {"uniform"}) or not isinstance(ends, list) or len(ends) != 2:
        raise UserError(
            f"{where} should be a list, {{log: [low, high]}} or {{uniform: [low, high]}}. "
            "A range is sampled, unless `count: n` asks for n even steps."
        )
    if not all(type(end) in (int, float) and abs(end) < 1e150 for end in ends):
        raise UserError(f"{where} should have two finite numbers as its ends.")
    if "log" in spec and min(ends) <= 1e-150:
        raise UserError(f"{where} should have positive ends. Start above 0, or use uniform.")
    if type(n) is not int or not 1 <= n <= limits.SETTINGS:
        raise UserError(f"{where} should have a count from 1 to {limits.SETTINGS:,}.")
    whole = _is_whole(schema, name, ends)
    if "count" in spec:
        return Range(ends[0], ends[1], "log" in spec, whole and name in keys.fields(schema))
    low, high = (ceil(min(ends)), floor(max(ends))) if whole else sorted(ends)
    if low >= high:
        raise UserError(f"{where} holds fewer than two {'whole ' * whole}numbers. Widen it, or list its value.")
    found = Range(low, high, "log" in spec, whole)
    try:
        for share in (_EDGE, 1 - _EDGE) if name in keys.fields(schema) else ():
            _validator(schema, name).validate_python(found.quantile(share))
    except ValidationError as error:
        raise UserError(f"{where} reaches too far: {error.errors()[0]['msg'].replace('Input', name)}.") from None
    return found


def sobol_points(dimensions: int, seed: int, stream: int) -> Iterator[list[float]]:
    """An endless scrambled Sobol sequence in [0, 1)^dimensions. Each stream of a seed is scrambled differently."""
    from scipy.stats import qmc  # A config without sampling is read without SciPy.

    sequence = qmc.Sobol(dimensions, seed=seed + (stream << 62))
    while True:
        yield from sequence.random(256).tolist()
