"""Encode a stream of dicts as context vectors, with a bounded set of inputs that adapts to their keys and categories.

A number, or one of a key's first categories, gets an input at once. Further categories must recur first.
When the inputs run out, a candidate replaces the rarest one, if it has lately been twice as common.
A number outside its usual range counts as one of two categories of its key, and so cannot distort the scale.
"""

from array import array
from collections import Counter
from dataclasses import asdict
from math import inf, isnan, nan
from typing import Any

import xxhash

from fa_torch import limits
from fa_torch.bandits.inputs import ContextInput, Vector
from fa_torch.bandits.live import checks
from fa_torch.bandits.live.checks import Context
from fa_torch.bandits.outliers import UsualRange
from fa_torch.errors import UserError

_FIRST_LEVELS = 16
_RECURRENCES = 3
_SIGHTINGS = 16_384  # After this many sightings of candidates, all counts are halved.
_HIGH, _LOW = limits.MAGNITUDE, -limits.MAGNITUDE
_NO_SLOT = (0, inf, -inf)  # A place and a familiar range, which is empty.
_ABOVE, _BELOW = "\0above", "\0below"  # The categories of outliers.


class Vocabulary:
    def __init__(self, inputs: list[ContextInput], limit: int, bounded: bool = True) -> None:
        """bounded: whether to look out for outliers."""
        self.limit, self._bounded = limit, bounded
        self._ranges: dict[str, UsualRange] = {}
        self._added_after = dict.fromkeys(inputs, 0)  # For each, the `defaulted` when it was added.
        self._uses = dict.fromkeys((entry for entry in inputs if not _is_flag(entry)), _RECURRENCES)
        self._candidates: dict[int, int] = {}  # Their counts by hash, so that long text takes no memory.
        self._sightings = 0
        self._build_index()

    def _build_index(self) -> None:
        self.inputs = list(self._added_after)
        places = list(enumerate(self.inputs))
        self._numbers = {entry.key: at for at, entry in places if entry.is_number}
        self._number_slots = {key: (at, *self._familiar_range(key)) for key, at in self._numbers.items()}
        self._levels = {(entry.key, entry.level): at for at, entry in places if entry.kind == "level"}
        self._flags = [(at, self._numbers[e.key], e.kind == "missing") for at, e in places if _is_flag(e)]
        self._unflagged = self._numbers.keys() - {entry.key for entry in self.inputs if _is_flag(entry)}
        self._n_levels = Counter(key for key, _ in self._levels)
        self._empty_vector = array("d", [nan if entry.is_number else 0.0 for entry in self.inputs])
        self._has_room = 4 * len(self._uses) < 3 * self.limit  # Until then, nothing needs counting.

    def _familiar_range(self, key: str) -> tuple[float, float]:
        """The values that `observe_numbers` need not see."""
        usual = self._ranges.get(key) or UsualRange()
        if self._bounded and usual.wants_every_value:
            return inf, -inf
        low, high = (usual.recent[0],) * 2 if usual.changes == 1 else usual.bounds()
        return max(low, _LOW), min(high, _HIGH)

    def encode(self, context: Context) -> tuple[Vector, bool]:
        """The vector of a checked context, and whether it held nothing new. Raises TypeError on any other."""
        x, familiar, numbers, levels = self._empty_vector[:], self._has_room, self._number_slots, self._levels
        value: Any
        for key, value in context.items():
            kind = type(value)
            if kind is str:
                if (place := levels.get((key, value))) is None:
                    familiar = False
                else:
                    x[place] = 1.0
            elif kind is not float and kind is not int:
                raise TypeError
            else:
                place, low, high = numbers.get(key, _NO_SLOT)
                if low <= value <= high:
                    x[place] = value
                elif _LOW <= value <= _HIGH:
                    familiar = False
                    if key in numbers:
                        self._encode_unusual(x, key, value)
                else:
                    raise TypeError
        if self._flags:
            self._set_flags(x)
        return x, familiar and context.keys() >= self._unflagged

    def _outlier_level(self, key: str, value: float, decision: float = inf) -> tuple[str | None, float]:
        """An outlier's category, or None, and the value clipped to the usual range."""
        low, high = self._ranges[key].bounds(decision) if key in self._ranges else (-inf, inf)
        return (_BELOW, low) if value < low else (_ABOVE, high) if value > high else (None, value)

    def _encode_unusual(self, x: Vector, key: str, value: float, decision: float = inf) -> None:
        level, clipped = self._outlier_level(key, value, decision)
        if level and (key, level) in self._levels:
            x[self._levels[key, level]] = 1.0
        else:
            x[self._numbers[key]] = clipped

    def _set_flags(self, x: Vector) -> None:
        for flag, place, if_missing in self._flags:
            x[flag] = isnan(x[place]) == if_missing

    def read(self, given: Any) -> tuple[Context, Vector, bool]:
        """Check a service's context. Returns a copy of it, and what `encode` does."""
        if type(given) is dict:
            try:
                x, familiar = self.encode(context := given.copy())
                if familiar:
                    return context, x, True
            except TypeError:
                pass
        context = checks.context({} if given is None else given)
        if len(context) > self.limit:
            raise UserError(f"The context has {len(context):,} keys, and max_inputs is {self.limit:,}. Raise it.")
        return context, *self.encode(context)

    def encode_as_of(self, context: Context, decision: int) -> Vector:
        """The vector as it was when this decision got its default reward."""
        x = self.encode({key: value for key, value in context.items() if isinstance(value, str)})[0]
        for key, value in context.items():
            if key in self._numbers and not isinstance(value, str):
                self._encode_unusual(x, key, value, decision)
        self._set_flags(x)
        if max(self._added_after.values(), default=0) >= decision:
            for place, since in enumerate(self._added_after.values()):
                if since >= decision:
                    x[place] = self._empty_vector[place]
        return x

    def observe_numbers(self, context: Context, defaulted: int, sampled: bool) -> bool:
        """Update the usual ranges. Returns whether a number that was learned at a wrong scale lost its input.

        sampled: whether this context is one of those that represent the stream. Of others, only early values count.
        """
        dropped = changed = False
        for key, value in context.items() if self._bounded else ():
            if isinstance(value, str) or key not in self._numbers:
                continue
            usual = self._ranges.get(key) or self._ranges.setdefault(key, UsualRange())
            if (early := usual.wants_every_value or usual.changes == 1) or sampled:
                history = usual.history
                if usual.observe(value, defaulted):
                    self._remove(self.inputs[self._numbers[key]])
                    dropped = True
                if early or usual.history is not history:
                    changed |= self._familiar_range(key) != self._number_slots[key][1:]
        if dropped or changed:
            self._build_index()
        return dropped

    def admit(self, context: Context, defaulted: int, first: bool) -> bool:
        """Count a context that is about to be learned from. Returns whether the inputs changed.

        defaulted: the last decision to have got its default reward. first: whether there were never any inputs.
        """
        before = self.inputs
        added = [ContextInput("missing", key) for key in sorted(self._unflagged - context.keys())]
        candidates = []
        for key, value in context.items():
            if key in self._numbers and not isinstance(value, str):
                value = self._outlier_level(key, value)[0] or value
            place = self._levels.get((key, value)) if isinstance(value, str) else self._numbers.get(key)
            if place is not None:
                self._uses[before[place]] += 1
            elif isinstance(value, str):
                candidates.append(ContextInput("level", key, value))
            else:
                candidates.append(ContextInput("number", key))
        self._added_after |= dict.fromkeys(added, defaulted)
        for entry in candidates:
            if self._try_admit(entry):
                # Earlier contexts lacked this number, which a flag tells apart from any value of it.
                added = [entry, ContextInput("present", entry.key)] if entry.is_number and not first else [entry]
                self._added_after |= dict.fromkeys(added, defaulted)
        if added:
            self._build_index()
        return bool(added)

    def _try_admit(self, entry: ContextInput) -> bool:
        name = xxhash.xxh32_intdigest("\0".join(entry).encode())
        count = self._candidates[name] = self._candidates.get(name, 0) + 1
        if len(self._uses) < self.limit:
            admitted = entry.is_number or self._n_levels[entry.key] < _FIRST_LEVELS or count >= _RECURRENCES
        else:
            admitted = count > 2 * _RECURRENCES and self._try_evict(count)
        if admitted:
            self._uses[entry] = max(self._candidates.pop(name), _RECURRENCES)
        self._sightings += 1
        if self._sightings >= _SIGHTINGS:
            self._candidates = {name: count // 2 for name, count in self._candidates.items() if count > 1}
            self._uses = {entry: count // 2 for entry, count in self._uses.items()}
            self._sightings = 0
        return admitted

    def _try_evict(self, count: int) -> bool:
        if count <= 2 * (min(self._uses.values()) + _RECURRENCES):
            return False
        rarest = min(self._uses, key=self._uses.__getitem__)
        self._remove(rarest)
        if rarest.is_number:
            self._ranges.pop(rarest.key, None)
        return True

    def _remove(self, entry: ContextInput) -> None:
        del self._uses[entry], self._added_after[entry]
        for kind in ("missing", "present") if entry.is_number else ():
            self._added_after.pop(ContextInput(kind, entry.key), None)

    def state(self) -> dict[str, Any]:
        rows = [[*entry, since, self._uses.get(entry)] for entry, since in self._added_after.items()]
        ranges = {key: asdict(usual) for key, usual in self._ranges.items()}
        counts = {"waiting": list(self._candidates.items()), "sightings": self._sightings, "most": self.limit}
        return {"inputs": rows, "ranges": ranges, **counts}

    def restore(self, state: dict[str, Any]) -> None:
        self._added_after = {ContextInput(*row[:3]): row[3] for row in state["inputs"]}
        self._uses = {ContextInput(*row[:3]): row[4] for row in state["inputs"] if row[4] is not None}
        self._candidates, self._sightings, self.limit = dict(state["waiting"]), state["sightings"], state["most"]
        self._ranges = {key: UsualRange(**fields) for key, fields in state["ranges"].items()}
        self._build_index()


def _is_flag(entry: ContextInput) -> bool:
    return entry.kind in ("missing", "present")
