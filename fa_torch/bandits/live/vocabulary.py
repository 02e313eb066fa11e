"""From dicts to context vectors, with a bounded set of inputs that follows what contexts hold.

A number, or one of a key's first categories, gets an input at once. Further categories must recur first.
When the inputs run out, a newcomer replaces the rarest one, if it has lately been twice as common.
"""

from array import array
from collections import Counter
from math import isnan, nan
from typing import Any

import xxhash

from fa_torch import limits
from fa_torch.bandits.inputs import Input, Vector
from fa_torch.bandits.live import checks
from fa_torch.bandits.live.checks import Context
from fa_torch.errors import UserError

_FIRST_LEVELS = 16
_RECURRENCES = 3
_SIGHTINGS = 16_384  # After this many sightings of newcomers, all counts are halved.
_HIGH, _LOW = limits.MAGNITUDE, -limits.MAGNITUDE


class Vocabulary:
    def __init__(self, inputs: list[Input], most: int) -> None:
        self.most = most
        self._since = dict.fromkeys(inputs, 0)  # The last decision to get its default reward before each came.
        self._uses = dict.fromkeys((entry for entry in inputs if not _is_flag(entry)), _RECURRENCES)
        self._waiting: dict[int, int] = {}  # Counts of newcomers, by a hash, so that long text takes no room.
        self._sightings = 0
        self._index()

    def _index(self) -> None:
        self.inputs = list(self._since)
        places = list(enumerate(self.inputs))
        self._numbers = {entry.key: at for at, entry in places if entry.is_number}
        self._levels = {(entry.key, entry.level): at for at, entry in places if entry.kind == "level"}
        self._flags = [(at, self._numbers[e.key], e.kind == "missing") for at, e in places if _is_flag(e)]
        self._unflagged = self._numbers.keys() - {entry.key for entry in self.inputs if _is_flag(entry)}
        self._n_levels = Counter(key for key, _ in self._levels)
        self._blank = array("d", [nan if entry.is_number else 0.0 for entry in self.inputs])
        self._roomy = 4 * len(self._uses) < 3 * self.most  # Until then, nothing needs counting.

    def encode(self, context: Context) -> tuple[Vector, bool]:
        """The vector of a checked context, and whether `meet` can be skipped. Raises TypeError on any other."""
        x, familiar, numbers, levels = self._blank[:], self._roomy, self._numbers, self._levels
        for key, value in context.items():
            kind = type(value)
            if kind is str:
                place, value = levels.get((key, value)), 1.0  # type: ignore[arg-type]
            elif (kind is float or kind is int) and _LOW <= value <= _HIGH:  # type: ignore[operator]
                place = numbers.get(key)
            else:
                raise TypeError
            if place is None:
                familiar = False
            else:
                x[place] = value  # type: ignore[assignment]
        for flag, place, if_missing in self._flags:
            x[flag] = isnan(x[place]) == if_missing
        return x, familiar and context.keys() >= self._unflagged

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
        if len(context) > self.most:
            raise UserError(f"The context has {len(context):,} keys, and max_inputs is {self.most:,}. Raise it.")
        return context, *self.encode(context)

    def as_of(self, context: Context, decision: int) -> Vector:
        """The vector as it was when this decision got its default reward."""
        x = self.encode(context)[0]
        if max(self._since.values(), default=0) >= decision:
            for place, since in enumerate(self._since.values()):
                if since >= decision:
                    x[place] = self._blank[place]
        return x

    def meet(self, context: Context, defaulted: int) -> bool:
        """Count a context that is about to be learned from. Returns whether the inputs changed.

        defaulted: the last decision to have got its default reward.
        """
        before, first = self.inputs, not self.inputs
        added = [Input("missing", key) for key in sorted(self._unflagged - context.keys())]
        newcomers = []
        for key, value in context.items():
            place = self._levels.get((key, value)) if isinstance(value, str) else self._numbers.get(key)
            if place is not None:
                self._uses[before[place]] += 1
            else:
                newcomers.append(Input("level", key, value) if isinstance(value, str) else Input("number", key))
        self._since |= dict.fromkeys(added, defaulted)
        for entry in newcomers:
            if self._admits(entry):
                # Earlier contexts lacked this number, which a flag tells apart from any value of it.
                added = [entry, Input("present", entry.key)] if entry.is_number and not first else [entry]
                self._since |= dict.fromkeys(added, defaulted)
        if added:
            self._index()
        return bool(added)

    def _admits(self, entry: Input) -> bool:
        name = xxhash.xxh32_intdigest("\0".join(entry).encode())
        count = self._waiting[name] = self._waiting.get(name, 0) + 1
        if len(self._uses) < self.most:
            admitted = entry.is_number or self._n_levels[entry.key] < _FIRST_LEVELS or count >= _RECURRENCES
        else:
            admitted = count > 2 * _RECURRENCES and self._evicts(count)
        if admitted:
            self._uses[entry] = max(self._waiting.pop(name), _RECURRENCES)
        self._sightings += 1
        if self._sightings >= _SIGHTINGS:
            self._waiting = {name: count // 2 for name, count in self._waiting.items() if count > 1}
            self._uses = {entry: count // 2 for entry, count in self._uses.items()}
            self._sightings = 0
        return admitted

    def _evicts(self, count: int) -> bool:
        if count <= 2 * (min(self._uses.values()) + _RECURRENCES):
            return False
        rarest = min(self._uses, key=self._uses.__getitem__)
        del self._uses[rarest], self._since[rarest]
        for kind in ("missing", "present") if rarest.is_number else ():
            self._since.pop(Input(kind, rarest.key), None)
        return True

    def state(self) -> dict[str, Any]:
        rows = [[*entry, since, self._uses.get(entry)] for entry, since in self._since.items()]
        return {"inputs": rows, "waiting": list(self._waiting.items()), "sightings": self._sightings, "most": self.most}

    def restore(self, state: dict[str, Any]) -> None:
        self._since = {Input(*row[:3]): row[3] for row in state["inputs"]}
        self._uses = {Input(*row[:3]): row[4] for row in state["inputs"] if row[4] is not None}
        self._waiting, self._sightings, self.most = dict(state["waiting"]), state["sightings"], state["most"]
        self._index()


def _is_flag(entry: Input) -> bool:
    return entry.kind in ("missing", "present")
